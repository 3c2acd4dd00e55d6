"""Expresses a model's prediction and training step as pure functions, ready to trace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedrock import risc
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.counts import NUMBERS
from embedrock.models.layers import History, ModelInputs, Network, Tensor
from embedrock.models.layout import Signature
from embedrock.models.settings import AVERAGED, Settings
from embedrock.models.tasks import Several, Task
from embedrock.optimizers import Adam, Row, Step
from embedrock.risc.autodiff import value_and_grad

Variables = dict[str, dict[str, Tensor]]
"""The variables by name, within the groups "parameters", "statistics" and each slot."""

LAGS = "lags"  # the slot of the averaged recipe: the moving average, less the parameters
_OPTIMIZER = Adam(bias_correction=True)
_LARGEST_FLOAT = 10.0  # in standard deviations
_FLOAT_GAIN = 20  # over the root of a vector's length. The dense layers' rate is about a tenth of the tables'


class Pace(NamedTuple):
    """Holds the scalars of one step."""

    number: Tensor  # an int64, from 1
    rate: Tensor
    fading: Tensor  # the share of the parameters' average that is kept


class DenseFunctions:
    """A model has one network or two towers. In training, `activations` and `extras` are lists with those of each."""

    def __init__(self, settings: Settings, task: Task, signatures: Sequence[Signature]) -> None:
        settings.check_size(signatures[0].features)
        self._settings, self._task, self._signatures = settings, task, signatures
        self._architecture = ARCHITECTURES[settings.model]
        self._scopes = [f"label{i}/" for i in range(len(task.tasks))] if isinstance(task, Several) else [""]
        self._dims = self._architecture.lookups(settings.dim, len(self._scopes))
        self.widths = [self._widths(signature) for signature in signatures]
        """For each tower, the columns of its activations and of each of its extras."""

    def _widths(self, signature: Signature) -> list[int]:
        lengths, floats = [length for _, length in signature.sequences], sum(x.shape[1] for _, x in signature.vectors)
        activations = signature.features * sum(self._dims.values()) + sum(lengths) * self._settings.dim
        return [activations, *[NUMBERS] * signature.counts, *filter(None, [floats]), *lengths]

    def initial_variables(self, biases: Sequence[float]) -> Variables:
        network = Network(self._settings, {}, {})
        for tower, widths in enumerate(self.widths):
            self._outputs(network, tower, *(np.zeros((1, width), np.float32) for width in widths))
        for scope, bias in zip(self._scopes, biases, strict=False):
            network.parameters[f"{scope}bias"][:] = bias
        slots = {
            slot: {name: np.zeros_like(array) for name, array in network.parameters.items()}
            for slot in [*_OPTIMIZER.slots(), *[LAGS] * (self._settings.recipe == AVERAGED)]
        }
        return {"parameters": network.parameters, "statistics": network.statistics, **slots}

    def predict(
        self, parameters: Mapping[str, Tensor], statistics: Mapping[str, Tensor], *inputs: Tensor, tower: int
    ) -> Tensor:
        return self._outputs(Network(self._settings, parameters, statistics), tower, *inputs)

    def train(self, variables: Variables, activations: Tensor, targets: Tensor, pace: Pace, extras: Tensor) -> Tensor:
        loss, statistics, gradients, gradient = self.differentiate(variables, activations, extras, targets, pace.number)
        return self.update(variables, statistics, gradients, pace), loss, gradient

    def differentiate(
        self, variables: Variables, activations: Tensor, extras: Tensor, targets: Tensor, key: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], Tensor]:
        """Return the summed loss, the new statistics, and the gradients for the parameters and for `activations`."""

        def loss_of(parameters: Tensor, activations: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            network = Network(self._settings, parameters, variables["statistics"], key)
            outputs = [self._outputs(network, tower, x, *extras[tower]) for tower, x in enumerate(activations)]
            losses = self._task.loss(outputs if outputs[1:] else outputs[0], targets[0])
            return risc.sum(losses * targets[1] if targets[1:] else losses), network.statistics

        (loss, statistics), (gradients, gradient) = value_and_grad(loss_of, (0, 1), has_aux=True)(
            variables["parameters"], activations
        )
        return loss, statistics, gradients, gradient

    def update(self, variables: Variables, statistics: Tensor, gradients: Tensor, pace: Pace) -> Variables:
        step = Step(learning_rate=pace.rate, count=risc.astype(pace.number, np.float32))
        groups = [group for group in variables if group != "statistics"]

        def updated(name: str) -> Row:
            old = Row(**{group: variables[group][name] for group in groups})
            new = _OPTIMIZER.update(old, gradients[name], step)
            if LAGS not in groups:
                return new
            return new.replace(lags=pace.fading * (old.lags + (old.parameters - new.parameters)))

        rows = {name: updated(name) for name in gradients}
        changes = {group: {name: getattr(row, group) for name, row in rows.items()} for group in groups}
        return variables | changes | {"statistics": statistics}

    def shift(self, variables: Variables, sign: Tensor) -> Variables:
        moved = {name: array + sign * variables[LAGS][name] for name, array in variables["parameters"].items()}
        return variables | {"parameters": moved}

    def _outputs(self, network: Network, tower: int, activations: Tensor, *extras: Tensor) -> Tensor:
        signature, dim = self._signatures[tower], self._settings.dim
        edge, end = (signature.features * x for x in (self._dims.get("vectors", 0), sum(self._dims.values())))
        flat, weights, histories = activations[:, :edge], activations[:, edge:end], []
        for (field, length), marks in zip(
            signature.sequences, extras[len(extras) - len(signature.sequences) :], strict=True
        ):
            vectors = activations[:, end : (end := end + length * dim)].reshape(-1, length, dim)
            histories.append(History(vectors, risc.minimum(marks, 1.0), risc.maximum(marks - 1, 0.0), field))
        floats = _standardised(extras[signature.counts], signature) if signature.vectors else {}
        network.numbers, outputs = [*extras[: signature.counts], *floats.values()], []
        for index, scope in enumerate(self._scopes):  # each label has dense layers and linear weights of its own
            network.scope = "item/" if tower else scope
            own = flat, weights[:, index :: len(self._scopes)]
            own_flat, own_weights = (
                _plus_floats(network, x, floats, signature.features, name)
                for x, name in zip(own, ("vector", "weight"), strict=True)
            )
            inputs = ModelInputs(own_flat, own_weights, signature.features, histories)
            if self._architecture.items:
                return (self._architecture.items if tower else self._architecture.outputs)(network, inputs)
            if scope and edge:  # or all labels would get the same products of vectors
                gate = network.parameter("gate", lambda _: np.ones(dim))
                inputs = replace(inputs, flat=risc.reshape(inputs.vectors * gate, flat.shape))
            outputs.append(
                self._architecture.outputs(network, inputs) + network.parameter("bias", lambda _: np.zeros(1))
            )
        return risc.stack(outputs, axis=1) if network.scope else outputs[0]


def _standardised(floats: Tensor, signature: Signature) -> dict[int, Tensor]:
    """Return each float vector by its feature. A missing number becomes the mean."""
    found, start = {}, 0
    for feature, (mean, scale) in signature.vectors:
        x = floats[:, start : (start := start + len(mean))]
        found[feature] = risc.where(x == x, risc.clip((x - mean) * scale, -_LARGEST_FLOAT, _LARGEST_FLOAT), 0.0)
    return found


def _plus_floats(network: Network, x: Tensor, floats: Mapping[int, Tensor], features: int, name: str) -> Tensor:
    """Add a projection of each float vector to its feature's part of `x`, so that every architecture gets it."""
    if not floats or not x.shape[1]:
        return x
    width, parts, start = x.shape[1] // features, list[Tensor](), 0
    for feature, numbers in floats.items():
        shape = numbers.shape[1], width
        kernel = network.parameter(f"floats{feature}/{name}", lambda random, shape=shape: random.normal(0, 5e-4, shape))  # type: ignore[misc]
        own = x[:, feature * width : (feature + 1) * width] + numbers @ kernel * (_FLOAT_GAIN * shape[0] ** -0.5)
        parts, start = [*parts, x[:, start : feature * width], own], (feature + 1) * width
    return risc.concatenate([part for part in (*parts, x[:, start:]) if part.shape[1]], axis=1)
