"""Defines `LabelCounts`: how many training rows have some columns' values, and what their labels were."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import lazy
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.data.columns.hashing import rehash
from embedrock.data.columns.vocabulary import FEW_KEYS, KeyMap
from embedrock.dtypes import int32, uint64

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
        return self._rows.find(keys_of(ids, self.features))

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """Return the network's inputs for examples that were not counted."""
        return self.table.take(self.rows(ids), axis=0)

    @lazy.attribute
    def table(self) -> np.ndarray:
        return self.standardised(self.totals)

    def standardised(self, totals: np.ndarray) -> np.ndarray:
        return np.asarray((_numbers(totals) - self._mean) * self._scale, np.float32)


def key_of(ids: Sequence[Any]) -> Any:
    """Hash one id from each column. They are unsigned words, as `rehash` takes them."""
    return functools.reduce(lambda key, more: rehash(key + more), ids[1:], rehash(ids[0]))


def keys_of(ids: np.ndarray, features: Sequence[int]) -> np.ndarray:
    ids = ids.astype(int32, copy=False)
    keys, columns = np.empty(len(ids), np.uint64), np.array(features) * ids.strides[1] + address_of(ids)
    function = _hash_ids(width=len(features))
    call = function.call if len(ids) > FEW_KEYS else function.call_holding_gil
    call(address_of(columns), ids.strides[0], address_of(keys), len(ids))
    return keys


@kernel
def _hash_ids(k: Kernel, columns: Expr, stride: Expr, keys: Expr, count: Expr, *, width: int) -> None:
    with k.loop(0, count) as row:
        ids = [Array(k, Array(k, columns)[i] + row * stride, int32)[0].astype(uint64) for i in range(width)]
        Array(k, keys, uint64)[row] = key_of(ids)


def _numbers(totals: np.ndarray) -> np.ndarray:
    sums, counts = totals.T
    return np.stack([sums / (counts + _SMOOTHING), np.log1p(counts)], axis=1)
