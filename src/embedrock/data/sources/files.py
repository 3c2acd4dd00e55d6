"""Opens a file in the format that its content shows."""

import codecs
import contextlib
import enum
import functools
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from embedrock.data.sources.chunks import Chunk, Reader, Request
from embedrock.data.sources.columnar import FORMATS, PARQUET
from embedrock.data.sources.delimited.reader import DelimitedReader
from embedrock.data.sources.json_lines import JsonLinesReader
from embedrock.data.sources.lines import Span, decompressed, read_blocks
from embedrock.data.sources.names import match_names
from embedrock.data.sources.paths import STANDARD_INPUT, read_partition
from embedrock.errors import InvalidArgumentError

_REFUSED = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"(?s).{257}ustar {0,2}\0": "a tar archive. Unpack it",
    rb"7z\xbc\xaf|Rar!\x1a": "an archive. Unpack it",
    rb"FEA1\0": "a Feather file of version 1. Save it in version 2",
    rb"Obj\x01.{1,20}avro": "an Avro file. Save it as Parquet",
    rb"\s*\[\s*\{\s*\"": 'a JSON array. Save one object on each line, as pandas does with orient="records", lines=True',
}


class Cutting(enum.Enum):
    """Where a file can be divided among ranks."""

    LINES = enum.auto()
    ROWS = enum.auto()  # of delimited text, which may run over several lines
    ROW_GROUPS = enum.auto()


class File:
    """Implements `Part`. In training, the `depth` folders above it give columns; for a model, any folder may."""

    def __init__(self, path: str, depth: int) -> None:
        self._is_standard_input, self._depth = path == STANDARD_INPUT, depth
        self.path = "standard input" if self._is_standard_input else path
        self.identity: Hashable = os.path.realpath(path)
        self.is_repeatable = not self._is_standard_input and os.path.isfile(path)

    def cutting(self, encoding: str | None) -> Cutting | None:
        with open(self.path, "rb") as file:
            if decompressed(file) is not file:
                return None
            if re.match(PARQUET, start := file.peek()):
                return Cutting.ROW_GROUPS
        is_wide = 0 in start or not "x\n".encode(encoding or "ascii").endswith(b"x\n")  # as UTF-16 is
        if is_wide or any(re.match(magic, start) for magic in FORMATS):
            return None
        return Cutting.LINES if _is_json(start.removeprefix(codecs.BOM_UTF8), self.path) else Cutting.ROWS

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[tuple[Reader, Callable[[Chunk], float]]]:
        with contextlib.ExitStack() as stack:
            target = (sys.stdin.fileno() if sys.stdin else os.devnull) if self._is_standard_input else self.path
            file = stack.enter_context(open(target, "rb", closefd=isinstance(target, str)))
            stream, size = decompressed(file), os.fstat(file.fileno()).st_size if file.seekable() else 0
            start = stream.peek()
            for magic, kind in _REFUSED.items():
                if re.match(magic, start):
                    raise InvalidArgumentError(f"{self.path} is {kind}.")
            if columnar := next((opener for magic, opener in FORMATS.items() if re.match(magic, start)), None):
                whole: IO[bytes] = stream
                if stream is not file or not size:  # these formats are read from their end
                    shutil.copyfileobj(stream, whole := stack.enter_context(tempfile.TemporaryFile()))
                    whole.seek(0)
                reader: Reader = columnar(whole, request)
            else:
                reader = _text_reader(stream, request)
            lacks_some = len(match_names(request.expected, reader.names, self.path)) < len(request.expected)
            depth = None if lacks_some and request.selection.names and self.is_repeatable else self._depth
            if partition := read_partition(self.path, depth):
                reader = _Partitioned(reader, partition)
            # `file.tell` takes no lock, and would corrupt the position of a thread that is reading ahead.
            yield reader, lambda _: os.lseek(file.fileno(), 0, os.SEEK_CUR) / size if size else 0


def _text_reader(stream: io.BufferedReader, request: Request) -> Reader:
    read, span = (
        functools.partial(read_blocks, stream, request.path, request.options.encoding, request.warn),
        request.span,
    )
    blocks = read(Span() if span.start else span)
    first = next((block for block in blocks if not block.data.isspace()), None)
    if first is None:
        raise InvalidArgumentError(f"{request.path} is empty.")
    if span.start:
        stream.seek(span.start)
        blocks = read(span)
    return (JsonLinesReader if _is_json(first.data, request.path) else DelimitedReader)(first, blocks, request)


def _is_json(start: bytes, path: str) -> bool:
    opening = b"".join(start.lstrip()[:4096].split())
    return opening.startswith((b'{"', b"{}", b"[{")) or ".jsonl" in Path(path).suffixes


class _Partitioned:
    """Adds columns that have one value for the whole file. A column of the file's own takes precedence."""

    def __init__(self, reader: Reader, values: Mapping[str, str | None]) -> None:
        self._reader = reader
        self._values = {name: pa.scalar(x, pa.string()) for name, x in values.items() if name not in reader.names}
        self.names, self.omits_missing, self.pads = [*reader.names, *self._values], reader.omits_missing, reader.pads

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        own = [name for name in names if name not in self._values]
        for chunk in self._reader.chunks(own or self._reader.names[:1]):
            added = {name: pa.repeat(value, len(chunk)) for name, value in self._values.items()}
            yield replace(chunk, columns=chunk.columns | added)
