"""Turns ids into activations and label counts, in ONNX."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedrock.backends.quantized import Quantized
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING, RARE
from embedrock.models.counts import LabelCounts, key_of
from embedrock.models.onnx.builder import Builder
from embedrock.models.onnx.columns import find_rows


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


def in_order(add: Builder, ids: str, vectors: str, own: str | None) -> tuple[str, str]:
    """Return a sequence's activations and marks, as `TableLayout` defines them. `own` is each row's own item."""
    marks = present = add.cast(add("Greater", ids, MISSING), np.float32)
    if own:
        is_own = add("And", add("Equal", ids, add("Unsqueeze", own, [1])), add("Greater", ids, RARE))
        marks = add("Add", present, add.cast(is_own, np.float32))
    return add("Flatten", add("Mul", vectors, add("Unsqueeze", present, [2]))), marks


def label_counts(add: Builder, counts: LabelCounts, ids: Sequence[str]) -> str:
    key = key_of([_Word(add, ids[feature]) for feature in counts.features]).name
    rows = find_rows(add, key, counts.keys.view(np.int64), FIRST_VALUE + np.arange(len(counts.keys)))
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
