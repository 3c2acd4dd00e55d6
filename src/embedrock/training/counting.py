"""Counts the labels of the training rows, so that no row's own label reaches its counts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedrock.data.columns.vocabulary import FIRST_VALUE, KeyMap
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.preparation import Dataset
from embedrock.models.counts import LabelCounts, keys_of

_FOLDS = 10
_MOST_KEYS = 1_000_000  # for each combination. Rows come shuffled, so the frequent values are among the first


class Labelled(NamedTuple):
    ids: np.ndarray  # as in `Examples`
    labels: np.ndarray  # the first label, standardised
    weights: np.ndarray  # 0 where a row lacks it


def labelled(parts: Iterable[Examples], dataset: Dataset) -> Iterator[Labelled]:
    mean, deviation = dataset.moments[0]
    for part in parts:
        labels, weights = (part.labels[:, 0].astype(np.float64) - mean) / deviation, dataset.weights_of(part)
        weights = np.ones(len(part)) if weights is None else weights.reshape(len(part), -1)[:, 0]
        yield Labelled(part.ids, np.nan_to_num(labels), weights)


def count(
    features: Sequence[int], parts: Callable[[], Iterable[Labelled]], before: LabelCounts | None = None
) -> LabelCounts:
    """Count all the rows that `parts` yields, for the first values among them. Add them to the counts `before`."""
    keys = before.keys if before else np.empty(0, np.uint64)
    for part in parts():
        keys = np.concatenate([keys, keys_of(part.ids, features)])
        if len(keys := keys[np.sort(np.unique(keys, return_index=True)[1])][:_MOST_KEYS]) == _MOST_KEYS:
            break
    known = KeyMap.of(keys)
    totals = _add_up(parts(), lambda ids: known.find(keys_of(ids, features)), len(keys), folds=1)[:, 0]
    if before:
        totals[: len(before.totals)] += before.totals
    return LabelCounts(features, keys, totals.astype(np.float32))


class Folds:
    """Deals shuffled rows into folds by their positions. A row gets all the counts but those of its own fold."""

    def __init__(self, counts: LabelCounts, parts: Iterable[Labelled]) -> None:
        self._counts, self._others = counts, _add_up(parts, counts.rows, len(counts.keys), _FOLDS)
        own = self._others.sum(axis=1, keepdims=True)
        earlier = counts.totals[:, None] - own.astype(np.float32)  # rounded alike, or the rest would hint at the label
        np.subtract(own, self._others, out=self._others)
        self._others += earlier

    def numbers(self, ids: np.ndarray, start: int) -> np.ndarray:
        """Return the network's inputs for the rows from position `start`."""
        cells = _cells(self._counts.rows(ids), start, _FOLDS)
        return self._counts.standardised(self._others.reshape(-1, 2).take(cells, axis=0))


def _add_up(
    parts: Iterable[Labelled], rows_of: Callable[[np.ndarray], np.ndarray], keys: int, folds: int
) -> np.ndarray:
    """Sum and count labels into the shape [rows, folds, 2]."""
    totals, start = np.zeros((FIRST_VALUE + keys, folds, 2)), 0
    for ids, labels, weights in parts:
        both = weights * (labels + 1j)  # in one pass
        np.add.at(totals.view(complex).ravel(), _cells(rows_of(ids), start, folds), both)
        start += len(ids)
    totals[:FIRST_VALUE] = 0
    return totals


def _cells(rows: np.ndarray, start: int, folds: int) -> np.ndarray:
    return np.asarray(rows * folds + np.arange(start, start + len(rows)) % folds)
