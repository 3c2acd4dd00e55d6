"""Defines the kinds of prediction. A `Task` has the loss, the metrics and the link function for a kind of label."""

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from embedrock import risc
from embedrock.models.layers import Tensor
from embedrock.models.metrics import AUC, LOGLOSS, RMSE, Metric, Metrics, Scored

_LARGEST_LOGIT = 30.0  # not far beyond it, a float64 probability rounds to 1
_PRIOR_PRECISION = 2.0  # keeps the calibration near the identity when there are few validation rows
_SMALLEST_SCALE = 0.05  # a positive scale keeps the order of predictions, and so the AUC
_NEWTON_STEPS = 50


@dataclass(frozen=True)
class Task(abc.ABC):
    """Converts the network's output `x` to a prediction: `offset + scale * x`, which a subclass may transform."""

    name: ClassVar[str]  # as a label states it
    prediction_name: ClassVar[str]  # heads a column of predictions
    metrics: ClassVar[tuple[Metric, ...]]  # early stopping follows the first that is defined
    offset: float = 0
    scale: float = 1

    @classmethod
    @abc.abstractmethod
    def initial(cls, mean: float, deviation: float) -> tuple["Task", float]:
        """Return the task for training labels with these moments, and the output that predicts their mean."""

    @abc.abstractmethod
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """Trace the loss of each example."""

    @abc.abstractmethod
    def training_metrics(self, loss: float) -> Metrics:
        """Express an epoch's mean loss, in the label's units, as a metric."""

    @abc.abstractmethod
    def unexplained(self, metrics: Any, mean: float) -> float:
        """Divide the loss that `metrics` show by that of always predicting the labels' `mean`."""

    def in_label_units(self, loss: float) -> float:
        return loss

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Convert labels to what the network is trained towards."""
        return labels

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        """Compute with NumPy or, to trace it, with `xp=risc`."""
        return self.offset + self.scale * x.astype(np.float64)

    def calibrated(self, labels: np.ndarray, x: np.ndarray) -> "Task":
        """Return this task with its predictions fitted to validation rows."""
        return self

    def measure(self, scored: Scored) -> Metrics:
        return {metric.name: metric.compute(*scored) for metric in self.metrics}


class Regression(Task):
    """Predicts a number. The network learns the standardised label, by squared error."""

    name, prediction_name, metrics = "regression", "prediction", (RMSE,)

    @classmethod
    def initial(cls, mean: float, deviation: float) -> tuple[Task, float]:
        return cls(mean, deviation), 0

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return 0.5 * risc.square(x - targets)

    def training_metrics(self, loss: float) -> Metrics:
        return {RMSE.name: math.sqrt(loss)}

    def unexplained(self, metrics: Any, mean: float) -> float:
        return float(metrics[RMSE.name] / self.scale) ** 2

    def in_label_units(self, loss: float) -> float:
        return 2 * loss * self.scale**2

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return ((labels.astype(np.float64) - self.offset) / self.scale).astype(np.float32)


class Binary(Task):
    """Predicts the probability of a 1. The network learns its logit, by log loss."""

    name, prediction_name, metrics = "binary", "probability", (AUC, LOGLOSS)

    @classmethod
    def initial(cls, mean: float, deviation: float) -> tuple[Task, float]:
        return cls(), math.log(mean / (1 - mean))

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return risc.softplus(x) - targets * x

    def training_metrics(self, loss: float) -> Metrics:
        return {LOGLOSS.name: loss}

    def unexplained(self, metrics: Any, mean: float) -> float:
        return -float(metrics[LOGLOSS.name]) / (mean * math.log(mean) + (1 - mean) * math.log1p(-mean))

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        return _sigmoid(super().predict(x), xp)

    def calibrated(self, labels: np.ndarray, x: np.ndarray) -> Task:
        """Apply Platt scaling, since the epoch with the best AUC is often overconfident or underconfident."""
        if not np.isfinite(x).all() or labels.min() == labels.max():
            return self
        x = x.astype(np.float64)
        identity, fit = np.array([0.0, 1.0]), np.zeros(2)  # from zero, Newton's method does not overshoot
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(fit[0] + fit[1] * x)
            errors, curvatures = chances - labels, chances * (1 - chances)
            gradient = np.array([errors.sum(), (errors * x).sum()]) + _PRIOR_PRECISION * (fit - identity)
            moments = [(curvatures * x**power).sum() for power in range(3)]
            step = np.linalg.solve(np.array([moments[:2], moments[1:]]) + _PRIOR_PRECISION * np.eye(2), gradient)
            fit -= step
            if np.abs(step).max() < 1e-6:
                break
        return Binary(float(fit[0]), max(float(fit[1]), _SMALLEST_SCALE))


TASKS: dict[str, type[Task]] = {task.name: task for task in (Binary, Regression)}


def _sigmoid(logits: Tensor, xp: Any = np) -> Tensor:
    return 1 / (1 + xp.exp(-xp.minimum(xp.maximum(logits, -_LARGEST_LOGIT), _LARGEST_LOGIT)))
