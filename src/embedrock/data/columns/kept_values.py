"""Keeps the text of the values that have rows, for `--keep-values`. The rest of a model holds only their hashes."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.hashing import read_keys
from embedrock.data.columns.kinds.base import Codec
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.vocabulary import FIRST_VALUE, RARE
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn, matches, to_text
from embedrock.exchange import Exchange, gather

Arrays = dict[str, np.ndarray]
INSTANT = r"^(0|-?[1-9]\d{0,17})$"  # as a date is kept: in microseconds
ADVICE = "Train it with --keep-values. Beside --resume and the same data, that adds their text to a finished run."


def collect(
    chunks: Iterable[Chunk], encoder: Encoder, tables: Collection[str], earlier: Arrays | None, exchange: Exchange
) -> Arrays:
    """Return arrays that hold the values of these tables, as the chunks of all ranks wrote them."""
    encoder = encoder.only([c.name for c in encoder.used if c.table in tables and isinstance(c.kind, Category)])

    def read(chunk: Chunk) -> list[tuple[str, pa.Array]]:
        found, columns = [], encoder.read(chunk, labelled=False).columns
        for codec in encoder.features:
            texts = pc.unique(to_text(columns[codec.column.name].cells)).drop_null()
            if chunk.decimal == ",":  # under which a few texts have another meaning
                texts = pc.unique(pa.concat_arrays([texts, respelled(codec, texts, ",").drop_null()]))
            found.append((codec.column.table, texts.filter(rows_of(codec, texts) != RARE)))
        return found

    parts = {table: [texts_of(earlier, table)] for table in tables if earlier and has(earlier, table)}
    parts = {column.table: [pa.array([], pa.string())] for column in encoder.used} | parts
    for found in map_ahead(read, chunks):
        for table, texts in found:
            (own := parts[table]).append(texts)
            if sum(map(len, own)) > 2 * len(own[0]):  # no sooner, or the time would grow with the square
                own[:] = [pc.unique(pa.chunked_array(own))]
    arrays = {}
    for table, own in parts.items():
        texts = pc.unique(pa.chunked_array(gather(exchange, pc.unique(pa.chunked_array(own))))).sort()
        offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1)
        arrays[f"{table}/offsets"], arrays[f"{table}/text"] = (
            offsets,
            np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1]),
        )
    return arrays


def has(arrays: Arrays, table: str) -> bool:
    return f"{table}/text" in arrays


def names_of(arrays: Arrays, codec: Codec) -> pa.StringArray:
    """Return a text for each value that has a row, in their order: its shortest spelling."""
    texts = texts_of(arrays, codec.column.table)
    rows = rows_of(codec, texts)
    order = np.lexsort((pc.binary_length(texts), rows))
    texts = texts.take(order[np.searchsorted(rows[order], FIRST_VALUE + np.arange(len(codec.lookup)))])
    if codec.column.kind is not DATE:
        return texts
    instants = pc.if_else(matches(texts, INSTANT), texts, None).cast(pa.int64()).cast(pa.timestamp("us"))
    return pc.coalesce(respelled(codec, to_text(instants)), texts)


def respelled(codec: Codec, texts: pa.StringArray, decimal: str = ".") -> pa.StringArray:
    """Return each text's canonical spelling, or null if it stands for a missing value."""
    return _kind(codec).spelling(codec.column.rules, decimal)(TextColumn.of(texts).texts())


def _kind(codec: Codec) -> Category:
    assert isinstance(codec.column.kind, Category)
    return codec.column.kind


def texts_of(arrays: Arrays, table: str) -> pa.StringArray:
    offsets, text = arrays[f"{table}/offsets"], arrays[f"{table}/text"]
    texts = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
    texts.validate(full=True)
    return texts


def rows_of(codec: Codec, texts: pa.StringArray) -> np.ndarray:
    """Return the row that each text has, as a value of a category or an item of a list."""
    with Tasks() as tasks:
        keys = read_keys(texts, _kind(codec).spelling(codec.column.rules, "."), tasks)
    with Tasks() as tasks:
        codec.encode(keys, rows := np.empty(len(keys), np.int32), tasks)
    return rows
