"""Defines the recipes, which choose how a model is trained: its defaults, optimizers and learning rates.

Their numbers were chosen on the validation rows of the data in docs/accuracy.md.
docs/how-training-works.md gives their reasons.
"""

import abc
import dataclasses
import math
from typing import Any, NamedTuple, cast

from embedrock import optimizers
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import AVERAGED, MOST_EPOCHS, OPTIMIZER_RATES, Settings
from embedrock.optimizers.averaged import AveragedAdam
from embedrock.optimizers.base import DynamicLearningRate, Optimizer

_LARGEST_BATCH, _SMALLEST_BATCH = 1024, 16
_STEPS_AN_EPOCH = 12  # with fewer, early stopping would end the training of a small file before it had begun
_STEPS_ON_RANKS = 800  # an epoch keeps so many if the batch grows to give each rank a whole one
_SMALL_LOG, _LARGE_LOG = 25_000, 100_000  # rows
_EXAMPLES = 3_000_000  # that are worth training on, in whole epochs
_TABLE_RATE = 0.02
_LEAST_NOVELTY = 0.1  # so that an old model still follows a change
_EPSILON = 0.03  # large, so that one weak gradient does not move a rare row by a full step
_WARM_UP_STEPS = 80, 200  # the least and the most; between them, two epochs
_CLASSIC_OPTIONS: dict[str, dict[str, Any]] = {
    "Adam": {"bias_correction": True},
    # In FTRL's usual form, lowering the rate would shrink every weight.
    "FTRL": {"multiply_linear_by_learning_rate": True, "beta": 5.0},
}


class Lineage(NamedTuple):
    """Says how much training the model that is continued has had, its own predecessors included."""

    rows: int = 0
    steps: int = 0


