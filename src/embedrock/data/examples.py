"""Encoded rows in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Examples:
    """A label and a bag of ids for each feature. Features with one id come first, and then the lists."""

    labels: np.ndarray  # float32 [examples]
    ids: np.ndarray  # int32 [examples, features with one id]
    lengths: np.ndarray  # int32 [examples, lists]
    items: np.ndarray  # int32: the lists' ids, example after example

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.labels, self.ids, self.lengths, self.items

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(part.arrays for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> "Examples":
        items = take_runs(self.items, self.lengths.sum(axis=1), rows) if self.items.size else self.items
        return Examples(self.labels[rows], self.ids.take(rows, axis=0), self.lengths.take(rows, axis=0), items)

    def cut(self, bounds: Sequence[int] | np.ndarray) -> Iterator["Examples"]:
        """Views of the rows between each bound and the next."""
        offsets = np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1))])
        for start, stop in itertools.pairwise(bounds):
            rows = slice(start, stop)
            items = self.items[offsets[start] : offsets[stop]]
            yield Examples(self.labels[rows], self.ids[rows], self.lengths[rows], items)

    def bags(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the length of every bag, feature after feature, as `er.Batch` wants them."""
        values = np.concatenate([self.ids.T.ravel(), transpose_runs(self.items, self.lengths)])
        return values, np.concatenate([np.ones(self.ids.size, np.int32), self.lengths.T.ravel()])


def take_runs(values: np.ndarray, lengths: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """`values` is runs of the given lengths, end to end. Return those that `runs` names, end to end."""
    starts, taken = (np.cumsum(lengths) - lengths)[runs], lengths[runs]
    return np.asarray(values[np.repeat(starts - (np.cumsum(taken) - taken), taken) + np.arange(taken.sum())])


def transpose_runs(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`values` is runs in the order of the matrix `lengths`. Return them in the order of its transpose."""
    return take_runs(values, lengths.ravel(), np.arange(lengths.size).reshape(lengths.shape).T.ravel())


def in_batches(parts: Iterable[Examples], size: int) -> Iterator[Examples]:
    """The same examples, `size` at a time. Only the last batch may be smaller."""
    rest = None
    for part in parts:
        if rest is not None:
            head, part = part.cut([0, min(size - len(rest), len(part)), len(part)])
            rest = Examples.join([rest, head])
            if len(rest) < size:
                continue
            yield rest
        *whole, rest = part.cut([*range(0, len(part) + 1, size), len(part)])
        yield from whole
    if rest:
        yield rest
