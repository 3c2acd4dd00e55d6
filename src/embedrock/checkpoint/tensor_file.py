"""Safetensors files, written and read a few megabytes at a time, with a checksum for each block.

The safetensors library wants every tensor of a file in memory at once and reads unchecked bytes, so the layout (a
length, a JSON header, the data) is spelled out here. The tests open these files with the library.
"""

import contextlib
import copy
import json
import mmap
import os
import stat
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embedrock import lazy
from embedrock.checkpoint.manifest import MANIFEST, SAFETENSORS_DTYPES, StoredArray, StoredFile, Unreadable
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError

BLOCK_SIZE = 4 << 20  # small beside a table, yet a terabyte needs only 3 MB of checksums
DATA_ALIGNMENT = 64  # the data starts on a cache line, which helps when the file is mapped
LENGTH_BYTES = 8


@dataclass(frozen=True)
class Stream:
    """An array that is fetched in parts: `read(start, stop)` returns those rows, and may reuse its buffer.

    `shape` is that of the whole array. `rows` says which of them this piece holds, if not all.
    """

    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[int, int], np.ndarray]
    rows: range | None = None

    @staticmethod
    def of(array: np.ndarray) -> "Stream":
        return Stream(array.dtype, array.shape, lambda start, stop: array[start:stop] if array.ndim else array)

    @property
    def array(self) -> StoredArray:
        return StoredArray(self.dtype, self.shape)

    @property
    def held(self) -> range:
        return self.array.rows if self.rows is None else self.rows


