"""Reads a text file as blocks of whole lines in UTF-8, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.expr import intrinsic
from embedrock.backends.cpu.llvm.lanes import bit_mask
from embedrock.data.messages import Warn
from embedrock.decoding import Decoder, ascii_length
from embedrock.dtypes import uint8
from embedrock.errors import InvalidArgumentError

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20  # of the first, which shows the dialect. Later ones are twice that, and read a tenth faster

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    **dict.fromkeys([b"\x28\xb5\x2f\xfd", b"P*M\x18"], lambda file: pa.CompressedInputStream(file, "zstd")),
    b"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
}


class Span(NamedTuple):
    """The bytes of a file that are read, by default all."""

    start: int = 0
    stop: int | None = None
    first_line: int = 1


@dataclass(frozen=True)
class LineBlock:
    """Whole lines of valid UTF-8, each ended by a line feed."""

    data: bytes
    first_line: int
    lines: int
    has_quotes: bool
    is_plain: bool  # ASCII, with no zero and no carriage return

    @classmethod
    def of(cls, data: bytes, first_line: int) -> "LineBlock":
        counts = np.zeros(3, np.int64)
        _count_bytes().call(address_of(np.frombuffer(data, np.uint8)), len(data), address_of(counts))
        return cls(data, first_line, int(counts[0]), bool(counts[1]), not counts[2])

    def filled_lines(self) -> np.ndarray:
        """Return the numbers of the lines that are not empty."""
        ends = np.frombuffer(self.data, np.uint8) == ord("\n")
        return self.first_line + np.flatnonzero(~np.r_[True, ends[:-1]][ends])


@kernel
def _count_bytes(k: Kernel, address: Expr, size: Expr, out: Expr) -> None:
    """Count the line feeds, the quotes and the bytes that are not plain, in one pass instead of five."""
    counts = [k.variable(0) for _ in range(3)]
    for strip, mask in k.strips(0, size, k.target.vector_bytes):
        x = Array(k, address, uint8).load(strip, mask)
        for count, found in zip(
            counts, [x == ord("\n"), x == ord('"'), ~(x - 1).below(127) | (x == ord("\r"))], strict=True
        ):
            count.value += intrinsic("ctpop", bit_mask(found if mask is None else found & mask))
    for index, count in enumerate(counts):
        Array(k, out)[index] = count.value


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Return the file's content. Compression is recognised by the first bytes, never by the name."""
    for magic, opener in _DECOMPRESSORS.items():
        if file.peek(8).startswith(magic):
            return io.BufferedReader(opener(file))
    return file


def read_blocks(
    stream: io.BufferedReader, path: str, encoding: str | None, warn: Warn, span: Span
) -> Iterator[LineBlock]:
    """Cut a text file into blocks, less the blank lines at its very end. The stream is at the span's start."""

    def line_after(before: bytes) -> str:
        return f"{path}, line {line + len((before + b'.').splitlines()) - 1}"

    decoder, line, rest = Decoder(encoding), span.first_line, b""
    for piece, following in _pieces(stream, span.stop):
        was_ascii = decoder.encoding is None
        if (
            was_ascii
            and following
            and not rest
            and piece.endswith(b"\n")
            and (block := LineBlock.of(piece, line)).is_plain
        ):
            yield block
            line += block.lines
            continue
        try:
            data = rest + decoder.to_utf8(piece, following)
        except UnicodeDecodeError as error:
            where = line_after(rest + error.object[: error.start])
            raise _refusal(path, where, error.object[error.start], decoder.encoding) from error
        except UnicodeError as error:
            raise InvalidArgumentError(f"{path} cannot be read as {encoding}: {error}.") from error
        if (zero := data.find(0)) >= 0:
            raise _refusal(path, line_after(data[:zero]), 0, None)
        if was_ascii and decoder.encoding == "cp1252":
            where = line_after(data[: ascii_length(data)])
            warn(f"{where}: this is not UTF-8, so the file is read as Windows-1252. If it is not, pass --encoding.")
        if b"\r" in data:
            held = b"\r" if data.endswith(b"\r") and following else b""  # its line feed may open the next piece
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
        if not (following or span.stop):
            data = data.rstrip(b"\n\x1a") + b"\n"  # DOS tools end a file with Ctrl-Z
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise InvalidArgumentError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        end = data.rfind(b"\n") + 1
        data, rest = data[:end], data[end:]
        if data:
            block = LineBlock.of(data, line)
            yield block
            line += block.lines


def _pieces(stream: io.BufferedReader, stop: int | None) -> Iterator[tuple[bytes, bytes]]:
    """Yield each piece of the stream with the piece that follows it, which is empty at the end."""
    is_file = isinstance(stream.raw, io.FileIO) and stream.seekable()

    def read(size: int) -> bytes:
        """Read to the end of a line if it is cheap to look ahead. The piece is then a block, without a copy."""
        ahead = os.pread(stream.fileno(), size // 256, stream.tell() + size) if is_file else b""
        size += ahead.find(b"\n") + 1
        return stream.read(size if stop is None else min(size, stop - stream.tell()))

    sizes = itertools.chain([BLOCK_BYTES], itertools.repeat(2 * BLOCK_BYTES))
    pieces = itertools.takewhile(len, map(read, sizes))
    return itertools.pairwise(itertools.chain(pieces, [b""]))


def _refusal(path: str, where: str, byte: int, encoding: str | None) -> InvalidArgumentError:
    """Make the error for a byte that does not belong in text of this encoding, or of any."""
    if encoding is None:
        found = f"byte {byte:#04x}" if byte else "a zero byte"
        return InvalidArgumentError(f"{where}: {found}. The file is damaged, or is not text, or needs --encoding.")
    if encoding.startswith(("utf-16", "utf-32")):  # their lines cannot be counted without decoding them
        return InvalidArgumentError(f"{path} starts as {encoding}, but is cut short or damaged.")
    return InvalidArgumentError(
        f"{where}: byte {byte:#04x} is not valid {encoding}, as the text before it is. "
        "Save the whole file as UTF-8, or name its encoding with --encoding."
    )
