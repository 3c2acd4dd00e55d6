"""Where an engine's rows live: in a back end's memory, in a file, or in a checkpoint that is only read."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from embedrock.backends.protocol import Backend, Table
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError


class Need(NamedTuple):
    """One table's arrays."""

    table: str
    rows: int
    arrays: Sequence[tuple[int, DType]]
    """The width and dtype of the parameters and of each slot."""


class Storage:
    """The back end's own memory."""

    option: str | None = None
    """How a user asks for this storage, if it takes a back end on the host."""

    def memory(self, backend: Backend, need: Need) -> int:
        return sum(backend.footprint(need.rows, width, dtype) for width, dtype in need.arrays)

    def allocate(self, backend: Backend, needs: Sequence[Need]) -> list[Table]:
        return [Table(tuple(backend.allocate(need.rows, *array) for array in need.arrays)) for need in needs]

    def check_writable(self) -> None:
        pass

    def check_keys_readable(self) -> None:
        pass

    def check_steady(self) -> None:
        """Raise if the rows can change while the lock is held, so that a copy might mix several steps."""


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
