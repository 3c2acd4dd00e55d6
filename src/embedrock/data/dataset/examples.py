"""Holds encoded rows in memory, and cuts them into batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.kinds.base import Tokens
from embedrock.data.runs import gather_rows, take_runs, transpose_runs
from embedrock.dtypes import int32
from embedrock.exchange import Exchange


@dataclass(frozen=True)
class Examples:
    """Holds each example's labels, and its bag of ids for each feature. Features with one id precede the lists."""

    labels: np.ndarray  # [examples, labels]: float32 if binary, and otherwise float64
    ids: np.ndarray  # int32 [examples, features with one id]
    lengths: np.ndarray  # int32 [examples, lists]
    items: np.ndarray  # int32: the lists' ids, example after example
    floats: np.ndarray  # float32 [examples, the lengths of all vectors]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.labels, self.ids, self.lengths, self.items, self.floats

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @classmethod
    def from_columns(cls, labels: np.ndarray, columns: Sequence[Tokens], rows: np.ndarray) -> "Examples":
        """Make examples of some `rows` of the features' ids."""
        lists = [column for column in columns if column.lengths is not None]
        ids = gather_rows([column.values for column in columns if column.lengths is None], rows, int32)
        lengths = np.array([column.lengths for column in lists], np.int32).reshape(len(lists), len(labels))
        items = np.concatenate([np.empty(0, np.int32), *(column.values for column in lists)])
        runs = (rows[:, None] + len(labels) * np.arange(len(lists))).ravel()
        floats = np.hstack(
            [np.empty((len(rows), 0), np.float32), *(x.floats[rows] for x in columns if x.floats is not None)]
        )
        return cls(labels[rows], ids, lengths.T[rows], take_runs(items, lengths.ravel(), runs), floats)

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(part.arrays for part in parts), strict=True)))

    def take(self, rows: np.ndarray) -> "Examples":
        items = take_runs(self.items, self.lengths.sum(axis=1), rows) if self.items.size else self.items
        return Examples(
            self.labels[rows], self.ids.take(rows, axis=0), self.lengths.take(rows, axis=0), items, self.floats[rows]
        )

    def narrowed(self, whole: Schema, part: Schema) -> "Examples":
        """Keep the features that `part` uses, of those of `whole`."""
        names = {column.name for column in part.used}
        kept = np.array([column.name in names for column in whole.used])
        singles, lists = np.split(kept, [self.ids.shape[1]])
        items = self.items if lists.all() else self.items[np.repeat(np.tile(lists, len(self)), self.lengths.ravel())]
        return Examples(
            self.labels,
            self.ids[:, singles],
            self.lengths[:, lists],
            items,
            self.floats[:, np.repeat(kept, whole.float_widths)],
        )

    def cut(self, bounds: Sequence[int] | np.ndarray) -> Iterator["Examples"]:
        """Yield views of the rows between each bound and the next."""
        offsets = np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1))])
        for start, stop in itertools.pairwise(bounds):
            rows = slice(start, stop)
            items = self.items[offsets[start] : offsets[stop]]
            yield Examples(self.labels[rows], self.ids[rows], self.lengths[rows], items, self.floats[rows])

    def bags(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the length of every bag, feature after feature, as `er.Batch` takes them."""
        values = np.concatenate([self.ids.T.ravel(), transpose_runs(self.items, self.lengths)])
        return values, np.concatenate([np.ones(self.ids.size, np.int32), self.lengths.T.ravel()])


def share_of(size: int, exchange: Exchange) -> range:
    """Return the rows of a batch of this size that this rank works on."""
    return range(size * exchange.rank // exchange.size, size * (exchange.rank + 1) // exchange.size)


def in_batches(parts: Iterable[Examples], size: int) -> Iterator[Examples]:
    """Regroup examples into batches of `size`. Only the last batch may be smaller."""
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