def chunks(rows: range, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Split a range of rows into (start, stop) runs of about `BLOCK_SIZE` bytes."""
    step = max(BLOCK_SIZE // max(row_bytes, 1), 1)
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def write(path: Path, streams: Mapping[str, Stream]) -> StoredFile:
    """Write the streams to a new file, sync it to the disk, and return its size and checksums."""
    size = 0
    checksums: list[int] = []
    with path.open("xb") as file:
        for data in _contents(streams):
            file.write(data)
            while data:
                if size % BLOCK_SIZE == 0:
                    checksums.append(0)
                room = BLOCK_SIZE - size % BLOCK_SIZE
                part, data = data[:room], data[room:]
                checksums[-1] = zlib.crc32(part, checksums[-1])
                size += len(part)
        file.flush()
        os.fsync(file.fileno())
    return StoredFile(size, BLOCK_SIZE, checksums)


def _contents(streams: Mapping[str, Stream]) -> Iterator[memoryview]:
    # Safetensors allows no gaps, so the widest elements go first: that aligns every tensor.
    ordered = sorted(streams.items(), key=lambda item: -item[1].dtype.itemsize)
    entries, offset = {}, 0
    for name, stream in ordered:
        entries[name] = _header_entry(stream.array, len(stream.held), offset)
        offset = entries[name]["data_offsets"][1]
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(LENGTH_BYTES + len(header)) % DATA_ALIGNMENT)
    yield memoryview(len(header).to_bytes(LENGTH_BYTES, "little") + header)

    for name, stream in ordered:
        for start, stop in chunks(stream.held, stream.array.row_bytes):
            rows, shape = stream.read(start, stop), stream.array.shape_of(stop - start)
            if (rows.dtype, rows.shape) != (stream.dtype, shape):
                raise InvalidArgumentError(
                    f"Rows {start} to {stop - 1} of array {name!r} came as {rows.dtype}{list(rows.shape)}, "
                    f"not as {stream.dtype}{list(shape)}."
                )
            yield bytes_of(np.ascontiguousarray(rows))


def _header_entry(array: StoredArray, num_rows: int, offset: int) -> dict[str, Any]:
    return {
        "dtype": SAFETENSORS_DTYPES[array.dtype],
        "shape": list(array.shape_of(num_rows)),
        "data_offsets": [offset, offset + num_rows * array.row_bytes],
    }


def bytes_of(array: np.ndarray) -> memoryview:
    """Return a contiguous array's memory as bytes. `array.data` would fail for bfloat16 and for empty arrays."""
    return array.reshape(-1).view(np.uint8).data


class TensorFile:
    """An open file of a checkpoint.

    It verifies every byte it returns, and stays readable if a later save deletes it.
    """

    def __init__(self, path: Path, stored: StoredFile) -> None:
        self._name, self._stored = path.name, stored
        self._latest_block = (-1, memoryview(b""))  # cached, since consecutive reads mostly hit the same block
        self._header: dict[str, Any] | None = None
        self._data_offset = 0
        if Path(os.path.realpath(path)).parent != path.parent.resolve():
            raise Unreadable(f"{path.name} is a link that points outside the folder. Copy the file itself there")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable(f"{path.name} is not a regular file")
        if status.st_size != stored.size:
            fault = "truncated" if status.st_size < stored.size else "too long"
            raise Unreadable(f"{path.name} is {fault}: it has {status.st_size:,} bytes, not {stored.size:,}")
        self._file = path.open("rb", buffering=0)

    def close(self) -> None:
        self._file.close()

    def duplicate(self) -> "TensorFile":
        """Return a copy that stays open for as long as it lives."""
        twin = copy.copy(self)
        vars(twin)["_file"] = file = open(os.dup(self._file.fileno()), "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(twin, file.close)
        return twin

    def locate(self, name: str, array: StoredArray, num_rows: int) -> int:
        """Return the file offset of the tensor `name`, after checking that it holds `num_rows` rows of `array`."""
        match self._read_header().get(name):
            case {"data_offsets": [int(begin), int(end)]} as entry if entry == _header_entry(array, num_rows, begin):
                if begin >= 0 and self._data_offset + end <= self._stored.size:
                    return self._data_offset + begin
        raise Unreadable(f"{self._name} does not hold the piece of array {name!r} that {MANIFEST} describes")

    def read_into(self, out: memoryview, offset: int) -> None:
        while out:
            index, skip = divmod(offset, self._stored.block_size)
            part = self._block(index)[skip : skip + len(out)]
            out[: len(part)] = part
            out, offset = out[len(part) :], offset + len(part)

    def map(self, offset: int, size: int) -> np.ndarray:
        """Verify a range of bytes, block by block, and return a read-only mapping of it that outlives this object."""
        for index in range(offset // self._stored.block_size, -(-(offset + size) // self._stored.block_size)):
            self._block(index)
        return self._mapping[offset : offset + size]

    @lazy.attribute
    def _mapping(self) -> np.ndarray:
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with contextlib.suppress(AttributeError, OSError):  # the system has no transparent huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)

    def verify(self) -> None:
        for index in range(len(self._stored.crc32)):
            self._block(index)

    def forget_block(self) -> None:
        self._latest_block = (-1, memoryview(b""))

    def _block(self, index: int) -> memoryview:
        latest, block = self._latest_block
        if latest != index:
            start = index * self._stored.block_size
            stop = min(start + self._stored.block_size, self._stored.size)
            block = memoryview(os.pread(self._file.fileno(), stop - start, start))
            if len(block) != stop - start or zlib.crc32(block) != self._stored.crc32[index]:
                raise Unreadable(f"{self._name} is damaged: bytes {start:,} to {stop - 1:,} fail their checksum")
            self._latest_block = (index, block)
        return block

    def _read_header(self) -> dict[str, Any]:
        if self._header is None:
            length = int.from_bytes(self._read(0, LENGTH_BYTES), "little")
            try:
                header = json.loads(self._read(LENGTH_BYTES, length))
            except (ValueError, RecursionError):
                header = None
            if not isinstance(header, dict):
                raise Unreadable(f"{self._name} is not a safetensors file: its header is no JSON object")
            self._data_offset, self._header = LENGTH_BYTES + length, header
        return self._header

    def _read(self, offset: int, length: int) -> bytearray:
        if offset + length > self._stored.size:
            raise Unreadable(f"{self._name} is not a safetensors file: its header is longer than the file")
        data = bytearray(length)
        self.read_into(memoryview(data), offset)
        return data
