"""Turns a column's raw values into rows of its table, and those into activations and label counts, in ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedrock.backends.quantized import Quantized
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
from embedrock.models.counts import LabelCounts, key_of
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
        ids = _find(add, instants, np.asarray(texts.cast(pa.int64())), kept_values.rows_of(codec, texts))
        return add("Where", add("IsNaN", x), MISSING, ids)
    x = add.input(column.name, object)
    if column.kind.is_list:
        if any(column.separator and column.separator in word for word in MISSING_WORDS):  # as "/" is in "N/A"
            is_word = add(
                "LabelEncoder", x, keys_strings=MISSING_WORDS, values_int64s=[1] * len(MISSING_WORDS), default_int64=0
            )
            x = add("Where", add.cast(is_word, bool), np.array("", object), x)
        x = add("StringSplit", x, delimiter=column.separator or "|", outputs=2)
    texts = pa.concat_arrays(
        [texts, kept_values.respelled(codec, texts).drop_null(), pa.array(["", *MISSING_WORDS, *BOOLEANS])]
    ).unique()
    rows = kept_values.rows_of(codec, texts)
    ids = add("LabelEncoder", x, keys_strings=texts.to_pylist(), values_int64s=rows.tolist(), default_int64=RARE)
    return _latest(add, ids, column.length) if column.shares and column.length else ids


def _latest(add: Builder, ids: str, length: int) -> str:
    """Keep so many of each row's items, with the latest first and `MISSING` after the last."""
    ids = add("Pad", ids, [0, length, 0, 0])  # `MISSING` is 0
    places = add("CumSum", add("Add", add("Mul", ids, 0), 1), 1)
    ranks = add("Mul", places, add.cast(add("Greater", ids, MISSING), np.int64))
    best = add("TopK", ranks, [length], axis=1, outputs=2)
    return add("GatherElements", ids, add("Max", add("Sub", best, 1), 0), axis=1)


def in_order(add: Builder, ids: str, vectors: str, own: str | None) -> tuple[str, str]:
    """Return a sequence's activations and marks, as `TableLayout` defines them. `own` is each row's own item."""
    marks = present = add.cast(add("Greater", ids, MISSING), np.float32)
    if own:
        is_own = add("And", add("Equal", ids, add("Unsqueeze", own, [1])), add("Greater", ids, RARE))
        marks = add("Add", present, add.cast(is_own, np.float32))
    return add("Flatten", add("Mul", vectors, add("Unsqueeze", present, [2]))), marks


def _find(add: Builder, x: str, keys: np.ndarray, rows: np.ndarray) -> str:
    keys, rows = (keys, rows) if len(keys) else (np.array([0]), np.array([RARE]))  # the op needs one
    return add("LabelEncoder", x, keys_int64s=keys.tolist(), values_int64s=rows.tolist(), default_int64=RARE)


def add_table(add: Builder, table: np.ndarray, quantized: Quantized | None) -> list[str]:
    """Add a table in its stored form: its rows, or its codes, scales and offsets."""
    if quantized is None:
        return [add.constant(table)]
    pairs = np.ascontiguousarray(table[:, quantized.code_bytes :]).view(np.float32)
    return [*map(add.constant, (table[:, : quantized.code_bytes], pairs[:, :1], pairs[:, 1:]))]


def look_up(add: Builder, ids: str, table: list[str], quantized: Quantized | None) -> str:
    codes = add.cast(add("Gather", table[0], ids), np.float32)
    if quantized is None:
        return codes
    if quantized.bits == 4:
        places = np.arange(quantized.dim)
        shifted = add("Floor", add("Div", add("Gather", codes, places // 2, axis=-1), np.float32(16 ** (places % 2))))
        codes = add("Mod", shifted, np.float32(16), fmod=1)
    return add("Add", add("Mul", codes, add("Gather", table[1], ids)), add("Gather", table[2], ids))


def mean_of_items(add: Builder, ids: str, vectors: str) -> str:
    present = add("Unsqueeze", add.cast(add("Greater", ids, MISSING), np.float32), [2])
    total, count = (add("ReduceSum", x, [1], keepdims=0) for x in (add("Mul", vectors, present), present))
    return add("Div", total, add("Max", count, np.float32(1)))


def label_counts(add: Builder, counts: LabelCounts, ids: Sequence[str]) -> str:
    key = key_of([_Word(add, ids[feature]) for feature in counts.features]).name
    rows = _find(add, key, counts.keys.view(np.int64), FIRST_VALUE + np.arange(len(counts.keys)))
    return add("Gather", counts.table, rows)


@dataclass(frozen=True)
class _Word:
    """Has the operators of a uint64. It is held as an int64, whose arithmetic more runtimes have."""

    add: Builder
    name: str

    def _apply(self, op: str, other: "_Word | int") -> "_Word":
        operand = other.name if isinstance(other, _Word) else np.uint64(other).view(np.int64)
        return _Word(self.add, self.add(op, self.name, operand))

    def __add__(self, other: "_Word | int") -> "_Word":
        return self._apply("Add", other)

    def __mul__(self, other: int) -> "_Word":
        return self._apply("Mul", other)

    def __xor__(self, other: "_Word") -> "_Word":
        return self._apply("BitwiseXor", other)

    def __rshift__(self, bits: int) -> "_Word":
        shifted = self.add("BitShift", self.add.cast(self.name, np.uint64), np.uint64(bits), direction="RIGHT")
        return _Word(self.add, self.add.cast(shifted, np.int64))
