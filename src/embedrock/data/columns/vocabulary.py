"""Counts the 64-bit keys of values, and finds each key's row in a table."""

import numpy as np

MISSING, RARE, FIRST_VALUE = 0, 1, 2
"""Every table starts with a row for missing values, and one that rare and unseen values share."""


class KeyCounter:
    """Counts 64-bit keys, in 16 bytes for each distinct one."""

    def __init__(self) -> None:
        self._parts = [(np.empty(0, np.uint64), np.empty(0, np.int64))]
        self._pending = 0

    def add(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self._parts.append((keys, counts))
        self._pending += len(keys)
        if self._pending > len(self._parts[0][0]):  # waiting this long keeps the amortised cost of a key constant
            self.totals()

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct keys in ascending order, and the count of each."""
        keys, counts = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        keys, positions = np.unique(keys, return_inverse=True)
        self._parts, self._pending = [(keys, np.bincount(positions, counts, len(keys)).astype(np.int64))], 0
        return self._parts[0]


def find_keys(vocabulary: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the row of each key. `vocabulary` holds, sorted, the keys that have a row of their own."""
    rows = np.full(len(keys), RARE, np.int32)
    if len(vocabulary):
        order = np.argsort(keys)  # searches in order stay in the cache
        positions = np.minimum(np.searchsorted(vocabulary, keys[order]), len(vocabulary) - 1)
        rows[order] = np.where(vocabulary[positions] == keys[order], positions + FIRST_VALUE, RARE)
    return rows
