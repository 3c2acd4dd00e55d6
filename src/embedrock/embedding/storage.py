"""Where an engine's rows live: in a back end's memory, in a file, or in a checkpoint that is only read."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock.backends.protocol import Backend, Table
from embedrock.dtypes import DType, float32, uint8
from embedrock.errors import InvalidArgumentError

NARROW_ROW_BYTES = 64  # with wider rows, lookups lose about as much to the gaps as updates gain


class Need(NamedTuple):
    """One table's arrays."""

    table: str
    rows: int
    arrays: Sequence[tuple[int, DType]]
    """The width and dtype of the parameters and of each slot."""

    @property
    def row_bytes(self) -> list[int]:
        return [width * dtype.itemsize for width, dtype in self.arrays]

    def stride(self, backend: Backend) -> int:
        """The bytes of a row with its slots beside it."""
        return backend.footprint(1, starts(self.row_bytes, float32.itemsize)[-1], uint8)

    def side_by_side(self, memory: Any, start: int, stride: int) -> Table:
        """The table in `memory`, from byte `start` on, with each row's slots beside it."""
        places = zip(self.arrays, starts(self.row_bytes, float32.itemsize), strict=False)
        return Table(
            tuple(
                np.ndarray((self.rows, width), dtype, memory, start + offset, (stride, dtype.itemsize))
                for (width, dtype), offset in places
            )
        )


def starts(sizes: Sequence[int], alignment: int) -> list[int]:
    """Where each of these starts when they follow one another, and then where the last ends."""
    return list(itertools.accumulate((size + -size % alignment for size in sizes), initial=0))


class Storage:
    """The back end's own memory."""

    option: str | None = None
    """How a user asks for this storage, if it takes a back end on the host."""

    def memory(self, backend: Backend, need: Need) -> int:
        return need.rows * (_shared_stride(backend, need) or _bytes_apart(backend, need))

    def allocate(self, backend: Backend, needs: Sequence[Need]) -> list[Table]:
        return [_allocate(backend, need) for need in needs]

    def check_writable(self) -> None:
        pass

    def check_keys_readable(self) -> None:
        pass

    def check_steady(self) -> None:
        """Raise if the rows can change while the lock is held, so that a copy might mix several steps."""


def _allocate(backend: Backend, need: Need) -> Table:
    if stride := _shared_stride(backend, need):
        return need.side_by_side(backend.allocate(need.rows, stride, uint8), 0, stride)
    return Table(tuple(backend.allocate(need.rows, *array) for array in need.arrays))


def _shared_stride(backend: Backend, need: Need) -> int | None:
    """If a row's slots should lie beside it: that saves an update a page walk for each, and often a cache miss."""
    is_narrow = backend.on_host and need.rows > 0 and len(need.arrays) > 1 and need.row_bytes[0] <= NARROW_ROW_BYTES
    return stride if is_narrow and (stride := need.stride(backend)) <= _bytes_apart(backend, need) else None


def _bytes_apart(backend: Backend, need: Need) -> int:
    return sum(backend.footprint(1, width, dtype) for width, dtype in need.arrays)


class Mapped(Storage):
    """Parameters that are mapped from a checkpoint already."""

    option = "read_only=True"

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._tables = tables

    def memory(self, backend: Backend, need: Need) -> int:
        return 0

    def allocate(self, backend: Backend, needs: Sequence[Need]) -> list[Table]:
        return [self._tables[need.table] for need in needs]

    def check_writable(self) -> None:
        raise InvalidArgumentError("This engine was restored with read_only=True, so its tables cannot change.")


def storage_in(directory: str | os.PathLike[str] | None) -> Storage:
    if directory is None:
        return Storage()
    from embedrock.embedding.file_storage import InFile  # which brings the checkpoint package, json and shutil

    return InFile(directory)
