"""From a file's bytes to blocks of whole lines in UTF-8: compression, encodings and line ends stop here."""

import bz2
import codecs
import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedrock.data.messages import Warn
from embedrock.errors import InvalidArgumentError

MAX_LINE_BYTES = 16 << 20
BLOCK_BYTES = 4 << 20

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or use gzip",
}
_WIDE_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Block:
    """Whole lines of valid UTF-8, each ended by a line feed."""

    data: bytes
    first_line: int

    @functools.cached_property
    def lines(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord("\n")))  # far faster than bytes.count


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """The file's content. Compression is told by the first bytes, never by the name."""
    for magic, opener in _DECOMPRESSORS.items():
        if file.peek(8).startswith(magic):
            return io.BufferedReader(opener(file))
    return file


def read_blocks(stream: io.BufferedReader, path: str, warn: Warn) -> Iterator[Block]:
    """Cut a text file into blocks. Blank lines at its very end are left out."""
    decoder = _NarrowDecoder(path, warn)
    line, rest = 1, b""
    for piece, last in _pieces(stream, path):
        data = rest + piece
        if b"\r" in data:
            held = b"\r" if data.endswith(b"\r") and not last else b""  # its line feed may open the next piece
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
        if last:
            data = data.rstrip(b"\n\x1a") + b"\n"  # DOS tools end a file with Ctrl-Z
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise InvalidArgumentError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        end = data.rfind(b"\n") + 1
        data, rest = data[:end], data[end:]
        if data:
            block = Block(decoder.to_utf8(data, line), line)
            yield block
            line += block.lines


def _pieces(stream: io.BufferedReader, path: str) -> Iterator[tuple[bytes, bool]]:
    """The stream without its byte-order mark and with wide encodings undone. The flag marks the last piece."""
    start = stream.peek(256)[:256]
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidArgumentError(f"{path} is {kind}.")
    encoding = _wide_encoding(start)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    piece = stream.read(BLOCK_BYTES + 3).removeprefix(codecs.BOM_UTF8)
    while piece:
        following = stream.read(BLOCK_BYTES)
        try:
            yield (decoder.decode(piece, not following).encode() if decoder else piece), not following
        except UnicodeError as error:
            raise InvalidArgumentError(f"{path} starts as {encoding}, but is cut short or damaged.") from error
        piece = following


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _WIDE_MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 4:  # Latin text in UTF-16 has a zero in every other byte
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class _NarrowDecoder:
    """Tells UTF-8 from Windows-1252 at the first text beyond ASCII, and holds the file to that."""

    def __init__(self, path: str, warn: Warn) -> None:
        self._path, self._warn = path, warn
        self._encoding: str | None = None

    def to_utf8(self, data: bytes, first_line: int) -> bytes:
        def where(position: int) -> str:
            line = first_line + data.count(b"\n", 0, position)
            return f"{self._path}, line {line}"

        if (position := data.find(0)) >= 0:
            raise InvalidArgumentError(f"{where(position)}: a zero byte. The file is damaged, or is not text.")
        if data.isascii():
            return data
        if self._encoding is None:
            position = len(data) - len(data.lstrip(bytes(range(128))))
            first = data[position : position + 4].decode(errors="replace")[0]
            self._encoding = "utf-8" if data.startswith(first.encode(), position) else "cp1252"
            if self._encoding == "cp1252":
                self._warn(f"{where(position)}: this is not UTF-8, so the file is read as Windows-1252.")
        try:
            text = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(
                f"{where(error.start)}: byte {data[error.start]:#04x} is not valid {self._encoding}, "
                "as the text before it is. Save the whole file as UTF-8."
            ) from error
        return data if self._encoding == "utf-8" else text.encode()
