"""Encodes a column of text. Each value that is frequent enough has a row of its own."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.hashing import hash_text
from embedrock.data.columns.kinds.base import Codec, Column, Encoded, Fitted, Fitter
from embedrock.data.columns.vocabulary import MISSING, KeyCounter, find_keys
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn

_BOOLEANS = pa.array(["True", "TRUE", "False", "FALSE"])
_NEARLY_ALL = 0.98  # a column with this many distinct values for each row is an identifier


class Category:
    """Looks values up in a vocabulary of their hashes. A subclass changes how they are found or spelled."""

    name, is_list = "category", False

    def fitter(self, column: Column, sample: TextColumn) -> Fitter:
        return _VocabularyFitter(self, column)

    def restore(self, column: Column, lookup: np.ndarray) -> Codec:
        return _VocabularyCodec(column, lookup, self)

    def read(self, chunk: Chunk, column: Column) -> tuple[TextColumn, np.ndarray | None]:
        """Return the text to look up, and for lists the number of items in each row."""
        return chunk.text(column.name), None

    def keys(self, texts: pa.StringArray) -> np.ndarray:
        """Hash each text to its key in a vocabulary. Booleans are lowercased, since programs differ in their case."""
        if pc.any(booleans := pc.is_in(texts, _BOOLEANS)).as_py():
            texts = pc.if_else(booleans, pc.utf8_lower(texts), texts)
        return hash_text(texts)


class _VocabularyFitter:
    def __init__(self, kind: Category, column: Column) -> None:
        self._kind, self._column, self._counter = kind, column, KeyCounter()

    def count(self, chunk: Chunk, sample: Chunk) -> tuple[np.ndarray, np.ndarray]:
        text, _ = self._kind.read(chunk, self._column)
        counts = text.counts() * ~text.missing
        return self._kind.keys(text.values)[counts > 0], counts[counts > 0]

    def add(self, counted: tuple[np.ndarray, np.ndarray]) -> None:
        self._counter.add(*counted)

    def finish(self, rows: int, min_count: int) -> Fitted:
        keys, counts = self._counter.totals()
        rare = float(counts[counts < min_count].sum() / max(1, counts.sum()))
        is_identifier = not self._kind.is_list and len(keys) >= _NEARLY_ALL * rows
        return Fitted(self._kind.restore(self._column, keys[counts >= min_count]), rare, is_identifier)


@dataclass(frozen=True, eq=False)
class _VocabularyCodec(Codec):
    kind: Category

    def encode(self, chunk: Chunk) -> Encoded:
        text, lengths = self.kind.read(chunk, self.column)
        ids = find_keys(self.lookup, self.kind.keys(text.values))
        ids[text.missing] = MISSING
        return Encoded(ids.take(text.codes), lengths)


CATEGORY = Category()
