"""Reads a text file as blocks of whole lines in UTF-8, whatever its compression, encoding and line ends."""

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
from embedrock.decoding import Decoder, ascii_length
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


@dataclass(frozen=True)
class LineBlock:
    """Whole lines of valid UTF-8, each ended by a line feed."""

    data: bytes
    first_line: int

    @functools.cached_property
    def lines(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord("\n")))  # far faster than bytes.count


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Return the file's content. Compression is recognised by the first bytes, never by the name."""
    for magic, opener in _DECOMPRESSORS.items():
        if file.peek(8).startswith(magic):
            return io.BufferedReader(opener(file))
    return file


def read_blocks(stream: io.BufferedReader, path: str, warn: Warn) -> Iterator[LineBlock]:
    """Cut a text file into blocks. Blank lines at its very end are left out."""

    def line_after(before: bytes) -> str:
        return f"{path}, line {line + len((before + b'.').splitlines()) - 1}"

    decoder, line, rest = Decoder(), 1, b""
    for piece, following in _pieces(stream, path):
        was_ascii = decoder.encoding is None
        try:
            data = rest + decoder.decode(piece, following).encode()
        except UnicodeDecodeError as error:
            where = line_after(rest + error.object[: error.start])
            raise _refusal(path, where, error.object[error.start], decoder.encoding) from error
        if (zero := data.find(0)) >= 0:
            raise _refusal(path, line_after(data[:zero]), 0, None)
        if was_ascii and decoder.encoding == "cp1252":
            warn(f"{line_after(data[: ascii_length(data)])}: this is not UTF-8, so the file is read as Windows-1252.")
        if b"\r" in data:
            held = b"\r" if data.endswith(b"\r") and following else b""  # its line feed may open the next piece
            data = data.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n") + held
        if not following:
            data = data.rstrip(b"\n\x1a") + b"\n"  # DOS tools end a file with Ctrl-Z
        if len(data) > MAX_LINE_BYTES and data.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise InvalidArgumentError(f"{path}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
        end = data.rfind(b"\n") + 1
        data, rest = data[:end], data[end:]
        if data:
            block = LineBlock(data, line)
            yield block
            line += block.lines


def _pieces(stream: io.BufferedReader, path: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield each piece of the stream with the piece that follows it, which is empty at the end."""
    piece = stream.read(BLOCK_BYTES + len(codecs.BOM_UTF8))
    for magic, kind in _NOT_TEXT.items():
        if piece.startswith(magic):
            raise InvalidArgumentError(f"{path} is {kind}.")
    while piece:
        following = stream.read(BLOCK_BYTES)
        yield piece, following
        piece = following


def _refusal(path: str, where: str, byte: int, encoding: str | None) -> InvalidArgumentError:
    """Make the error for a byte that does not belong in text of this encoding, or of any."""
    if encoding is None:
        found = f"byte {byte:#04x}" if byte else "a zero byte"
        return InvalidArgumentError(f"{where}: {found}. The file is damaged, or is not text.")
    if encoding.startswith(("utf-16", "utf-32")):  # their lines cannot be counted without decoding them
        return InvalidArgumentError(f"{path} starts as {encoding}, but is cut short or damaged.")
    return InvalidArgumentError(
        f"{where}: byte {byte:#04x} is not valid {encoding}, as the text before it is. Save the whole file as UTF-8."
    )
