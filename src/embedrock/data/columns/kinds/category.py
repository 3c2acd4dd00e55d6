"""Encodes a column of text or of ids. Each value that is frequent enough has a row of its own."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.hashing import read_keys
from embedrock.data.columns.kinds.base import Codec, Column, Fitted, Fitter, Tokens
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.spelling import spell, without_units
from embedrock.data.columns.vocabulary import FIRST_VALUE, KeyMap
from embedrock.data.messages import quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk

_NEARLY_ALL = 0.98  # a column with this many distinct values for each row is an identifier
_EXACT_BITS = {pa.float32(): 24, pa.float64(): 53}


class Category:
    """Looks values up in a vocabulary of their keys. A subclass changes how they are found."""

    is_list = False

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        return self.keys(chunk.columns[column.name], chunk, column, tasks)

    def keys(self, values: pa.Array, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        warning = None
        if (bits := _EXACT_BITS.get(values.type)) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**bits:
            warning = (
                f"{chunk.path}: column {quote(column.name)} has ids above {2**bits:,} as float{values.type.bit_width}, "
                "which has rounded them, so different ids may have become one. Store them as integers or text."
            )
        spelling = functools.partial(spell, rules=column.rules, is_id=self is INTEGER_ID, decimal=chunk.decimal)
        values = values if column.rules is Rules.FIRST else without_units(values)
        return Tokens(read_keys(values, spelling, tasks), warning=warning)

    def fitter(self, column: Column) -> Fitter:
        return _Counter(self.is_list)

    def codec(self, column: Column, lookup: np.ndarray) -> Codec:
        return _Vocabulary(column, lookup)


class _Counter:
    def __init__(self, is_list: bool) -> None:
        self._is_list, self._counts, self._filled_lists = is_list, KeyMap(), 0

    def add(self, tokens: Tokens, weights: np.ndarray, tasks: Tasks) -> None:
        if tokens.lengths is not None:
            self._filled_lists += int(np.count_nonzero(weights * tokens.lengths))
            weights = np.repeat(weights, tokens.lengths)
        self._counts.add(tokens.values, weights, tasks)

    def finish(self, sample: np.ndarray, rows: int, min_count: int) -> Fitted:
        keys, counts = self._counts.items()
        self._counts, total = KeyMap(), int(counts.sum())
        # Were one value left out of the count, these would be too rare: that is Good and Turing's estimate.
        rare, unseen = (float(counts[counts < limit].sum() / max(1, total)) for limit in (min_count, min_count + 1))
        is_identifier = not self._is_list and len(keys) >= _NEARLY_ALL * rows
        filled = self._filled_lists if self._is_list else total
        return Fitted(np.sort(keys[counts >= min_count]), filled, rare, unseen, is_identifier)


class _Vocabulary(Codec):
    """Gives the sorted keys consecutive rows."""

    def __init__(self, column: Column, lookup: np.ndarray) -> None:
        super().__init__(column, lookup)
        self._rows = KeyMap(len(lookup))
        with Tasks() as tasks:
            self._rows.add(np.ascontiguousarray(lookup, np.uint64), FIRST_VALUE + np.arange(len(lookup)), tasks)

    def encode(self, tokens: np.ndarray, ids: np.ndarray, tasks: Tasks) -> None:
        self._rows.find(tokens, ids, tasks)


CATEGORY, INTEGER_ID = Category("category"), Category("integer id")
