"""Defines the `Recipe`, which chooses how a model is trained: its defaults, optimizers and learning rates."""

import dataclasses
import math
from typing import Any

from embedrock import optimizers
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import OPTIMIZER_RATES, Settings
from embedrock.optimizers.base import DynamicLearningRate, Optimizer

# Chosen on the validation rows of the four data sets in docs/models.md.
_LINEAR_RATE = 0.8
_L2_TIMES_ROWS, _LARGEST_L2 = 1000, 0.015
_LARGEST_BATCH, _SMALLEST_BATCH = 1024, 16
_STEPS_AN_EPOCH = 12  # with fewer, early stopping would end the training of a small file before it had begun

_OPTIONS: dict[str, dict[str, Any]] = {
    "Adam": {"bias_correction": True},
    # In FTRL's usual form, lowering the rate would shrink every weight.
    "FTRL": {"multiply_linear_by_learning_rate": True, "beta": 5.0},
}


class Recipe:
    """Completes the user's settings for a training set of so many `rows` and `features`."""

    decay = 0.3
    """The factor for every rate after an epoch that is not the best so far."""

    def __init__(self, given: Settings, rows: int, features: int) -> None:
        linear_rate = given.linear_rate or round(_LINEAR_RATE / math.sqrt(features), 4)
        self._groups = list(ARCHITECTURES[given.model].lookups(given.dim))
        is_linear = "vectors" not in self._groups
        name = given.optimizer or ("FTRL" if is_linear else "Adam")
        table_rate = given.table_rate or (linear_rate if is_linear and name == "FTRL" else OPTIMIZER_RATES[name])
        l2 = min(_LARGEST_L2, float(f"{_L2_TIMES_ROWS / rows:.2g}")) if given.l2 is None else given.l2
        fitting = 2 ** int(math.log2(max(1, rows // _STEPS_AN_EPOCH)))
        self.batch_size = given.batch_size or min(_LARGEST_BATCH, max(_SMALLEST_BATCH, fitting))
        self.settings = dataclasses.replace(
            given, l2=l2, optimizer=name, table_rate=table_rate, linear_rate=linear_rate, batch_size=self.batch_size
        )
        # The chosen optimizer trains the first group. Weights that sit beside vectors always have FTRL.
        self._names, self._rates = (name, "FTRL"), (table_rate, linear_rate)[: len(self._groups)]
        self._penalty = l2 * self.batch_size  # `l2` is relative to the mean loss, but the tables see the summed one

    def table_optimizers(self) -> dict[str, Optimizer]:
        """Build the optimizer of each group of tables."""
        return {
            group: getattr(optimizers, name)(
                learning_rate=DynamicLearningRate(tag=tag),
                l2_factor=self._penalty if group == "vectors" and self._penalty else None,
                **_OPTIONS.get(name, {}),
            )
            for tag, (group, name) in enumerate(zip(self._groups, self._names, strict=False))
        }

    def rates(self, scale: float) -> tuple[float, list[float]]:
        """Return the learning rate of the dense layers, and those of the tables by tag."""
        return scale * self.settings.learning_rate, [scale * rate for rate in self._rates]
