"""Everything that shapes a model and its training. The command line has a flag for each field."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from embedrock import arguments
from embedrock.embedding.config import STORED_DTYPES

MODELS = ("lr", "fm", "deepfm", "dlrm", "dcnv2")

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

# Chosen on the validation rows of the four data sets in docs/models.md.
_LINEAR_RATE = 0.8
_L2_TIMES_ROWS, _LARGEST_L2 = 1000, 0.015
_LARGEST_BATCH, _SMALLEST_BATCH = 1024, 16
_STEPS_AN_EPOCH = 12  # with fewer, early stopping would end the training of a small file before it had begun

_LOWEST_INTEGERS = {"dim": 1, "cross_layers": 0, "batch_size": 1, "epochs": 1, "patience": 1, "seed": 0}
_NUMBER_BOUNDS: dict[str, dict[str, float]] = {
    "dropout": {"at_least": 0, "below": 1},
    "l2": {"at_least": 0},
    "learning_rate": {"above": 0},
    "table_rate": {"above": 0},
    "linear_rate": {"above": 0},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = "deepfm"
    dim: int = 16
    table_dtype: str = "float32"
    layers: Sequence[int] = (256, 128)
    cross_layers: int = 3
    dropout: float = 0.0
    batch_norm: bool = False
    l2: float | None = None  # by default less for more rows, as a prior counts for less
    optimizer: str | None = None  # by default FTRL for lr, and Adam for the rest
    learning_rate: float = 0.002
    table_rate: float | None = None  # by default the one that suits the optimizer
    linear_rate: float | None = None  # by default less where more columns add up
    batch_size: int | None = None  # by default 1024, or less for a small file
    patience: int = 3
    epochs: int = 15
    seed: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field.name, value))

    def completed(self, rows: int, features: int) -> "Settings":
        """These settings with every default filled in, for a training set of that size."""
        linear_rate = self.linear_rate or round(_LINEAR_RATE / math.sqrt(features), 4)
        optimizer = self.optimizer or ("FTRL" if self.model == "lr" else "Adam")
        is_linear_ftrl = (self.model, optimizer) == ("lr", "FTRL")
        fitting = 2 ** int(math.log2(max(1, rows // _STEPS_AN_EPOCH)))
        return dataclasses.replace(
            self,
            l2=min(_LARGEST_L2, float(f"{_L2_TIMES_ROWS / rows:.2g}")) if self.l2 is None else self.l2,
            optimizer=optimizer,
            table_rate=self.table_rate or (linear_rate if is_linear_ftrl else OPTIMIZER_RATES[optimizer]),
            linear_rate=linear_rate,
            batch_size=self.batch_size or min(_LARGEST_BATCH, max(_SMALLEST_BATCH, fitting)),
        )


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _checked(name: str, value: Any) -> Any:
    if name in _LOWEST_INTEGERS:
        return arguments.integer(flag(name), value, at_least=_LOWEST_INTEGERS[name], below=2**63)
    if name in _NUMBER_BOUNDS:
        return arguments.number(flag(name), value, **_NUMBER_BOUNDS[name])
    if name == "layers":
        arguments.instance("--layers", value, list | tuple, "a list of widths")
        return tuple(arguments.integer("Each of --layers", width, at_least=1) for width in value)
    if name == "batch_norm":
        return arguments.flag(flag(name), value)
    options = {"model": MODELS, "optimizer": tuple(OPTIMIZER_RATES), "table_dtype": STORED_DTYPES}[name]
    spelled = str(value).lower().replace("-", "").replace("_", "")
    return arguments.choice(flag(name), next((o for o in options if o.lower() == spelled), value), options)
