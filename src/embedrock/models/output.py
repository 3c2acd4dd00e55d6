"""From what the network computes to what the user asked for."""

from dataclasses import dataclass

import numpy as np

from embedrock.data.labels import Task

_LARGEST_LOGIT = 30  # not far beyond it, a float64 probability rounds to 1
_PRIOR_PRECISION = 2.0  # keeps the calibration near the identity when there are few validation rows
_SMALLEST_SCALE = 0.05  # a positive scale keeps the order of predictions, and so the AUC
_NEWTON_STEPS = 50


@dataclass(frozen=True)
class Output:
    """The network's `x` stands for `offset + scale * x`: a calibrated logit, or a numeric label in its own unit."""

    task: Task
    offset: float
    scale: float

    def apply(self, x: np.ndarray) -> np.ndarray:
        values = self.offset + self.scale * x.astype(np.float64)
        return _sigmoid(values) if self.task == "binary" else values

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """What the network is trained towards."""
        if self.task == "binary":
            return labels
        return ((labels.astype(np.float64) - self.offset) / self.scale).astype(np.float32)

    def calibrated(self, labels: np.ndarray, x: np.ndarray) -> "Output":
        """Platt scaling. The epoch with the best AUC is often too sure of itself, or not sure enough."""
        if self.task != "binary" or not np.isfinite(x).all() or labels.min() == labels.max():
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
        return Output(self.task, float(fit[0]), max(float(fit[1]), _SMALLEST_SCALE))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-np.clip(logits, -_LARGEST_LOGIT, _LARGEST_LOGIT))))
