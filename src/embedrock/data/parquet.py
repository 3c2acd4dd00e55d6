"""Reads Parquet. Values become their shortest exact text, so a table gives the same model in any format."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from embedrock.data.chunks import ITEM_END, Cells, Chunk
from embedrock.data.messages import Warn, quote
from embedrock.data.names import check_distinct, check_width

MAGIC = b"PAR1"
_CHUNK_CELLS = 1 << 20


class ParquetReader:
    """The fields of a struct become columns, named with dots."""

    omits_missing = False

    def __init__(self, file: IO[bytes], path: str, warn: Warn) -> None:
        self._path = path
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = _flatten(self._file.schema_arrow.empty_table()).schema
        check_width(len(schema), path)
        check_distinct(schema.names, path)
        self.names = []
        for field in schema:
            if _is_readable(field.type):
                self.names.append(field.name)
            else:
                warn(f"{path}: ignored column {quote(field.name)}, whose type is {field.type}.")

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for batch in self._file.iter_batches(max(256, _CHUNK_CELLS // max(16, len(self.names)))):
            table = _flatten(pa.table(batch))
            columns = {name: Cells.of(_to_text(table[name].combine_chunks())) for name in self.names}
            yield Chunk(self._path, "row", first + np.arange(len(batch)), columns, decimal=".")
            first += len(batch)


def _flatten(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_readable(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind.value_type if _is_list(kind) else kind)


def _to_text(array: pa.Array) -> pa.StringArray:
    if _is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        items = pc.binary_join_element_wise(_to_text(array.flatten()).fill_null(""), ITEM_END, "")
        return pc.binary_join(pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)].astype(np.int32), items), "")
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    try:
        return pc.cast(array, pa.string())
    except pa.ArrowInvalid:  # raw bytes, such as a UUID
        return pa.array([value and _decode(value) for value in array.to_pylist()], pa.string())


def _decode(value: bytes) -> str:
    """Value by value, so that a value's text does not depend on the rows around it."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()
