"""Declares the options that shape a model and its training. They are stored with the model."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from embedrock import arguments, machine
from embedrock.arguments import number
from embedrock.embedding.config import STORED_DTYPES
from embedrock.errors import InvalidArgumentError
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.layers import BYTES_A_PARAMETER
from embedrock.options import Options, flag, option

OPTIMIZER_RATES = {
    "Adam": 0.002,
    "Adagrad": 0.05,
    "RowWiseAdagrad": 0.01,
    "FTRL": 0.1,
    "SGD": 0.003,
    "Momentum": 0.0003,
    "AdagradMomentum": 0.01,
    "Adadelta": 1.0,
    "RMSProp": 0.001,
    "CenteredRMSProp": 0.001,
    "ProximalAdagrad": 0.05,
    "ProximalYogi": 0.001,
    "MDLAdagradLight": 0.05,
}
"""The optimizers that can train a table, each with a rate that suits gradients summed over a batch."""

AVERAGED, CLASSIC = "averaged", "classic"
CLASSIC_SETTINGS = ("l2", "optimizer", "table_rate", "linear_rate")
"""Giving any of these selects the classic recipe."""
MOST_EPOCHS = 15
_MOST_LAYERS = 1000  # each takes up to a twentieth of a second to compile
_count = functools.partial(arguments.integer, at_least=1, below=2**63)


def _choice(default: str | None, help: str, names: Collection[str], shown: str = "") -> Any:
    """Declare an option that is one of `names`, in any case and with or without hyphens."""

    def check(flag: str, value: Any) -> str:
        spelled = str(value).lower().replace("-", "").replace("_", "")
        matches = (name for name in names if name.lower().replace("-", "") == spelled)
        return arguments.choice(flag, next(matches, value), names)

    return option(default, f"{help}: {', '.join(names)}.", check, shown)


def _widths(flag: str, value: Any) -> tuple[int, ...]:
    arguments.instance(flag, value, list | tuple, "a list of widths")
    return tuple(arguments.integer(f"Each of {flag}", width, at_least=1) for width in value)


@dataclass(frozen=True, kw_only=True)
class Shape(Options):
    """The options that say what the model is."""

    model: str = _choice("deepfm", "The architecture", ARCHITECTURES)
    dim: int = option(16, "The length of each value's vector.", _count)
    table_dtype: str = _choice("float32", "How the tables are stored", STORED_DTYPES)
    layers: Sequence[int] = option((256, 128), "The hidden widths, with commas.", _widths)
    cross_layers: int = option(3, "DCN-v2's cross layers.", _count, at_least=0)
    dropout: float = option(0.0, "The share of hidden units dropped.", number, at_least=0, below=1)
    batch_norm: bool = option(False, "Normalise the hidden layers.", arguments.flag)
    l2: float | None = option(None, "Classic: the penalty on a touched vector.", number, "by rows", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_size(features=1)  # the least there can be, so that most refusals come before a file is read

    def check_size(self, features: int) -> None:
        """Refuse dense layers that are too many to compile, or that together exceed the memory."""
        options, flat = ARCHITECTURES[self.model].options, features * self.dim
        widths = self.layers if "layers" in options else ()
        crosses = self.cross_layers if "cross_layers" in options else 0
        flags = "--layers and --cross-layers" if crosses else "--layers"
        if (count := len(widths) + crosses) > _MOST_LAYERS:
            raise InvalidArgumentError(f"{flags}: a model has at most {_MOST_LAYERS:,} layers, but this has {count:,}.")
        weights = crosses * flat**2 + sum(a * b for a, b in itertools.pairwise([flat, *widths]))
        if (size := weights * BYTES_A_PARAMETER) > machine.total_memory():
            raise InvalidArgumentError(
                f"{flags}: with --dim {self.dim}, the layers have at least {weights:,} weights, which need {size:,} "
                f"bytes to train; this machine has {machine.total_memory():,}. Choose fewer or narrower layers."
            )


@dataclass(frozen=True, kw_only=True)
class Settings(Shape):
    """Adds the options that say how it is trained. A `Recipe` fills in those that are None."""

    optimizer: str | None = _choice(None, "Classic: for the tables", OPTIMIZER_RATES, "Adam; FTRL for lr")
    learning_rate: float = option(0.002, "Adam's, for the dense layers.", number, above=0)
    table_rate: float | None = option(None, "Classic: the rate of --optimizer.", number, "by optimizer", above=0)
    linear_rate: float | None = option(None, "Classic: FTRL's, for linear weights.", number, "by columns", above=0)
    batch_size: int | None = option(
        None, "Examples in a step, of all ranks.", _count, "1024 a rank; less for a small file"
    )
    patience: int | None = option(None, "Stop after this many stalled epochs.", _count, "6; classic: 3")
    epochs: int | None = option(None, "The most epochs to train.", _count, f"{MOST_EPOCHS}; fewer for a large file")
    seed: int = option(0, "Decides every random choice.", _count, at_least=0)
    recipe: str | None = _choice(None, "The way of training", (AVERAGED, CLASSIC), "averaged; classic for lr")
    label_counts: bool | None = option(None, "Give the perceptron counts of the label.", arguments.flag, "on")
    negative_rate: float | None = option(None, "The share of negatives that the rows kept.", number, above=0, at_most=1)
    refit: bool = option(False, "Train again with the validation rows, for the best number of epochs.", arguments.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_classic = self.recipe == CLASSIC or self.model == "lr" or bool(self.classic_flags)
        has_counts = not is_classic and "label_counts" in ARCHITECTURES[self.model].options
        object.__setattr__(self, "recipe", CLASSIC if is_classic else AVERAGED)
        object.__setattr__(self, "label_counts", has_counts and self.label_counts is not False)

    @property
    def classic_flags(self) -> list[str]:
        return [flag(name) for name in CLASSIC_SETTINGS if getattr(self, name) is not None]
