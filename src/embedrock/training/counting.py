"""Counts the labels of the training rows, so that no row's own label reaches its counts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedrock.data.columns.vocabulary import FIRST_VALUE, KeyMap
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.preparation import Moments
from embedrock.models.counts import LabelCounts, find, keys_of

_FOLDS = 10
_MOST_KEYS = 1_000_000  # for each combination. Rows come shuffled, so the frequent values are among the first


class Labelled(NamedTuple):
    ids: np.ndarray  # as in `Examples`
    labels: np.ndarray  # standardised


def labelled(parts: Iterable[Examples], moments: Moments) -> Iterator[Labelled]:
    for part in parts:
        yield Labelled(part.ids, (part.labels[:, 0].astype(np.float64) - moments.mean) / moments.deviation)


def count(features: Sequence[int], parts: Callable[[], Iterable[Labelled]]) -> LabelCounts:
    """Count all the rows that `parts` yields, for the first values among them."""
    keys = np.empty(0, np.uint64)
    for ids, _ in parts():
        keys = np.concatenate([keys, keys_of(ids, features)])
        if len(keys := keys[np.sort(np.unique(keys, return_index=True)[1])][:_MOST_KEYS]) == _MOST_KEYS:
            break
    known = KeyMap.of(keys)
    cells = ((find(known, keys_of(ids, features)), labels) for ids, labels in parts())
    return LabelCounts(features, keys, _add_up(cells, len(keys), folds=1)[:, 0].astype(np.float32))


class Folds:
    """Deals shuffled rows into folds by their positions. A row gets the counts of the other folds."""

    def __init__(self, counts: LabelCounts, parts: Iterable[Labelled]) -> None:
        self._counts = counts
        self._others = _add_up(((counts.rows(ids), labels) for ids, labels in parts), len(counts.keys), _FOLDS)
        np.subtract(self._others.sum(axis=1, keepdims=True), self._others, out=self._others)

    def numbers(self, ids: np.ndarray, start: int) -> np.ndarray:
        """Return the network's inputs for the rows from position `start`."""
        cells = _cells(self._counts.rows(ids), start, _FOLDS)
        return self._counts.standardised(self._others.reshape(-1, 2).take(cells, axis=0))


def _add_up(parts: Iterable[tuple[np.ndarray, np.ndarray]], keys: int, folds: int) -> np.ndarray:
    """Sum and count labels, given with their rows, into the shape [rows, folds, 2]."""
    totals, start = np.zeros((FIRST_VALUE + keys, folds, 2)), 0
    for rows, labels in parts:
        np.add.at(totals.view(complex).ravel(), _cells(rows, start, folds), labels + 1j)  # both in one pass
        start += len(rows)
    totals[:FIRST_VALUE] = 0
    return totals


def _cells(rows: np.ndarray, start: int, folds: int) -> np.ndarray:
    return np.asarray(rows * folds + np.arange(start, start + len(rows)) % folds)
