"""How good predictions are. A metric that is undefined, as AUC is on one class, is None."""

from dataclasses import dataclass

import numpy as np

from embedrock.data.labels import Task

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Scored:
    """Labels beside predictions: probabilities, or numbers for a numeric label."""

    task: Task
    labels: np.ndarray
    predictions: np.ndarray

    def metrics(self) -> Metrics:
        if self.task == "regression":
            return {"rmse": rmse(self.labels, self.predictions)}
        return {"auc": auc(self.labels, self.predictions), "logloss": logloss(self.labels, self.predictions)}


def merit(metrics: Metrics) -> float:
    """The number that early stopping raises: AUC where it is defined, else minus the loss."""
    name, value = next((name, value) for name, value in metrics.items() if value is not None)
    return value if name == "auc" else -value


def roc(labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positives at each threshold, from the highest down. Ties move together."""
    order = np.argsort(predictions)[::-1]
    lasts = np.append(np.flatnonzero(np.diff(predictions[order])), len(order) - 1)
    true = np.cumsum(labels[order], dtype=np.float64)[lasts]
    return np.append(0, lasts + 1 - true), np.append(0, true)


def auc(labels: np.ndarray, predictions: np.ndarray) -> float | None:
    false, true = roc(labels, predictions)
    return float(np.trapezoid(true, false) / (false[-1] * true[-1])) if false[-1] and true[-1] else None


def logloss(labels: np.ndarray, predictions: np.ndarray) -> float:
    """As in scikit-learn, a probability of 0 or 1 is moved inside by the spacing of float64."""
    chances = np.where(labels == 1, predictions, 1 - predictions.astype(np.float64))
    return float(-np.log(np.maximum(chances, np.finfo(np.float64).eps)).mean())


def rmse(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.sqrt(np.square(predictions.astype(np.float64) - labels).mean()))


def calibration(labels: np.ndarray, predictions: np.ndarray, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """The mean prediction and the mean label in groups of equal size, from the lowest predictions up."""
    groups = np.array_split(np.argsort(predictions), min(bins, len(labels)))
    return np.array([predictions[rows].mean() for rows in groups]), np.array([labels[rows].mean() for rows in groups])
