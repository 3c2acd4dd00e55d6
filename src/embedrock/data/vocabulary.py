"""From values to rows of a table: a vocabulary for text, and quantile buckets for numbers."""

import numpy as np

MISSING, RARE, FIRST_VALUE = 0, 1, 2
"""Every table starts with a row for missing values, and one that rare and unseen values share."""

BUCKETS = 32
_FEWEST_BUCKETS, _ROWS_A_BUCKET = 4, 128  # in a small file, many buckets would each learn noise


class KeyCounter:
    """Counts 64-bit keys, in 16 bytes for each distinct one."""

    def __init__(self) -> None:
        self._parts = [(np.empty(0, np.uint64), np.empty(0, np.int64))]
        self._pending = 0

    def add(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self._parts.append((keys, counts))
        self._pending += len(keys)
        if self._pending > len(self._parts[0][0]):  # merging no sooner keeps the cost of a key constant
            self.totals()

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct keys in ascending order, and the count of each."""
        keys, counts = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        keys, positions = np.unique(keys, return_inverse=True)
        self._parts, self._pending = [(keys, np.bincount(positions, counts, len(keys)).astype(np.int64))], 0
        return self._parts[0]


def find_keys(vocabulary: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The row of each key, given the sorted keys that have one."""
    rows = np.full(len(keys), RARE, np.int32)
    if len(vocabulary):
        order = np.argsort(keys)  # searches in order stay in the cache
        positions = np.minimum(np.searchsorted(vocabulary, keys[order]), len(vocabulary) - 1)
        rows[order] = np.where(vocabulary[positions] == keys[order], positions + FIRST_VALUE, RARE)
    return rows


def bucket_edges(numbers: np.ndarray) -> np.ndarray:
    """Ascending edges of buckets that hold about equally many `numbers`. Few values get a bucket each.

    An edge lies halfway between two values, so that a number rounded a little differently keeps its bucket.
    """
    values = np.unique(numbers)
    if len(values) > BUCKETS:
        count = min(BUCKETS, max(_FEWEST_BUCKETS, len(numbers) // _ROWS_A_BUCKET))
        lasts = np.unique(np.quantile(numbers, np.arange(1, count) / count, method="lower"))
        positions = np.searchsorted(values, lasts[lasts < values[-1]])
    else:
        positions = np.arange(len(values) - 1)
    return np.asarray(values[positions] / 2 + values[positions + 1] / 2)


def find_buckets(edges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(numbers), MISSING, np.searchsorted(edges, numbers) + FIRST_VALUE).astype(np.int32)
