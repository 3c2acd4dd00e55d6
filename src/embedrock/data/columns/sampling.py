"""Draws an even sample of rows in one pass. The start of a sorted file would be a poor one."""

import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.columns.spelling import standardise
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.tables import SHORT_BYTES
from embedrock.data.sources.text import TextColumn, is_list, to_text
from embedrock.exchange import Exchange, gather

Part = TypeVar("Part")

_ROWS, _TEXT_CELLS = 50_000, 1_000_000


def sample_size(columns: int, cells: int) -> int:
    return min(_ROWS, max(1000, cells // columns))


class Sample(Generic[Part]):
    """Keeps about `size` rows: those with the lowest hashes. It does not depend on how rows were cut into parts.

    `take(part, rows, ranks)` returns some rows of a part. Their ranks are even over the sample, from 0 to 1.
    Other processes have the first `start` rows.
    """

    def __init__(self, size: int, take: Callable[[Part, np.ndarray, np.ndarray], Part], start: int = 0) -> None:
        self._size, self._take, self.rows, self._pruned_at = size, take, start, start
        self._parts: list[tuple[np.ndarray, Part]] = []

    def add(self, part: Part, hashes: np.ndarray, offered: np.ndarray | None = None) -> None:
        """Offer all the rows of a part, or those at the positions `offered`, each with a hash."""
        self.rows += len(hashes)
        self._keep(hashes / 2.0**64, part, offered)
        if self.rows > 8 * max(self._pruned_at, self._size):
            self.parts()

    def next_hashes(self, count: int) -> np.ndarray:
        """Hash the positions of the next `count` rows."""
        return hash_rows(self.rows + np.arange(count), seed=0)

    def merge(self, exchange: Exchange) -> None:
        """Become the sample of all ranks' rows."""
        if exchange.size > 1:
            self.rows = gather(exchange, self.rows)[-1]
            self.parts()
            self._parts = [part for own in gather(exchange, self._parts) for part in own]

    def parts(self) -> list[Part]:
        if self.rows != self._pruned_at:
            parts, self._parts, self._pruned_at = self._parts, [], self.rows
            for priorities, part in parts:
                self._keep(priorities, part)
        return [part for _, part in self._parts]

    def _keep(self, priorities: np.ndarray, part: Part, offered: np.ndarray | None = None) -> None:
        limit = self._size / max(1, self.rows)
        if len(rows := np.flatnonzero(priorities <= limit)):
            taken = self._take(part, rows if offered is None else offered[rows], priorities[rows] / limit)
            self._parts.append((priorities[rows], taken))


class TextSample:
    """Samples the values themselves, from which the kinds of columns are inferred."""

    def __init__(self, columns: int, start: int) -> None:
        self._sample = Sample(sample_size(columns, _TEXT_CELLS), _take_cells, start)
        self.merge = self._sample.merge

    @property
    def rows(self) -> int:
        """How many it has been drawn from."""
        return self._sample.rows

    def add(self, chunk: Chunk) -> Chunk:
        self._sample.add(pa.record_batch(chunk.columns), self._sample.next_hashes(len(chunk)))
        return chunk

    def columns(self) -> Callable[[str], TextColumn]:
        """Return a function that gives a column's sample by name. Several threads may call it at once."""
        runs = itertools.groupby(self._sample.parts(), lambda batch: batch.schema)
        tables = [pa.Table.from_batches(batches) for _, batches in runs]
        return lambda name: TextColumn.of(
            pa.concat_arrays([to_text(standardise(table[name].combine_chunks())) for table in tables])
        )


def _take_cells(batch: pa.RecordBatch, rows: np.ndarray, ranks: np.ndarray) -> pa.RecordBatch:
    """Take rows. A long cell is kept less often, in proportion, which bounds the sample in bytes."""
    batch = batch.take(rows)
    is_small = batch.get_total_buffer_size() <= SHORT_BYTES // 4 * len(rows) * batch.num_columns
    if is_small and not any(map(pa.types.is_dictionary, batch.schema.types)):
        return batch
    return pa.record_batch([_thinned(column, ranks) for column in batch.columns], batch.schema.names)


def _thinned(column: pa.Array, ranks: np.ndarray) -> pa.Array:
    is_dictionary = pa.types.is_dictionary(column.type)
    if (values := column.dictionary if is_dictionary else column).nbytes <= SHORT_BYTES * len(values):
        return column.dictionary_decode() if is_dictionary else column
    is_kept = ranks * _sizes(column) <= SHORT_BYTES
    if is_dictionary:  # decoding the others, even as nulls, would reserve their room
        return pc.replace_with_mask(
            pa.nulls(len(column), values.type), is_kept, column.filter(is_kept).cast(values.type)
        )
    return column.take(pa.array(np.arange(len(column)), mask=~is_kept))


def _sizes(column: pa.Array) -> np.ndarray:
    """Estimate the bytes of each cell."""
    if pa.types.is_dictionary(column.type):
        return _sizes(column.dictionary).take(column.indices.fill_null(0)) if len(column.dictionary) else np.zeros(1)
    if is_list(column.type):
        items = column.flatten()
        return np.asarray(pc.multiply(column.value_lengths().fill_null(0), max(8.0, items.nbytes / max(1, len(items)))))
    return np.asarray(pc.binary_length(column).fill_null(0)) if pa.types.is_string(column.type) else np.zeros(1)
