"""Provides the layers that architectures are built from."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedrock import machine, risc

Tensor = Any  # a traced value, or a plain array while variables are created

BYTES_A_PARAMETER = 16  # with its gradient and two moments
_NORM_MOMENTUM = 0.1
_NORM_EPSILON = 1e-5


class History(NamedTuple):
    """Holds a sequence, with the latest item first."""

    vectors: Tensor  # [batch, length, dim], with zeros after the last item
    present: Tensor  # [batch, length]: 1 for an item, and 0 after the last
    matches: Tensor  # [batch, length]: 1 for an item that is the row's own
    field: int | None  # the index of the row's own item among the features, or None if it is not one


@dataclass(frozen=True)
class ModelInputs:
    """Holds a batch's activations, as an architecture reads them."""

    flat: Tensor  # [batch, features * dim]: the vectors, side by side
    weights: Tensor  # [batch, features]: the linear terms
    features: int
    histories: Sequence[History] = ()  # for an architecture that reads sequences in order; `flat` then lacks them

    @property
    def vectors(self) -> Tensor:
        """The vectors, with the shape [batch, features, dim]."""
        return risc.reshape(self.flat, (self.flat.shape[0], self.features, -1))


class Network:
    """Runs one pass through a model. A layer creates its variables on first use, so an architecture is one function.

    `key` numbers the training step, for dropout. Without one, the pass is for prediction. `numbers` are the batch's
    label counts and float vectors, which the first layer of every perceptron gets.
    """

    def __init__(
        self,
        settings: Any,
        parameters: Mapping[str, Tensor],
        statistics: Mapping[str, Tensor],
        key: Tensor = None,
    ) -> None:
        self.settings = settings  # a `Settings`, whose module imports the architectures
        self.parameters = dict(parameters)
        self.statistics = dict(statistics)  # batch norm's running moments; training replaces them
        self._key = key
        self.numbers: Sequence[Tensor] = ()
        self.scope = ""  # goes before the name of every variable

    def parameter(self, name: str, initial: Callable[[np.random.Generator], np.ndarray]) -> Tensor:
        if (name := self.scope + name) not in self.parameters:
            self.parameters[name] = initial(np.random.default_rng(self._seed(name))).astype(np.float32)
        return self.parameters[name]

    def linear(self, name: str, x: Tensor, width: int) -> Tensor:
        shape, bound = (x.shape[1], width), x.shape[1] ** -0.5
        machine.check_fits(shape, BYTES_A_PARAMETER, f"Layer {name}, as --layers and --dim size it,")
        kernel = self.parameter(f"{name}/kernel", lambda random: random.uniform(-bound, bound, shape))
        return x @ kernel + self.parameter(f"{name}/bias", lambda _: np.zeros(width))

    def head(self, x: Tensor) -> Tensor:
        """Project to one number for each example."""
        return risc.reshape(self.linear("head", x, 1), (-1,))

    def mlp(self, x: Tensor, prefix: str = "") -> Tensor:
        for index, width in enumerate(self.settings.layers):
            x = self.linear(f"{prefix}mlp{index}", x, width)
            if index == 0 and self.numbers:  # a product of their own, since concatenating would copy the vectors
                x = x + self._from_counts(f"{prefix}counts/kernel", width)
            if self.settings.batch_norm:
                x = self._batch_norm(f"{prefix}norm{index}", x)
            x = self.dropout(f"{prefix}dropout{index}", risc.relu(x))
        return x

    def _from_counts(self, name: str, width: int) -> Tensor:
        """Project the numbers. The kernel starts at zero, or they would drown the vectors, which start small."""
        counts = risc.concatenate(self.numbers, axis=1)
        return counts @ self.parameter(name, lambda _: np.zeros((counts.shape[1], width)))

    def _batch_norm(self, name: str, x: Tensor) -> Tensor:
        width, scoped = x.shape[1], self.scope + name
        mean = self.statistics.setdefault(f"{scoped}/mean", np.zeros(width, np.float32))
        variance = self.statistics.setdefault(f"{scoped}/variance", np.ones(width, np.float32))
        if self._key is not None:
            running = {"mean": mean, "variance": variance}
            mean = risc.mean(x, axis=0)
            variance = risc.mean(risc.square(x - mean), axis=0)
            for (moment, old), new in zip(running.items(), (mean, variance), strict=True):
                self.statistics[f"{scoped}/{moment}"] = old + _NORM_MOMENTUM * (new - old)
        scale = self.parameter(f"{name}/scale", lambda _: np.ones(width)) * risc.rsqrt(variance + _NORM_EPSILON)
        return (x - mean) * scale + self.parameter(f"{name}/shift", lambda _: np.zeros(width))

    def dropout(self, name: str, x: Tensor) -> Tensor:
        rate = self.settings.dropout
        if self._key is None or rate == 0:
            return x
        key = self._key + int(np.random.default_rng(self._seed(self.scope + name)).integers(2**62))
        return risc.where(risc.random_uniform(x.shape, key) >= rate, x * (1 / (1 - rate)), 0.0)

    def _seed(self, name: str) -> list[int]:
        return [self.settings.seed, zlib.crc32(name.encode())]
