"""Turns bytes into text: chardet names the encoding, and Python decodes it strictly."""

import codecs
import re

from embedrock import lazy

ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")

_PLAIN_ASCII = re.compile(rb"[\x01-\x7f]*")
_EVIDENCE_BYTES = 256  # with much more, UTF-8 that has one bad byte would pass for Windows-1252
_CONTROLS_TO_TABS = bytes.maketrans(bytes([*range(1, 9), *range(14, 32)]), b"\t" * 26)


class Decoder:
    """Decodes a stream piece by piece. Unless given, the encoding is chosen at the first zero or non-ASCII byte."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self._decoder: codecs.IncrementalDecoder | None = None

    def to_utf8(self, piece: bytes, following: bytes = b"") -> bytes:
        """Convert `piece`, or raise `UnicodeError`. `following` is the next piece, if there is one."""
        if self._decoder is None:
            piece = piece.removeprefix(codecs.BOM_UTF8)  # some programs write it before Windows-1252 too
            if self.encoding is None and piece.isascii() and 0 not in piece:
                return piece
            self.encoding = self.encoding or _detect(piece + following[:_EVIDENCE_BYTES])
            self._decoder = codecs.getincrementaldecoder(self.encoding)()
        return self._decoder.decode(piece, final=not following).removeprefix("\ufeff").encode()


def ascii_length(data: bytes) -> int:
    """Count the bytes before the first zero or non-ASCII one."""
    return next(_PLAIN_ASCII.finditer(data)).end()


def _detect(data: bytes) -> str:
    chardet = lazy.module("chardet")  # it takes a tenth of a second, which an ASCII file need not pay

    start, width = ascii_length(data), 4 if b"\0\0" in data[:4] else 2  # so that no wide character is cut
    first = start - start % width
    # Control characters (Hive separates fields with Ctrl-A), or a header such as "ID3", would look like a binary file.
    context = data[:first].translate(_CONTROLS_TO_TABS).lower()
    # In UTF-16, Hindi or a run of dashes has the bytes of plain ASCII, among which the zeros would pass for separators.
    units = (data[at : at + width] for at in range(first, start + _EVIDENCE_BYTES, width))
    sample = context + b"".join(unit for unit in units if ascii_length(unit) < len(unit)).replace(b"\x01", b"\t")
    found = chardet.detect(sample, include_encodings=ENCODINGS, max_bytes=len(sample), compat_names=False)
    if (encoding := found["encoding"]) is None:
        raise UnicodeDecodeError("text", data, start, start + 1, "no encoding fits")
    return str(encoding)
