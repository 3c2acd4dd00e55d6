"""Measures how good predictions are. A metric that is undefined, as AUC is on one class, is None."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Metrics = dict[str, float | None]


class Scored(NamedTuple):
    """Holds labels beside their predictions, which are probabilities, or numbers for a numeric label."""

    labels: np.ndarray
    predictions: np.ndarray


class Metric(NamedTuple):
    name: str  # in results
    title: str  # in the terminal and the report
    higher_is_better: bool
    compute: Callable[[np.ndarray, np.ndarray], float | None]  # from the fields of a `Scored`


def merits(metrics: Metrics) -> list[float]:
    """Return the metrics that are defined, with the losses negated, so that more is better."""
    return [x if METRICS[name].higher_is_better else -x for name, x in metrics.items() if x is not None]


def roc(labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the false and the true positives at each threshold, from the highest down. Ties move together."""
    order = np.argsort(predictions)[::-1]
    lasts = np.append(np.flatnonzero(np.diff(predictions[order])), len(order) - 1)
    true = np.cumsum(labels[order], dtype=np.float64)[lasts]
    return np.append(0, lasts + 1 - true), np.append(0, true)


def auc(labels: np.ndarray, predictions: np.ndarray) -> float | None:
    false, true = roc(labels, predictions)
    return float(np.trapezoid(true, false) / (false[-1] * true[-1])) if false[-1] and true[-1] else None


def logloss(labels: np.ndarray, predictions: np.ndarray) -> float:
    """Compute the mean log loss. As in scikit-learn, a probability of 0 counts as float64's epsilon."""
    chances = np.where(labels == 1, predictions, 1 - predictions.astype(np.float64))
    return float(-np.log(np.maximum(chances, np.finfo(np.float64).eps)).mean())


def rmse(labels: np.ndarray, predictions: np.ndarray) -> float:
    return float(np.sqrt(np.square(predictions.astype(np.float64) - labels).mean()))


def calibration(labels: np.ndarray, predictions: np.ndarray, bins: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """Average the predictions and the labels in groups of equal size, from the lowest predictions up."""
    groups = np.array_split(np.argsort(predictions), min(bins, len(labels)))
    return np.array([predictions[rows].mean() for rows in groups]), np.array([labels[rows].mean() for rows in groups])


AUC = Metric("auc", "AUC", True, auc)
LOGLOSS = Metric("logloss", "logloss", False, logloss)
RMSE = Metric("rmse", "RMSE", False, rmse)
METRICS = {metric.name: metric for metric in (AUC, LOGLOSS, RMSE)}
