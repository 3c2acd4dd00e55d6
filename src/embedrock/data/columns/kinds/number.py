"""Encodes a column of numbers. Each quantile bucket has a row."""

import numpy as np

from embedrock.data.columns.kinds.base import Codec, Column, Encoded, Fitted, Fitter
from embedrock.data.columns.numbers import read_numbers
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING
from embedrock.data.messages import quote
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn
from embedrock.errors import InvalidArgumentError

BUCKETS = 32
_FEWEST_BUCKETS, _ROWS_A_BUCKET = 4, 128  # in a small file, many buckets would each learn noise


class Number:
    name, is_list = "number", False

    def fitter(self, column: Column, sample: TextColumn) -> Fitter:
        return _BucketFitter(column, has_values=not sample.missing.all())

    def restore(self, column: Column, lookup: np.ndarray) -> Codec:
        return _BucketCodec(column, lookup)


class _BucketFitter:
    """Finds the edges of the buckets from the sampled rows."""

    def __init__(self, column: Column, has_values: bool) -> None:
        self._column, self._has_values = column, has_values
        self._parts: list[np.ndarray] = []

    def count(self, chunk: Chunk, sample: Chunk) -> np.ndarray:
        numbers, codes = read_numbers(sample, self._column.name)
        return numbers.take(codes)

    def add(self, counted: np.ndarray) -> None:
        self._parts.append(counted[~np.isnan(counted)])

    def finish(self, rows: int, min_count: int) -> Fitted:
        numbers = np.concatenate(self._parts)
        if self._has_values and not len(numbers):
            raise InvalidArgumentError(f"--numeric: column {quote(self._column.name)} holds words, not numbers.")
        return Fitted(_BucketCodec(self._column, _bucket_edges(numbers)))


class _BucketCodec(Codec):
    @property
    def table_size(self) -> int:
        return super().table_size + 1  # there is one more bucket than there are edges

    def encode(self, chunk: Chunk) -> Encoded:
        numbers, codes = read_numbers(chunk, self.column.name)
        ids = np.where(np.isnan(numbers), MISSING, np.searchsorted(self.lookup, numbers) + FIRST_VALUE)
        ids = ids.astype(np.int32).take(codes)
        return Encoded(ids, strays=(ids == MISSING) & ~chunk.missing(self.column.name))


def _bucket_edges(numbers: np.ndarray) -> np.ndarray:
    """Return the ascending edges of buckets that hold about equally many numbers. Few values get a bucket each.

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


NUMBER = Number()
