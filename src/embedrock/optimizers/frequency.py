"""Streaming frequency estimation (Yi and others, 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from embedrock import risc
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import POSITIVE
from embedrock.risc import Value
from embedrock.risc.graph import Tensor


@dataclass(frozen=True, kw_only=True)
class FrequencyEstimator(Optimizer):
    """Estimates the mean number of steps between a row's hits, in a table of dim 1. Gradients are ignored.

    Rows start at `max_delta`, unless the table has an initializer. A row `w` in the batch changes like this:

        delta = step - last_hit_step
        c = min(delta, max_delta)
        w = c if delta >= outlier_threshold * w else (1 - tau) * w + tau * c
        last_hit_step = step

    Args:
        learning_rate: An `er.DynamicLearningRate` that delivers `step`, as on a TPU. With None, `step` is the number of
            `apply_gradients` calls so far.
        tau: The weight of the newest gap in the moving average, above 0 and below 1.
        max_delta: The largest gap that is counted, above 0.
        outlier_threshold: A gap of this many times the estimate replaces the estimate.
        weight_exponent: Unused, because TensorFlow does not publish where it applies.
    Raises:
        InvalidArgumentError: `learning_rate` is a constant, or a value is out of range.
    Example:
        >>> optimizer = er.optimizers.FrequencyEstimator(tau=0.5, max_delta=9)
        >>> table = er.TableConfig("items", vocabulary_size=2, dim=1, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[0]]))
        True
        >>> engine.retrieve("items")["parameters"].ravel()
        array([5., 9.], dtype=float32)
    """

    learning_rate: DynamicLearningRate | None = None  # type: ignore[assignment]
    tau: float = 0.01
    max_delta: float = 10000.0
    outlier_threshold: float = 10.0
    weight_exponent: float = 1.0

    _bounds: ClassVar = {"tau": {"above": 0, "below": 1}, "max_delta": POSITIVE}
    _counts_every_call: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.learning_rate, float):
            raise InvalidArgumentError(
                "FrequencyEstimator's learning_rate delivers the step, so it cannot be a constant. "
                "Pass an er.DynamicLearningRate, or leave it out to count calls."
            )

    def slots(self) -> dict[str, Slot]:
        return {"last_hit_step": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        delta = self._now(step) - row.last_hit_step
        capped = risc.minimum(delta, self.max_delta)
        average = (1 - self.tau) * row.parameters + self.tau * capped
        parameters = risc.where(delta >= self.outlier_threshold * row.parameters, capped, average)
        return row.replace(parameters=parameters, last_hit_step=self._now(step))

    def _now(self, step: Step) -> Tensor:
        return step.count if self.learning_rate is None else step.learning_rate

    @property
    def _initial_value(self) -> float:
        return self.max_delta

    def _steps_shown(self, slots: Mapping[str, np.ndarray]) -> int:
        hits = slots.get("last_hit_step")
        return 0 if hits is None or self.learning_rate else int(hits.max(initial=0, where=hits < 2**62))

    def _check_dim(self, dim: int) -> None:
        if dim != 1:
            raise InvalidArgumentError(f"FrequencyEstimator keeps one number a row, so dim must be 1, but is {dim}.")

    def _resume(self, row: Row, step: Step) -> Row:
        return row.replace(last_hit_step=self._now(step))
