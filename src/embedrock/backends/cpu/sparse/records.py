"""The records that Python, the sparse drivers and their kernels share."""

import math
from dataclasses import dataclass

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Expr, Field, Kernel, Record, Rows
from embedrock.backends.protocol import TableBuffers
from embedrock.dtypes import DType

# A kernel returns this in place of a count of invalid ids when offsets are out of order.
BROKEN = -1


@dataclass(frozen=True)
class Layout:
    """The memory layout of a table, which kernels are specialised on: each array's width, row stride and dtype."""

    arrays: tuple[tuple[int, int, DType], ...]
    aligned: bool
    """Whether every row spans as few cache lines as possible."""

    @staticmethod
    def of(table: TableBuffers, count: int | None = None) -> "Layout":
        """Return the layout of the table's first `count` arrays, by default all."""
        arrays = table.arrays[:count]
        shapes = tuple((array.shape[1], array.strides[0], array.dtype) for array in arrays)
        return Layout(shapes, all(map(_is_aligned, arrays)))

    @property
    def dim(self) -> int:
        return self.arrays[0][0]

    @property
    def dtype(self) -> DType:
        return self.arrays[0][2]

    @property
    def row_bytes(self) -> int:
        return sum(width * dtype.itemsize for width, _, dtype in self.arrays)

    def rows(self, k: Kernel, addresses: Expr) -> list[Rows]:
        return [
            Rows(k, Array(k, addresses)[i], stride, dtype, aligned=self.aligned)
            for i, (_, stride, dtype) in enumerate(self.arrays)
        ]

    def prefetch(self, k: Kernel, arrays: list[Rows], row: Expr) -> None:
        """Prefetch a row and its slots for writing."""
        for array, (width, _, dtype) in zip(arrays, self.arrays, strict=True):
            for columns in k.tiles(width, dtype):
                array[row].prefetch(columns, write=True)


def _is_aligned(array: np.ndarray) -> bool:
    period, size = math.gcd(array.strides[0], CACHE_LINE), array.shape[1] * array.itemsize
    latest_start = CACHE_LINE - period + address_of(array) % period  # the largest offset of a row in a line
    return bool((latest_start + size - 1) // CACHE_LINE == (size - 1) // CACHE_LINE)


def addresses_of(table: TableBuffers) -> list[int]:
    return [address_of(array) for array in table.arrays]


class PlanRecord(Record):
    tables = Field()
    table_count = Field()
    updates = Field()  # the driver counts them here
    thread_bytes = Field()  # for a norm, the size of each thread's part of a call's `counts`


class JobRecord(Record):
    """The arguments of a `parallel_for`."""

    function = Field()
    context = Field()
    count = Field()


class TableRecord(Record):
    rows = Field()
    arrays = Field()  # points to a list of the arrays' addresses
    number = Field()
    key = Field()
    row_bytes = Field()
    routes = Field()
    route_count = Field()
    chunk_ids = Field()
    job_ids = Field()
    apply_runs = Field()  # 0 if the plan does not update this table
    apply_sums = Field()  # 0 if the table is never updated by hashing
    hashed_rows = Field()
    hashed_rows_if_long = Field()
    gradient_bytes = Field()
    every_row = Field()
    term_bits = Field()  # a sort key is `row << term_bits | term`
    zeros = Field()  # the address of a gradient of zeros


class RouteRecord(Record):
    number = Field()
    part = Field()
    position = Field()
    matrix = Field()
    column_bytes = Field()
    id_bytes = Field()
    offset_bytes = Field()
    drop_invalid = Field()
    padding = Field()
    check = Field()
    combine = Field()
    make_keys = Field()
    accumulate = Field()


class PartRecord(Record):
    bags = Field()  # the number of bags of each feature
    id_count = Field()
    ids = Field()  # this and the next two hold an array's `id`: see `data_of`
    offsets = Field()
    weights = Field()


class MatrixRecord(Record):
    array = Field()
    stride = Field()
    factor = Field()  # the bits of a float64 that multiplies a gradient


class Chunk(Record):
    """Consecutive bags of one route, whose ids are those at positions `begin` to `end`."""

    table = Field()
    route = Field()
    bags = Field()
    begin = Field()
    end = Field()
    ids = Field()
    offsets = Field()  # it starts at the chunk's first bag, as `matrix` does
    weights = Field()
    matrix = Field()
    stride = Field()
    factor = Field()
    invalid = Field()  # what the chunk's kernel returned
    # These are set when a table's update is shared among several jobs.
    group = Field()
    first_key = Field()
    copies = Field()  # the address of room for a contiguous copy of the bags' gradients, or 0
    ends = Field()  # this ends a cache line, as it must, since threads write to neighbouring chunks
