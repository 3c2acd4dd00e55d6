"""Opens the files that store typed columns: Parquet, Feather and ORC. Only the wanted columns are decoded."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from embedrock import lazy
from embedrock.data.parallel import read_ahead
from embedrock.data.sources.chunks import Request
from embedrock.data.sources.tables import CHUNK_BYTES, CHUNK_CELLS, SHORT_BYTES, TableReader

PARQUET = rb"PAR1\x15"
_DICTIONARY_BYTES = 2 << 20  # writers give up on a dictionary at about half of this


def _parquet(file: IO[bytes], request: Request) -> TableReader:
    parquet = lazy.module("pyarrow.parquet")
    opened = parquet.ParquetFile(file)
    metadata, (start, stop, _), size = opened.metadata, request.span, file.seek(0, os.SEEK_END)
    edges = np.cumsum([0, *(metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))])
    middles = (edges[:-1] + edges[1:]) / (2 * edges[-1] + 1) * size  # as if the rows were even over the bytes
    groups = range(*np.searchsorted(middles, [start, stop or size]))

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        rows, repetitive, wanted = CHUNK_CELLS // max(16, len(names)), set(), set(names)
        for group in map(metadata.row_group, groups):
            size = 1
            for column in map(group.column, range(group.num_columns)):
                path = column.path_in_schema
                if path in wanted or path.partition(".")[0] in wanted:
                    size += column.total_uncompressed_size + 8 * column.num_values
                    if path in wanted and _may_expand(column):
                        repetitive.add(path)
            rows = min(rows, max(1, CHUNK_BYTES * group.num_rows // size)) if group.num_rows else rows
        reader = parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=repetitive, buffer_size=1 << 20, pre_buffer=False
        )
        yield from read_ahead(reader.iter_batches(rows, [*groups], names) if groups else iter(()))

    return TableReader(opened.schema_arrow, batches, request, first_row=1 + edges[groups.start])


def _may_expand(column: Any) -> bool:
    """Tell whether a column may be a dictionary of long texts, whose size on disk says little of that in memory."""
    if not (column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page):
        return False
    bounds = column.statistics
    are_short = bounds and bounds.has_min_max and max(len(bounds.min_raw), len(bounds.max_raw)) < SHORT_BYTES
    return not are_short and column.total_uncompressed_size < _DICTIONARY_BYTES + 4 * column.num_values


def _feather(file: IO[bytes], request: Request) -> TableReader:
    is_stream = file.read(1) == b"\xff"

    def opened(fields: list[int] | None = None) -> Any:
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        reader = opened(sorted(map(schema.get_field_index, names)))
        yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    schema = opened().schema
    return TableReader(schema, batches, request)


def _orc(file: IO[bytes], request: Request) -> TableReader:
    orc = lazy.module("pyarrow.orc").ORCFile(file)
    return TableReader(orc.schema, lambda names: (orc.read_stripe(i, names) for i in range(orc.nstripes)), request)


FORMATS: dict[bytes, Callable[[IO[bytes], Request], TableReader]] = {
    PARQUET: _parquet,
    rb"ARROW1\0|\xff\xff\xff\xff": _feather,
    rb"(?s)ORC.{0,200}[\0\x08]": _orc,
}
"""By how their files start. A pattern goes beyond the letters, which could also start the header of a CSV file."""
