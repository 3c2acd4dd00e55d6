"""Where an engine's rows live: in a back end's memory, in a file, or in a checkpoint that is only read."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock.backends.protocol import Backend, Buffer, TableBuffers
from embedrock.dtypes import DType, float32, uint8
from embedrock.errors import InvalidArgumentError

NARROW_ROW_BYTES = 64  # with wider rows, lookups lose about as much to the gaps as updates gain


class Allocation(NamedTuple):
    """The arrays that one table needs."""

    table: str
    rows: int
    arrays: Sequence[tuple[int, DType]]
    """The width and dtype of the parameters and of each slot."""

    @property
    def row_bytes(self) -> list[int]:
        return [width * dtype.itemsize for width, dtype in self.arrays]

    def stride(self, backend: Backend) -> int:
        """Return the size in bytes of a row with its slots beside it."""
        return backend.footprint(1, starts(self.row_bytes, float32.itemsize)[-1], uint8)

    def side_by_side(self, memory: Any, start: int, stride: int) -> TableBuffers:
        """Lay the arrays out in `memory`, from byte `start` on, with each row's slots beside it."""
        places = zip(self.arrays, starts(self.row_bytes, float32.itemsize), strict=False)
        return TableBuffers(
            tuple(
                np.ndarray((self.rows, width), dtype, memory, start + offset, (stride, dtype.itemsize))
                for (width, dtype), offset in places
            )
        )


def starts(sizes: Sequence[int], alignment: int) -> list[int]:
    """Return the offset of each of these blocks when they follow one another, and then the end of the last."""
    return list(itertools.accumulate((size + -size % alignment for size in sizes), initial=0))


class Storage:
    """Keeps tables in the back end's own memory. Subclasses keep them elsewhere."""

    option: str | None = None
    """The argument that selects this storage, for error messages. A storage that has one works only on the host."""

    def memory(self, backend: Backend, allocation: Allocation) -> int:
        """Return how many bytes of memory a table takes."""
        return allocation.rows * (_shared_stride(backend, allocation) or _bytes_apart(backend, allocation))

    def allocate(self, backend: Backend, allocations: Sequence[Allocation]) -> list[TableBuffers]:
        return [_allocate(backend, allocation) for allocation in allocations]

    def check_writable(self) -> None:
        """Raise if this process may not change the rows."""

    def check_keys_readable(self) -> None:
        """Raise if this process's key maps may no longer match the rows."""

    def check_steady(self) -> None:
        """Raise if the rows can change while the lock is held, so that a copy might mix several steps."""


def _allocate(backend: Backend, allocation: Allocation) -> TableBuffers:
    if stride := _shared_stride(backend, allocation):
        return allocation.side_by_side(backend.allocate(allocation.rows, stride, uint8), 0, stride)
    return TableBuffers(tuple(backend.allocate(allocation.rows, *array) for array in allocation.arrays))


def _shared_stride(backend: Backend, allocation: Allocation) -> int | None:
    """Return the row stride if slots should lie beside their row, which saves an update page walks and cache misses."""
    is_narrow = (
        backend.on_host
        and allocation.rows > 0
        and len(allocation.arrays) > 1
        and allocation.row_bytes[0] <= NARROW_ROW_BYTES
    )
    return stride if is_narrow and (stride := allocation.stride(backend)) <= _bytes_apart(backend, allocation) else None


def _bytes_apart(backend: Backend, allocation: Allocation) -> int:
    return sum(backend.footprint(1, width, dtype) for width, dtype in allocation.arrays)


class Borrowed(Storage):
    """Uses the caller's own memory as each table's parameters. The slots are contiguous, as frameworks expect."""

    def __init__(self, parameters: Mapping[str, Buffer]) -> None:
        self._parameters = parameters

    def memory(self, backend: Backend, allocation: Allocation) -> int:
        return allocation.rows * sum(allocation.row_bytes[1:])

    def allocate(self, backend: Backend, allocations: Sequence[Allocation]) -> list[TableBuffers]:
        return [
            TableBuffers((self._parameters[table], *(backend.zeros(rows, *slot) for slot in arrays[1:])))
            for table, rows, arrays in allocations
        ]


class Mapped(Storage):
    """Uses parameters that are memory-mapped from a checkpoint, and refuses to change them."""

    option = "read_only=True"

    def __init__(self, tables: Mapping[str, TableBuffers]) -> None:
        self._tables = tables

    def memory(self, backend: Backend, allocation: Allocation) -> int:
        return 0

    def allocate(self, backend: Backend, allocations: Sequence[Allocation]) -> list[TableBuffers]:
        return [self._tables[allocation.table] for allocation in allocations]

    def check_writable(self) -> None:
        raise InvalidArgumentError("This engine was restored with read_only=True, so its tables cannot change.")
