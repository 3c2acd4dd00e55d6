"""Cuts Arrow's typed tables into chunks, whether they come from a file or from memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from embedrock.data.messages import quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.chunks import Chunk, Request
from embedrock.data.sources.names import check_distinct, check_width, match_names
from embedrock.data.sources.text import is_list, to_text
from embedrock.errors import InvalidArgumentError

CHUNK_CELLS, CHUNK_BYTES = 1 << 20, 16 << 20
SHORT_BYTES = 64  # a dictionary of longer values is not decoded, since it could grow without bound


class TableReader:
    """Implements `Reader`. `batches` reads some fields of `schema`. A struct's fields become columns, with dots."""

    pads = False

    def __init__(
        self,
        schema: pa.Schema,
        batches: Callable[[list[str]], Iterable[pa.RecordBatch]],
        request: Request,
        *,
        omits_missing: bool = False,
        first_row: int = 1,
    ) -> None:
        self._first_row = first_row
        self._batches, self._path, self.omits_missing = batches, request.path, omits_missing
        leaves = [(leaf, field.name) for field in schema for leaf in _leaves(field)]
        names = [leaf.name for leaf, _ in leaves]
        check_width(len(names), self._path)
        check_distinct(names, self._path)
        self._fields = {leaf.name: field for leaf, field in leaves if _is_usable(leaf.type)}
        self.names = list(self._fields)
        needed, skipped = (
            {names[position] for position in match_names(wanted, names, self._path).values()}
            for wanted in (request.selection.names or (), request.selection.skipped)
        )
        for leaf in (leaf for leaf, _ in leaves if leaf.name not in self._fields):
            problem = f"column {quote(leaf.name)}, whose type is {leaf.type!s:.100}"
            if leaf.name in needed:
                raise InvalidArgumentError(f"{self._path}: cannot use {problem}.")
            if leaf.name in skipped:
                self.names.append(leaf.name)
            elif request.selection.names is None:
                request.warn(f"{self._path}: ignored {problem}.")

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        def read(table: pa.Table) -> tuple[int, dict[str, pa.Array]]:
            while any(pa.types.is_struct(dtype) for dtype in table.schema.types):
                table = table.flatten()
            return len(table), {x: _plain(table[x]) if x in self._fields else pa.nulls(len(table)) for x in names}

        first, fields = self._first_row, dict.fromkeys(self._fields[name] for name in names if name in self._fields)
        for rows, columns in map_ahead(read, _regroup(self._batches(list(fields)))):
            yield Chunk(self._path, "row", first + np.arange(rows), columns, decimal=".")
            first += rows


def _leaves(field: pa.Field) -> list[pa.Field]:
    return [leaf for child in field.flatten() for leaf in _leaves(child)] if pa.types.is_struct(field.type) else [field]


def _is_usable(dtype: pa.DataType) -> bool:
    dtype = getattr(dtype, "storage_type", dtype)
    item = dtype.value_type if is_list(dtype) else dtype
    item = item.value_type if pa.types.is_dictionary(item) else item
    item = getattr(item, "storage_type", item)
    return not (pa.types.is_nested(item) or pa.types.is_interval(item) or pa.types.is_run_end_encoded(item))


def _regroup(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Join small batches and cut large ones, so that each table is worth a chunk's overhead, and fits its limits."""
    waiting: list[pa.RecordBatch] = []
    filled = 0.0
    for batch in filter(len, batches):
        size = max(len(batch) * max(16, batch.num_columns) / CHUNK_CELLS, batch.nbytes / CHUNK_BYTES)
        step = math.ceil(len(batch) / math.ceil(size))
        for start in range(0, len(batch), step):
            waiting.append(batch.slice(start, step))
            if (filled := filled + size * step / len(batch)) >= 0.5:
                yield pa.Table.from_batches(waiting)
                waiting, filled = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _plain_dictionary(parts: list[pa.DictionaryArray]) -> pa.Array:
    """Decode, unless the values are long, or are few enough to be read once each."""
    values = [_plain(part.dictionary) for part in parts]
    is_text, are_short = values[0].type == pa.string(), all(x.nbytes <= SHORT_BYTES * len(x) for x in values)
    if not is_text or (are_short and (len(parts) > 1 or len(values[0]) >= len(parts[0]))):
        return pa.concat_arrays([x.take(part.indices) for part, x in zip(parts, values, strict=True)])
    # Arrow joins dictionaries only if they have no nulls, and their indices have room for all the values.
    indices, values = [part.indices.cast(pa.int32()) for part in parts], [x.fill_null("") for x in values]
    return pa.concat_arrays(list(map(pa.DictionaryArray.from_arrays, indices, values)))


def _plain(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """Return one array that keeps its type, except that any text becomes strings, or a dictionary of them."""
    parts = getattr(column, "chunks", [column])
    if pa.types.is_dictionary(column.type):
        return _plain_dictionary(parts)
    is_whole = len(parts) == 1 and parts[0].offset == 0  # a later slice of large strings may not be cast as it is
    array = parts[0] if is_whole else pa.concat_arrays(parts)
    if array.type == pa.uuid():
        return array
    array = getattr(array, "storage", array)
    if pa.types.is_float16(array.type):
        return array.cast(pa.float32())
    if is_list(array.type) and not pa.types.is_primitive(array.type.value_type):
        offsets = np.r_[0, np.cumsum(array.value_lengths().fill_null(0))].astype(np.int32)
        return pa.ListArray.from_arrays(offsets, _plain(array.flatten()))
    is_typed = pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type) or is_list(array.type)
    return array if is_typed else to_text(array)
