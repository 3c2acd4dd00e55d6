"""Keeps the text of the values that have rows, for `--keep-values`. The rest of a model holds only their hashes."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.hashing import read_keys
from embedrock.data.columns.kinds.base import Codec
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.vocabulary import RARE
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn, to_text

Arrays = dict[str, np.ndarray]


def collect(chunks: Iterable[Chunk], encoder: Encoder, earlier: Arrays | None) -> Arrays:
    """Return arrays that hold each table's values, as the training data wrote them and in their canonical spelling."""

    def read(chunk: Chunk) -> dict[str, pa.Array]:
        found, columns = {}, encoder.read(chunk, labelled=False).columns
        for codec in encoder.features:
            if isinstance(kind := (column := codec.column).kind, Category):
                written = pc.unique(to_text(columns[column.name].cells))
                spelled = kind.spelling(column.rules, chunk.decimal)(TextColumn.of(written).values)
                texts = pc.unique(pa.concat_arrays([written, spelled])).drop_null()
                found[column.table] = texts.filter(rows_of(codec, texts) != RARE)
        return found

    tables = [name.removesuffix("/text") for name in earlier or () if name.endswith("/text")]
    parts = {table: [texts_of(earlier or {}, table)] for table in tables}
    for found in map_ahead(read, chunks):
        for table, texts in found.items():
            (own := parts.setdefault(table, [])).append(texts)
            if sum(map(len, own)) > 2 * len(own[0]):  # no sooner, or the time would grow with the square
                own[:] = [pc.unique(pa.chunked_array(own))]
    arrays = {}
    for table, own in parts.items():
        texts = pc.unique(pa.chunked_array(own)).sort()
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1)
        arrays[f"{table}/offsets"], arrays[f"{table}/text"] = (
            offsets,
            np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1]),
        )
    return arrays


def texts_of(arrays: Arrays, table: str) -> pa.StringArray:
    offsets, text = arrays[f"{table}/offsets"], arrays[f"{table}/text"]
    texts = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
    texts.validate(full=True)
    return texts


def rows_of(codec: Codec, texts: pa.StringArray) -> np.ndarray:
    """Return the row that each text has, as a value of a category or an item of a list."""
    kind = codec.column.kind
    assert isinstance(kind, Category)
    with Tasks() as tasks:
        keys = read_keys(texts, kind.spelling(codec.column.rules, "."), tasks)
    with Tasks() as tasks:
        codec.encode(keys, rows := np.empty(len(keys), np.int32), tasks)
    return rows
