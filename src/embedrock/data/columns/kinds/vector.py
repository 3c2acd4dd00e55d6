"""Encodes a column of equally long lists of floats. They go to the network, and its table says only who has one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.data.columns.hashing import NO_VALUE, hash_rows
from embedrock.data.columns.kinds.base import Codec, Column, Fitted, Fitter, Past, Tokens
from embedrock.data.columns.kinds.lists import CUT_SHORT, split_lists
from embedrock.data.columns.numbers import guess_numbers
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING, Finder
from embedrock.data.messages import plural, quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn, is_list, matches, to_mask
from embedrock.dtypes import DType, int32, uint64
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, add_up


class Vector:
    name, is_list, form = "vector", False, Form.NEITHER

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        """A row's token is a hash of its numbers. A missing vector is all NaN."""
        if not is_list((array := chunk.columns[column.name]).type):
            text = chunk.text(column.name)
            if found := chunk.find(column.name, matches(text.values, CUT_SHORT)[text.codes]):
                raise InvalidArgumentError(f"{found}, which was cut short when it was printed. Save it as Parquet.")
        numbers, owners, are_words = read_items(array, column.separator)
        lengths, width = np.bincount(owners, minlength=len(chunk)), column.length or 0
        if (are_wrong := (lengths != 0) & (lengths != width)).any():
            found = f"{chunk.where(row := are_wrong.argmax())}: column {quote(column.name)}"
            raise InvalidArgumentError(f"{found} has {plural(lengths[row], 'number')}, but its vectors have {width:,}.")
        if (are_bad := are_words | (np.abs(numbers) > np.finfo(np.float32).max)).any():
            found = chunk.describe(column.name, owners[are_bad.argmax()])
            raise InvalidArgumentError(f"{found}, but a vector takes only finite numbers, and NaN for a missing one.")
        floats = np.full((len(chunk), width), np.nan, np.float32)
        floats[lengths > 0] = numbers.reshape(-1, width)
        keys = hash_rows(floats.view(np.uint32) @ hash_rows(np.arange(width), seed=0), seed=0)
        return Tokens(np.where(np.isnan(floats).all(axis=1), NO_VALUE, keys), floats=floats)

    def fitter(self, column: Column, past: Past | None) -> Fitter:
        return _Moments(column, past)

    def codec(self, column: Column, lookup: np.ndarray) -> Codec:
        return _Presence(column, lookup)


def read_items(array: pa.Array, separator: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the items of all the lists as numbers, the row of each, and a mask of those that are words."""
    if is_list(array.type) and (pa.types.is_floating(item := array.type.value_type) or pa.types.is_integer(item)):
        numbers, lengths = np.asarray(array.flatten().cast("float64", safe=False)), array.value_lengths().fill_null(0)
        return numbers, np.repeat(np.arange(len(array)), lengths), np.zeros(len(numbers), bool)
    lists = split_lists(TextColumn.of(array).texts(), separator or "|")
    kept = to_mask(pc.not_equal(pc.utf8_trim_whitespace(lists.flatten()), ""))
    items = TextColumn.of(lists.flatten().filter(kept))
    numbers = guess_numbers(items.values)
    return (
        numbers[items.codes],
        np.asarray(lists.value_parent_indices())[kept],
        (np.isnan(numbers) & ~items.missing)[items.codes],
    )


class _Moments:
    """Finds each position's mean, and the factor that gives it a deviation of 1."""

    def __init__(self, column: Column, past: Past | None) -> None:
        self._column, self._past, self._filled, self._sums = column, past, 0, np.zeros((3, column.length or 0))

    def add(self, tokens: Tokens, weights: np.ndarray, tasks: Tasks) -> Tokens:
        assert tokens.floats is not None
        floats = tokens.floats[(weights > 0) & (tokens.values != NO_VALUE)].astype(np.float64)
        self._filled += len(floats)
        self._sums += (~np.isnan(floats)).sum(axis=0), np.nansum(floats, 0), np.nansum(np.square(floats), 0)
        return tokens

    def merge(self, exchange: Exchange) -> None:
        self._filled, self._sums = add_up(exchange, self._filled, self._sums)

    def finish(self, sample: np.ndarray, rows: int, min_count: int) -> Fitted:
        mean, squares = self._sums[1:] / np.maximum(self._sums[0], 1)
        variance = squares - np.square(mean)
        scale = np.where(variance > 1e-12 * squares, variance, np.inf) ** -0.5  # a constant stays 0
        # Rounded, so that how the rows were cut into chunks does not show.
        codec = _Presence(self._column, self._past.lookup if self._past else np.array([mean, scale], np.float32))
        return Fitted(codec.lookup, codec.encode, missing=1 - self._filled / rows)


class _Presence(Codec):
    @property
    def table_size(self) -> int:
        return FIRST_VALUE + 1

    def finder(self, dtype: DType) -> Finder:
        return _find_presence(), self.lookup


@kernel
def _find_presence(k: Kernel, _: Expr, keys: Expr, ids: Expr, count: Expr) -> None:
    with k.loop(0, count) as i:
        Array(k, ids, int32)[i] = (Array(k, keys, uint64)[i] == NO_VALUE).where(k.constant(MISSING, int32), FIRST_VALUE)


VECTOR = Vector()
