"""Rows in a memory-mapped file, for tables that may exceed the memory."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path

from embedrock import arguments
from embedrock.backends.protocol import Backend, TableBuffers
from embedrock.checkpoint import folder
from embedrock.embedding.state.storage import Allocation, Storage, starts
from embedrock.errors import InvalidArgumentError

_ROWS_FILE = re.compile(r"embedrock-[0-9a-f]{16}\.rows")
_ZEROS = 4 << 20


class InFile(Storage):
    """Keeps all tables in one file, deleted with the engine. Slots lie beside their row, on the same page."""

    option = "directory="

    def __init__(self, directory: folder.AnyPath) -> None:
        arguments.instance("directory", directory, str | os.PathLike, "the path of a folder")
        self._directory, self._owner = folder.as_folder(directory), os.getpid()

    def memory(self, backend: Backend, allocation: Allocation) -> int:
        return 0

    def allocate(self, backend: Backend, allocations: Sequence[Allocation]) -> list[TableBuffers]:
        strides = [allocation.stride(backend) for allocation in allocations]
        sizes = [max(allocation.rows, 1) * stride for allocation, stride in zip(allocations, strides, strict=True)]
        *places, size = starts(sizes, mmap.PAGESIZE)
        with folder.storage_errors(f"Cannot keep {size:,} bytes of tables in {self._directory}"):
            memory = self._map(size)
        return [
            allocation.side_by_side(memory, *place)
            for allocation, *place in zip(allocations, places, strides, strict=True)
        ]

    def check_writable(self) -> None:
        if os.getpid() != self._owner:
            raise InvalidArgumentError(
                f"The tables in {self._directory} belong to the process that this one was forked from. Here they "
                "cannot be changed or saved, nor read if they have DynamicKeys. Restore a checkpoint instead."
            )

    check_keys_readable = check_writable  # the rows follow the parent's evictions, but this copy of the keys does not
    check_steady = check_writable

    def _map(self, size: int) -> mmap.mmap:
        folder.create(self._directory)
        _sweep(self._directory)
        if size > (free := shutil.disk_usage(self._directory).free):
            raise InvalidArgumentError(
                f"The tables and their slots need {size:,} bytes of disk, but {self._directory} has {free:,} free."
            )
        path = self._directory / f"embedrock-{secrets.token_hex(8)}.rows"
        with path.open("x+b") as file:
            remove = weakref.finalize(self, _remove, path, self._owner)
            try:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_SH)  # held by the mapping, for as long as it lasts
                _reserve(file.fileno(), size)
                memory = mmap.mmap(file.fileno(), size)
            except BaseException:
                remove()
                raise
        memory.madvise(mmap.MADV_RANDOM)  # reading ahead would push hot rows out of memory
        return memory


def _reserve(descriptor: int, size: int) -> None:
    """Allocate all of the file's blocks now, because on a full disk a write to a mapped hole kills the process."""
    try:
        os.posix_fallocate(descriptor, 0, size)
    except (AttributeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        written = 0
        while written < size:
            written += os.write(descriptor, bytes(min(_ZEROS, size - written)))


def _sweep(directory: Path) -> None:
    """Delete the files that killed processes left. One that is in use is locked."""
    for name in filter(_ROWS_FILE.fullmatch, os.listdir(directory)):
        with contextlib.suppress(OSError), (directory / name).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (directory / name).unlink()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()
