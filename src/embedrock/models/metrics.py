"""Measures how good predictions are. A metric that is undefined, as AUC is on one class, is None."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Metrics = dict[str, Any]
"""Each metric by its name. With several labels these are means, and "labels" has each label's own."""

TOP = 10  # the cut-off of NDCG and recall
_CALIBRATION_BINS = 10


class Scored(NamedTuple):
    """Holds labels beside their predictions, which are probabilities, or numbers for a numeric label.

    With several labels, both have a column for each. A label or a group that a row lacks is NaN.
    """

    labels: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Scored":
        return Scored(*(None if x is None else x[rows] for x in self))  # type: ignore[arg-type]

    def of_label(self, index: int) -> "Scored":
        own = self._replace(labels=self.labels[:, index], predictions=self.predictions[:, index])
        return own.take(~np.isnan(own.labels))

    def counted(self) -> "Scored":
        """Leave out the rows that weigh nothing."""
        return self if self.weights is None else self.take(self.weights > 0)

    def with_negatives_times(self, factor: float) -> "Scored":
        if factor == 1:
            return self
        factors = np.where(self.labels == 0, factor, 1)
        return self._replace(weights=factors if self.weights is None else factors * self.weights)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


class Metric(NamedTuple):
    name: str  # in results
    title: str  # in the terminal and the report
    higher_is_better: bool
    compute: Callable[[Scored], float | None]
    needs_groups: bool = False


def roc(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Add up the false and the true positives at each threshold, from the highest down. Ties move together."""
    order = np.argsort(scored.predictions)[::-1]
    lasts = np.append(np.flatnonzero(np.diff(scored.predictions[order])), len(order) - 1)
    labels, weights = scored.labels[order], 1 if scored.weights is None else scored.weights[order]
    false, true = (np.append(0, np.cumsum(x * weights, dtype=np.float64)[lasts]) for x in (1 - labels, labels))
    return false, true


def auc(scored: Scored) -> float | None:
    false, true = roc(scored)
    return float(np.trapezoid(true, false) / (false[-1] * true[-1])) if false[-1] and true[-1] else None


def logloss(scored: Scored) -> float:
    """Compute the mean log loss. As in scikit-learn, a probability of 0 counts as float64's epsilon."""
    chances = np.where(scored.labels == 1, scored.predictions, 1 - scored.predictions.astype(np.float64))
    return -scored.mean(np.log(np.maximum(chances, np.finfo(np.float64).eps)))


def rmse(scored: Scored) -> float:
    return float(np.sqrt(scored.mean(np.square(scored.predictions.astype(np.float64) - scored.labels))))


class _Ranking:
    """Sorts rows by group, and then from the highest prediction down. A tie is a run of equal predictions."""

    def __init__(self, scored: Scored) -> None:
        assert scored.groups is not None
        order = np.lexsort((-scored.predictions, scored.groups))[: np.count_nonzero(~np.isnan(scored.groups))]
        self.labels = scored.labels[order]
        self.weights = np.ones(len(order)) if scored.weights is None else scored.weights[order]
        starts, changes = (np.diff(x[order], prepend=np.nan) != 0 for x in (scored.groups, scored.predictions))
        self.groups, self.ties = np.cumsum(starts) - 1, np.cumsum(starts | changes) - 1
        self.firsts = np.flatnonzero(starts)[self.groups]  # where each row's group starts

    def by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, values)


def gauc(scored: Scored) -> float | None:
    """Average the AUC of each group that has both classes, weighted by its rows."""
    ranking = _Ranking(scored)
    true, false = ranking.weights * ranking.labels, ranking.weights * (1 - ranking.labels)
    # For each row, the weight of the positives that rank above it in its group, plus half of those tied with it.
    tied, before = np.bincount(ranking.ties, true), np.cumsum(true) - true
    above = (np.cumsum(tied) - tied / 2)[ranking.ties] - before[ranking.firsts]
    pairs = ranking.by_group(true) * ranking.by_group(false)
    if not (both := pairs > 0).any():
        return None
    own = ranking.by_group(false * above)[both] / pairs[both]
    return float(np.average(own, weights=ranking.by_group(ranking.weights)[both]))


def ndcg(scored: Scored) -> float | None:
    """Average NDCG over the groups whose labels differ. A label is its gain, and a group has its rows' mean weight."""
    ranking = _Ranking(scored)
    labels = ranking.labels
    varied = ranking.by_group(labels != labels[ranking.firsts]) > 0
    if not varied.any() or labels.min() < 0:
        return None
    places = np.arange(len(labels)) - ranking.firsts
    discounts = (places < TOP) / np.log2(places + 2)
    gains = (np.bincount(ranking.ties, labels) / np.bincount(ranking.ties))[ranking.ties]  # a tie shares its mean
    ideal_gains = labels[np.lexsort((-labels, ranking.groups))]
    dcg, ideal_dcg = (ranking.by_group(discounts * x)[varied] for x in (gains, ideal_gains))
    weights = ranking.by_group(ranking.weights) / np.bincount(ranking.groups)
    return float(np.average(dcg / ideal_dcg, weights=weights[varied]))


def recall(scored: Scored) -> float:
    """Return the share of rows whose label is among the items of their prediction."""
    return scored.mean((scored.predictions == scored.labels[:, None]).any(axis=1))


def ndcg_of_items(scored: Scored) -> float:
    """Return the mean NDCG of ranked items, where a row's label is its one relevant item."""
    hits = scored.predictions == scored.labels[:, None]
    return scored.mean(hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2)))


def calibration(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Average the predictions and the labels in groups of equal size, from the lowest predictions up."""
    bins = min(_CALIBRATION_BINS, len(scored.labels))
    parts = [scored.take(rows) for rows in np.array_split(np.argsort(scored.predictions), bins)]
    return np.array([x.mean(x.predictions) for x in parts]), np.array([x.mean(x.labels) for x in parts])


def ratio(scored: Scored) -> float | None:
    """Divide the mean prediction by the mean label."""
    return scored.mean(scored.predictions) / mean if (mean := scored.mean(scored.labels)) else None


AUC = Metric("auc", "AUC", True, auc)
LOGLOSS = Metric("logloss", "logloss", False, logloss)
RMSE = Metric("rmse", "RMSE", False, rmse)
GAUC = Metric("gauc", "GAUC", True, gauc, needs_groups=True)
NDCG = Metric("ndcg", f"NDCG@{TOP}", True, ndcg, needs_groups=True)
RECALL = Metric("recall", f"recall@{TOP}", True, recall)
ITEM_NDCG = Metric(NDCG.name, NDCG.title, True, ndcg_of_items)
RATIO = Metric("calibration_ratio", "calibration ratio", False, ratio)
METRICS = {metric.name: metric for metric in (AUC, LOGLOSS, RMSE, GAUC, RECALL, NDCG, RATIO)}
TITLES = {name: metric.title for name, metric in METRICS.items()} | {"loss": "loss"}  # the last is of several labels
