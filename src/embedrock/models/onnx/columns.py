"""Turns a column's raw values into ids, the rows of its table, in ONNX."""

import numpy as np
import pyarrow as pa

from embedrock.data.columns import dates, kept_values
from embedrock.data.columns.kinds.base import Codec
from embedrock.data.columns.kinds.clock import Cycle
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.spelling import BOOLEANS
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING, RARE
from embedrock.data.sources.text import MISSING_WORDS, matches
from embedrock.models.onnx.builder import Builder


def read_ids(add: Builder, codec: Codec, values: kept_values.Arrays) -> str:
    """Add a column's input, and return its ids: [rows], or for lists [rows, items], padded with `MISSING`."""
    column = codec.column
    if isinstance(cycle := column.kind, Cycle):
        x = add.input(column.source, np.float64)
        parts = add.cast(add("Floor", add("Div", x, float(cycle.seconds))), np.int64)
        return add("Where", add("IsNaN", x), MISSING, add("Add", add("Mod", parts, cycle.count), FIRST_VALUE))
    if column.kind is VECTOR:
        x = add.input(column.name, np.float32, column.length)
        missing = add("ReduceMin", add.cast(add("IsNaN", x), np.int32), [1], keepdims=0)
        return add("Where", add.cast(missing, bool), MISSING, FIRST_VALUE)
    if column.kind is NUMBER:
        x = add.input(column.name, np.float64)
        above = add("Greater", add("Unsqueeze", x, [1]), codec.lookup)
        ids = add("ReduceSum", add.cast(above, np.int64), [1], keepdims=0) if len(codec.lookup) else add.constant(0)
        missing = add("Or", add("IsNaN", x), add("IsInf", x)) if column.rules is Rules.FIRST else add("IsNaN", x)
        return add("Where", missing, MISSING, add("Add", ids, FIRST_VALUE))
    texts = kept_values.texts_of(values, column.table)
    if column.kind is DATE:
        x, texts = add.input(column.name, np.float64), texts.filter(matches(texts, kept_values.INSTANT))
        instants = add.cast(add("Round", add("Mul", x, float(dates.SECOND))), np.int64)
        ids = find_rows(add, instants, np.asarray(texts.cast(pa.int64())), kept_values.rows_of(codec, texts))
        return add("Where", add("IsNaN", x), MISSING, ids)
    x = add.input(column.name, object)
    if column.kind.is_list:
        if any(column.separator and column.separator in word for word in MISSING_WORDS):  # as "/" is in "N/A"
            ones = [1] * len(MISSING_WORDS)
            is_word = add("LabelEncoder", x, keys_strings=MISSING_WORDS, values_int64s=ones, default_int64=0)
            x = add("Where", add.cast(is_word, bool), np.array("", object), x)
        x = add("StringSplit", x, delimiter=column.separator or "|", outputs=2)
    spellings = [texts, kept_values.respelled(codec, texts).drop_null(), pa.array(["", *MISSING_WORDS, *BOOLEANS])]
    texts = pa.concat_arrays(spellings).unique()
    rows = kept_values.rows_of(codec, texts)
    ids = add("LabelEncoder", x, keys_strings=texts.to_pylist(), values_int64s=rows.tolist(), default_int64=RARE)
    return _latest(add, ids, column.length) if column.shares and column.length else ids


def _latest(add: Builder, ids: str, length: int) -> str:
    """Keep each row's last `length` items, with the latest first and `MISSING` as padding."""
    ids = add("Pad", ids, [0, length, 0, 0])  # `MISSING` is 0
    places = add("CumSum", add("Add", add("Mul", ids, 0), 1), 1)
    ranks = add("Mul", places, add.cast(add("Greater", ids, MISSING), np.int64))
    best = add("TopK", ranks, [length], axis=1, outputs=2)
    return add("GatherElements", ids, add("Max", add("Sub", best, 1), 0), axis=1)


def find_rows(add: Builder, x: str, keys: np.ndarray, rows: np.ndarray) -> str:
    """Map each of `x` that is among the int64 `keys` to its row, and any other to `RARE`."""
    if not len(keys):  # LabelEncoder needs at least one
        keys, rows = np.array([0]), np.array([RARE])
    return add("LabelEncoder", x, keys_int64s=keys.tolist(), values_int64s=rows.tolist(), default_int64=RARE)
