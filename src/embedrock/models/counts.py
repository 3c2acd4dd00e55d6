"""Defines `LabelCounts`: how many training rows have some columns' values, and what their labels were."""

from collections.abc import Sequence

import numpy as np

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.columns.vocabulary import KeyMap
from embedrock.data.parallel import Tasks

NUMBERS = 2
"""The network gets this many from each `LabelCounts`: the smoothed mean label, and the logarithm of the count."""
_SMOOTHING = 2.0  # every value starts with this many rows of the mean label
_LEAST_VARIANCE = 0.01  # so that a number that hardly varies is not blown up


class LabelCounts:
    """Holds the counts for a combination of columns. Its `features` are columns of `Examples.ids`.

    `totals` has a row for each of `keys`, after the rows that every table starts with, which stay zeros. A row is the
    sum of the standardised labels, and their number.
    """

    def __init__(self, features: Sequence[int], keys: np.ndarray, totals: np.ndarray) -> None:
        self.features, self.keys, self.totals, self._rows = tuple(features), keys, totals, KeyMap.of(keys)
        numbers, weights = _numbers(totals), totals[:, 1].astype(np.float64)
        self._mean = np.average(numbers, 0, weights)
        self._scale = (np.average(np.square(numbers - self._mean), 0, weights) + _LEAST_VARIANCE) ** -0.5

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return find(self._rows, keys_of(ids, self.features))

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """Return the network's inputs for examples that were not counted."""
        return self.standardised(self.totals.take(self.rows(ids), axis=0))

    def standardised(self, totals: np.ndarray) -> np.ndarray:
        return np.asarray((_numbers(totals) - self._mean) * self._scale, np.float32)


def keys_of(ids: np.ndarray, features: Sequence[int]) -> np.ndarray:
    keys = np.zeros(len(ids), np.uint64)
    for feature in features:
        keys = hash_rows(keys + ids[:, feature].astype(np.uint64), seed=0)
    return keys


def find(known: KeyMap, keys: np.ndarray) -> np.ndarray:
    with Tasks() as tasks:
        known.find(keys, rows := np.empty(len(keys), np.int32), tasks)
    return rows


def _numbers(totals: np.ndarray) -> np.ndarray:
    sums, counts = totals.T
    return np.stack([sums / (counts + _SMOOTHING), np.log1p(counts)], axis=1)
