"""Copies Python's own strings and numbers into the arrays that the columns' kernels read.

It decides nothing about a value's meaning: a column with any other kind of cell is left to the general reader.
"""

import enum
from typing import Any

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
from embedrock.dtypes import float64, int32, uint8

_BYTES_A_CELL = 64  # on average. A column whose text does not fit is not plain
_TYPE, _FLOAT = object.__basicsize__ - 8, float.__basicsize__ - 8  # where an object has its type, and a float its value
_NUMERALS = np.frombuffer(b"-.0123456789\0", uint8)


class Form(enum.IntEnum):
    """Says which cells of a column are plain. None and NaN always are."""

    TEXT = 0  # strings, integers and booleans
    NUMBER = 1  # finite floats, integers of 64 bits, and strings of digits
    NEITHER = 2


ABSENT, PLAIN, OTHER = range(3)
"""What is found of a column: no row has it, all its cells are plain, or some are not."""


class _Job(Record):
    cells, names, columns, rows, capacity = (Field() for _ in range(5))
    forms, numbers, offsets, text, found = (Field() for _ in range(5))


class PlainCells:
    """Holds the cells of some columns, column after column: as `numbers`, or as `text` in Arrow's layout."""

    def __init__(self, cells: tuple[Any, ...], names: tuple[str, ...] | None, forms: np.ndarray, rows: int) -> None:
        """Copy from dicts that have these `names`, or else from one list for each column."""
        count = len(forms) * rows
        self.numbers, self.offsets = np.empty(count), np.empty(count + 1, int32)
        self.text, found = np.empty(_BYTES_A_CELL * count + 4096, uint8), np.empty(len(forms), uint8)
        arrays = map(address_of, (forms, self.numbers, self.offsets, self.text, found))
        job = np.array([id(cells), id(names), len(forms), rows, len(self.text), *arrays])
        _copy(by_rows=names is not None).call_holding_gil(address_of(job))
        self.found = found.tobytes()


@kernel
def _copy(k: Kernel, address: Expr, *, by_rows: bool) -> None:
    job = _Job(k, address)
    rows, end, offsets = job.rows, k.variable(0), Array(k, job.offsets, int32)
    offsets[0] = 0
    with k.loop(0, job.columns) as column:
        found, form = k.variable(ABSENT), Array(k, job.forms)[column]
        own = k.call_c("PyTuple_GetItem", job.names if by_rows else job.cells, column)
        with k.loop(0, rows) as row:
            if by_rows:
                cell = k.call_c("PyDict_GetItem", k.call_c("PyTuple_GetItem", job.cells, row), own)
            else:
                cell = k.call_c("PyList_GetItem", own, row)
            number = k.variable(k.constant(np.nan, float64))
            with k.when(cell != 0):
                type_, is_plain = Array(k, cell + _TYPE)[0], k.variable(cell == id(None))
                with k.when(type_ == id(float)):
                    number.value = x = Array(k, cell + _FLOAT, float64)[0]
                    is_plain.value = (x != x) | (form == Form.NUMBER) & (x - x == 0)
                with k.when((form == Form.NUMBER) & (type_ == id(int))):
                    number.value, is_plain.value = _from_integer(k, cell)
                with k.when((form == Form.NUMBER) & (type_ == id(str))):
                    number.value, is_plain.value = _from_digits(k, cell)
                with k.when((form == Form.TEXT) & ((type_ == id(str)) | (type_ == id(int)) | (type_ == id(bool)))):
                    size = _write_text(k, cell, job.text + end.value, job.capacity - end.value)
                    end.value, is_plain.value = end.value + k.max(size, 0), size >= 0
                found.value = k.max(found.value, (is_plain.value & (form != Form.NEITHER)).where(k.word(PLAIN), OTHER))
            Array(k, job.numbers, float64)[column * rows + row] = number.value
            offsets[column * rows + row + 1] = end.value.astype(int32)
        Array(k, job.found, uint8)[column] = found.value.astype(uint8)


def _from_integer(k: Kernel, cell: Expr) -> tuple[Expr, Expr]:
    number = k.call_c("PyLong_AsLongLongAndOverflow", cell, overflow := k.stack(4))
    return number.astype(float64), Array(k, overflow, int32)[0] == 0


def _from_digits(k: Kernel, cell: Expr) -> tuple[Expr, Expr]:
    (text, size), number = _utf8(k, cell), k.variable(k.constant(np.nan, float64))
    with k.when(size > 0), k.when(k.call_c("strspn", text, Array.constant(k, _NUMERALS).address) == size):
        with k.when((parsed := k.call_c("PyFloat_FromString", cell)) != 0):
            number.value = Array(k, parsed + _FLOAT, float64)[0]
            k.call_c("Py_DecRef", parsed)
        k.call_c("PyErr_Clear")
    return number.value, (size == 0) | (number.value - number.value == 0)


def _write_text(k: Kernel, cell: Expr, out: Expr, room: Expr) -> Expr:
    """Write `str(cell)`. Return its size, or -1 if it has no UTF-8 form or does not fit."""
    written, string = k.variable(-1), k.call_c("PyObject_Str", cell)
    with k.when(string != 0):
        text, size = _utf8(k, string)
        with k.when(size.below(room)):
            k.call_c("memcpy", out, text, size)
            written.value = size
        k.call_c("Py_DecRef", string)
    with k.when(written.value < 0):
        k.call_c("PyErr_Clear")
    return written.value


def _utf8(k: Kernel, string: Expr) -> tuple[Expr, Expr]:
    """Return the address of a string's bytes and their number, which is -1 if it has a lone surrogate."""
    text = k.call_c("PyUnicode_AsUTF8AndSize", string, size := k.stack(8))
    with k.when(text == 0):
        k.call_c("PyErr_Clear")
        Array(k, size)[0] = -1
    return text, Array(k, size)[0]
