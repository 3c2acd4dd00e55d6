"""Reads Parquet files, and keeps the types of their numbers, times and lists."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from embedrock.data.messages import Warn, quote
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.names import check_distinct, check_width
from embedrock.data.sources.text import TextColumn, is_list, to_text

MAGIC = b"PAR1\x15"  # with the first byte of Thrift, so that a CSV header may start with "PAR1"
_CHUNK_CELLS = 1 << 20


class ParquetSource:
    """Reads a Parquet file. The fields of a struct become columns, named with dots."""

    omits_missing = False

    def __init__(self, file: IO[bytes], path: str, warn: Warn) -> None:
        self.path = path
        self._file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = _flatten(self._file.schema_arrow.empty_table()).schema
        check_width(len(schema), path)
        check_distinct(schema.names, path)
        self.names = []
        for field in schema:
            if pa.types.is_nested(_item_type(field.type)):
                warn(f"{path}: ignored column {quote(field.name)}, whose type is {field.type}.")
            else:
                self.names.append(field.name)

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for batch in self._file.iter_batches(max(256, _CHUNK_CELLS // max(16, len(self.names)))):
            table = _flatten(pa.table(batch))
            columns = {name: _chunk_column(table[name].combine_chunks()) for name in self.names}
            yield Chunk(self.path, "row", first + np.arange(len(batch)), columns, decimal=".")
            first += len(batch)


def _flatten(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _item_type(dtype: pa.DataType) -> pa.DataType:
    return dtype.value_type if is_list(dtype) else dtype


def _chunk_column(array: pa.Array) -> TextColumn | pa.Array:
    """Leave numbers, booleans, times and lists as they are. Strings and bytes, in any of Arrow's layouts, are text."""
    item = _item_type(array.type)
    is_list_of_text = is_list(array.type) and item in (pa.string(), pa.large_string())
    stays_typed = pa.types.is_primitive(item) or pa.types.is_decimal(item) or is_list_of_text
    return array if stays_typed else TextColumn.of(to_text(array))