class Recipe(abc.ABC):
    """Completes the user's settings for a training set of so many `rows` and `features`."""

    decay = 0.3
    """The factor for every rate after an epoch that is not the best so far."""
    id_dropout = 0.0
    """The share of values that training hides, as long as the model does no better than a constant."""

    def __init__(self, given: Settings, rows: int, features: int, lineage: Lineage, ranks: int) -> None:
        self._rows, self._features, self.lineage = rows, features, lineage
        self._groups = list(ARCHITECTURES[given.model].lookups(given.dim))
        largest = _LARGEST_BATCH
        if ARCHITECTURES[given.model].items:  # whose columns form no pairs, and whose step grows with its rows squared
            self._features, largest = 1, _LARGEST_BATCH // 2
        fitting, shared = (2 ** int(math.log2(max(1, rows // x))) for x in (_STEPS_AN_EPOCH, _STEPS_ON_RANKS))
        largest = max(largest, min(largest * ranks, shared))
        self.batch_size = given.batch_size or min(largest, max(_SMALLEST_BATCH, fitting))
        self.settings = dataclasses.replace(given, batch_size=self.batch_size, **self._defaults(given))

    @staticmethod
    def of(given: Settings, rows: int, features: int, lineage: Lineage = Lineage(), ranks: int = 1) -> "Recipe":  # noqa: B008
        if given.recipe == AVERAGED:
            return Averaged(given, rows, features, lineage, ranks)
        return Classic(given, rows, features, lineage, ranks=1)  # whose batch never grows

    def table_optimizers(self) -> dict[str, Optimizer]:
        """Build the optimizer of each group of tables."""
        return {group: self._optimizer(group, DynamicLearningRate(tag=tag)) for tag, group in enumerate(self._groups)}

    def rates(self, scale: float) -> tuple[float, list[float]]:
        """Return the learning rate of the dense layers, and those of the tables by tag."""
        return scale * self._dense_rate(), [scale * self._rate(group) for group in self._groups]

    def merit(self, merits: list[float]) -> list[float]:
        """Return those of a task's merits that decide the best epoch."""
        return merits[:1]

    def fading(self, count: int) -> float:
        """Return the share of the weights' average that step number `count` keeps."""
        return 0.0

    def _dense_rate(self) -> float:
        return self.settings.learning_rate

    @abc.abstractmethod
    def _defaults(self, given: Settings) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _optimizer(self, group: str, rate: DynamicLearningRate) -> Optimizer: ...

    @abc.abstractmethod
    def _rate(self, group: str) -> float: ...


class Averaged(Recipe):
    """Trains at a high rate under a prior on every row, and keeps the moving average of the weights."""

    decay, id_dropout = 0.6, 0.07

    def merit(self, merits: list[float]) -> list[float]:
        return merits  # the loss goes on falling where the AUC is already 1

    def fading(self, count: int) -> float:
        return 1 - 2 / (min(count, self._span) + 1)

    @property
    def _span(self) -> float:
        """The steps in two epochs."""
        return 2 * max(1, self._rows / self.batch_size)

    @property
    def _damping(self) -> float:
        """A rare row's first update grows with the steps before it, so a large log needs more restraint."""
        return math.sqrt(max(1, self._rows / _LARGE_LOG))

    @property
    def _haste(self) -> float:
        """A small file has few steps in which to learn."""
        return min(4, math.sqrt(max(1, _SMALL_LOG / self._rows)))

    @property
    def _novelty(self) -> float:
        """The new rows' share of all that a model has learned from. At full rates, it would forget the others."""
        return max(_LEAST_NOVELTY, self._rows / (self._rows + self.lineage.rows))

    def _dense_rate(self) -> float:
        return self.settings.learning_rate * self._novelty**2

    def _defaults(self, given: Settings) -> dict[str, Any]:
        epochs = min(MOST_EPOCHS, math.ceil(_EXAMPLES / self._rows))
        return {"epochs": given.epochs or epochs, "patience": given.patience or 6}  # which outlasts the warm-up

    def _optimizer(self, group: str, rate: DynamicLearningRate) -> Optimizer:
        # This is a weight's precision, against the loss of all rows. More columns have more pairs to overfit with.
        precision = 10 * math.sqrt(self._features) if group == "vectors" else 3
        prior = precision * self._damping * min(1, self.batch_size / self._rows) * self._novelty
        _, warm_up, _ = sorted([self._span, *_WARM_UP_STEPS])
        epsilon = _EPSILON / self._haste**3  # the first gradients of an interaction are weak too
        return AveragedAdam(
            learning_rate=rate,
            epsilon=epsilon,
            prior_factor=prior,
            span=self._span,
            warm_up=warm_up,
            start=self.lineage.steps,
        )

    def _rate(self, group: str) -> float:
        if group == "weights":
            return _TABLE_RATE / (math.sqrt(self._features) / self._haste) * math.sqrt(self._novelty)
        restraint = self._damping * min(2, self._haste)  # or they overfit before the weights have learned
        return _TABLE_RATE / restraint * self._novelty


class Classic(Recipe):
    """Trains as release 0.1.0 did. `--optimizer` trains the first group, and weights beside vectors have FTRL."""

    def _defaults(self, given: Settings) -> dict[str, Any]:
        linear_rate = given.linear_rate or round(0.8 / math.sqrt(self._features), 4)
        is_linear = "vectors" not in self._groups
        name = given.optimizer or ("FTRL" if is_linear else "Adam")
        return {
            "epochs": given.epochs or MOST_EPOCHS,
            "patience": given.patience or 3,
            "l2": min(0.015, float(f"{1000 / self._rows:.2g}")) if given.l2 is None else given.l2,
            "optimizer": name,
            "table_rate": given.table_rate or (linear_rate if is_linear and name == "FTRL" else OPTIMIZER_RATES[name]),
            "linear_rate": linear_rate,
        }

    def _optimizer(self, group: str, rate: DynamicLearningRate) -> Optimizer:
        name = str(self.settings.optimizer) if group == self._groups[0] else "FTRL"
        # `l2` is relative to the mean loss, but the tables see the summed one.
        penalty = self.settings.l2 * self.batch_size if group == "vectors" and self.settings.l2 else None
        optimizer: Optimizer = getattr(optimizers, name)(
            learning_rate=rate, l2_factor=penalty, **_CLASSIC_OPTIONS.get(name, {})
        )
        return optimizer

    def _rate(self, group: str) -> float:
        return cast(float, self.settings.table_rate if group == self._groups[0] else self.settings.linear_rate)
