"""Copies Python's own strings and numbers into the arrays that the columns' kernels read.

It decides nothing about a value's meaning: a column with any other kind of cell is left to the general reader.
"""

import enum
from typing import Any

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Field, Kernel, Record, kernel
from embedrock.backends.cpu.llvm.kernel import Variable
from embedrock.dtypes import float64, int32, int64, uint8

_BYTES_A_CELL = 64  # on average. A column whose text does not fit is not plain
_TYPE, _FLOAT = object.__basicsize__ - 8, float.__basicsize__ - 8  # where an object has its type, and a float its value
_REMEMBERED_KEYS = 1024
_NUMERALS = np.frombuffer(b"-.0123456789\0", uint8)


class Form(enum.IntEnum):
    """Says which cells of a column are plain. None and NaN always are."""

    TEXT = 0  # strings, integers and booleans
    NUMBER = 1  # finite floats, integers of 64 bits, and strings of digits
    NEITHER = 2


ABSENT, PLAIN, OTHER = range(3)
"""What is found of a column: no row has it, all its cells are plain, or some are not."""


class _Job(Record):
    data, places, columns, rows, capacity = (Field() for _ in range(5))
    forms, cells, numbers, offsets, text, found = (Field() for _ in range(6))


class PlainCells:
    """Holds the cells of some columns, column after column: as `numbers`, or as `text` in Arrow's layout."""

    def __init__(
        self, data: tuple[Any, ...], places: dict[str, int] | None, forms: np.ndarray, found: np.ndarray, rows: int
    ) -> None:
        """Copy from dicts, given each column's place by its name. Or else copy from one list for each column.

        `found` is what is known of each column beforehand.
        """
        count = len(forms) * rows
        cells, self.numbers, self.offsets = np.zeros(count, int64), np.empty(count), np.empty(count + 1, int32)
        self.text, found = np.empty(_BYTES_A_CELL * count + 4096, uint8), found.copy()
        arrays = map(address_of, (forms, cells, self.numbers, self.offsets, self.text, found))
        job = np.array([id(data), id(places), len(forms), rows, len(self.text), *arrays])
        _copy(by_rows=places is not None).call_holding_gil(address_of(job))
        self.found = found.tobytes()


def _list_dicts(k: Kernel, job: _Job) -> None:
    """Find each cell's object. Rows mostly have the same keys in the same order, so a key is looked up only if new."""
    position, key, cell = (Array(k, k.stack(8)) for _ in range(3))
    keys, places = (Array(k, k.stack(8 * _REMEMBERED_KEYS)) for _ in range(2))
    k.call_c("memset", keys.address, 0, 8 * _REMEMBERED_KEYS)
    with k.loop(0, job.rows) as row:
        position[0], own = 0, k.call_c("PyTuple_GetItem", job.data, row)
        with k.while_(lambda: k.call_c("PyDict_Next", own, position.address, key.address, cell.address) & 1 != 0):
            slot = position[0] & _REMEMBERED_KEYS - 1
            with k.when(keys[slot] != key[0]):
                with k.when(Array(k, key[0] + _TYPE)[0] != id(str)):  # comparing it could run any code
                    k.return_()
                keys[slot], places[slot] = key[0], -1
                with k.when((place := k.call_c("PyDict_GetItem", job.places, key[0])) != 0):
                    places[slot] = k.call_c("PyLong_AsLongLong", place)
            with k.when(places[slot] >= 0):
                Array(k, job.cells)[places[slot] * job.rows + row] = cell[0]
                Array(k, cell[0]).prefetch(Columns(0, 8))


def _list_lists(k: Kernel, job: _Job) -> None:
    with k.loop(0, job.columns) as column:
        own = k.call_c("PyTuple_GetItem", job.data, column)
        with k.loop(0, k.min(job.rows, k.call_c("PyList_Size", own))) as row:
            Array(k, job.cells)[column * job.rows + row] = cell = k.call_c("PyList_GetItem", own, row)
            Array(k, cell).prefetch(Columns(0, 8))


@kernel
def _copy(k: Kernel, address: Expr, *, by_rows: bool) -> None:
    job = _Job(k, address)
    (_list_dicts if by_rows else _list_lists)(k, job)
    rows, end, offsets = job.rows, k.variable(0), Array(k, job.offsets, int32)
    offsets[0] = 0
    with k.loop(0, job.columns) as column:
        found, form = k.variable(k.word(Array(k, job.found, uint8)[column])), Array(k, job.forms)[column]
        with k.loop(column * rows, (column + 1) * rows) as index:
            cell, number = Array(k, job.cells)[index], k.variable(k.constant(np.nan, float64))
            with k.when(cell != 0):
                type_, is_plain = Array(k, cell + _TYPE)[0], k.variable(cell == id(None))
                with k.when(type_ == id(float)):
                    number.value = x = Array(k, cell + _FLOAT, float64)[0]
                    is_plain.value = (x != x) | (form == Form.NUMBER) & (x - x == 0)
                with k.when((form == Form.NUMBER) & (type_ == id(int))):
                    number.value, is_plain.value = _from_integer(k, cell)
                with k.when((form == Form.NUMBER) & (type_ == id(str))):
                    number.value, is_plain.value = _from_digits(k, cell)
                with k.when((form == Form.TEXT) & (type_ == id(str))):
                    is_plain.value = _append(k, job, end, cell)
                with k.when((form == Form.TEXT) & ((type_ == id(int)) | (type_ == id(bool)))):
                    with k.when((string := k.call_c("PyObject_Str", cell)) != 0):
                        is_plain.value = _append(k, job, end, string)
                        k.call_c("Py_DecRef", string)
                    k.call_c("PyErr_Clear")
                found.value = k.max(found.value, (is_plain.value & (form != Form.NEITHER)).where(k.word(PLAIN), OTHER))
            Array(k, job.numbers, float64)[index], offsets[index + 1] = number.value, end.value.astype(int32)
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


def _append(k: Kernel, job: _Job, end: Variable, string: Expr) -> Expr:
    """Add a string to the text. Return whether it has a UTF-8 form, and fits."""
    text, size = _utf8(k, string)
    with k.when(fits := size.below(job.capacity - end.value)):
        k.call_c("memcpy", job.text + end.value, text, size)
        end.value += size
    return fits


def _utf8(k: Kernel, string: Expr) -> tuple[Expr, Expr]:
    """Return the address of a string's bytes and their number, which is -1 if it has a lone surrogate."""
    text = k.call_c("PyUnicode_AsUTF8AndSize", string, size := k.stack(8))
    with k.when(text == 0):
        k.call_c("PyErr_Clear")
        Array(k, size)[0] = -1
    return text, Array(k, size)[0]
