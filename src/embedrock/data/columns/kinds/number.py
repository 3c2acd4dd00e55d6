"""Encodes a column of numbers. Each quantile bucket has a row."""

import numpy as np

from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.data.columns.kinds.base import Codec, Column, Fitted, Fitter, Past, Tokens
from embedrock.data.columns.numbers import read_numbers
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING, Finder
from embedrock.data.messages import quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.dtypes import DType, float32, float64, int32, int64, uint8
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, add_up

BUCKETS = 32
_FEWEST_BUCKETS, _ROWS_A_BUCKET = 4, 128  # in a small file, many buckets would each learn noise


class Number:
    name, is_list, form = "number", False, Form.NUMBER

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        def note_strays(rows: np.ndarray) -> None:
            tokens.strays, tokens.first_stray = len(rows), chunk.describe(column.name, rows[0])

        tokens = Tokens(np.empty(0))
        tokens.values = read_numbers(chunk, column.name, tasks, column.rules, note_strays)
        return tokens

    def fitter(self, column: Column, past: Past | None) -> Fitter:
        return _Quantiles(column, past)

    def codec(self, column: Column, lookup: np.ndarray) -> Codec:
        return _Buckets(column, np.ascontiguousarray(lookup, np.float64))


class _Quantiles:
    """Finds the edges of the buckets from the sampled rows, unless they are known."""

    def __init__(self, column: Column, past: Past | None) -> None:
        self._column, self._filled, self._strays, self._past = column, 0, 0, past

    def add(self, tokens: Tokens, weights: np.ndarray, tasks: Tasks) -> Tokens:
        """Keep the numbers as float32, if that loses nothing."""
        numbers = tokens.values
        kept, counts = Tokens(np.empty(len(numbers), np.float32)), np.zeros(2, np.int64)

        def finish() -> None:
            self._filled, self._strays = self._filled + int(counts[0]), self._strays + tokens.strays
            kept.values = numbers if counts[1] else kept.values

        tasks.add(_narrow(), numbers, weights, kept.values, len(numbers), counts)
        tasks.afterwards(finish)
        return kept

    def merge(self, exchange: Exchange) -> None:
        self._filled, self._strays = add_up(exchange, self._filled, self._strays)

    def finish(self, sample: np.ndarray, rows: int, min_count: int) -> Fitted:
        if self._strays and not self._filled:
            flag = "--init-model" if self._past else "--numeric"
            raise InvalidArgumentError(f"{flag}: column {quote(self._column.name)} holds words, not numbers.")
        numbers = sample.view(np.float64)
        numbers = np.nan_to_num(numbers[~np.isnan(numbers)])
        codec = _Buckets(self._column, self._past.lookup if self._past else _bucket_edges(numbers, self._column.rules))
        return Fitted(codec.lookup, codec.encode, missing=(rows - self._filled) / rows)


@kernel
def _narrow(k: Kernel, numbers: Expr, weights: Expr, out: Expr, count: Expr, counts: Expr) -> None:
    """Round to float32. Count the training rows that have a number, and the numbers that have changed."""
    lanes = k.target.vector_bytes // 8
    totals = [k.variable(k.constant(0, lanes=lanes)) for _ in range(2)]
    for strip, mask in k.strips(0, count, lanes):
        x = Array(k, numbers, float64).load(strip, mask)
        Array(k, out, float32).store(strip, narrow := x.astype(float32), mask)
        totals[0].value += (x == x).where(Array(k, weights, uint8).load(strip, mask).astype(int64), 0)
        totals[1].value += ((x == x) & (narrow.astype(float64) != x)).astype(int64)
    for index, total in enumerate(totals):
        Array(k, counts)[index] = total.value.reduce(Expr.__add__)


class _Buckets(Codec):
    @property
    def table_size(self) -> int:
        return super().table_size + 1  # there is one more bucket than there are edges

    def finder(self, dtype: DType) -> Finder:
        return _find_buckets(dtype=dtype), np.append(len(self.lookup), self.lookup)


@kernel
def _find_buckets(k: Kernel, counted_edges: Expr, numbers: Expr, ids: Expr, count: Expr, *, dtype: DType) -> None:
    """Count the edges below each number. With so few, comparing vectors to all of them beats a binary search."""
    lanes, edges = k.target.vector_bytes // 2, Array(k, counted_edges, float64)
    for strip, mask in k.strips(0, count, lanes):
        x, row = (
            Array(k, numbers, dtype).load(strip, mask).astype(float64),
            k.variable(k.constant(FIRST_VALUE, lanes=lanes)),
        )
        with k.loop(1, 1 + k.word(edges[0])) as edge:
            row.value += (x > edges[edge]).astype(int64)
        Array(k, ids, int32).store(strip, (x != x).where(MISSING, row.value).astype(int32), mask)


def _bucket_edges(numbers: np.ndarray, rules: Rules) -> np.ndarray:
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
    low, high = values[positions] / 2, values[positions + 1] / 2
    # Halfway is a round number too. Just above it, that number has one bucket as a float32 and as a float64.
    margin = 0 if rules is Rules.FIRST else np.minimum(np.abs(low + high) * 2.0**-23, (high - low) / 2)
    return np.asarray(low + high + margin)


NUMBER = Number()
