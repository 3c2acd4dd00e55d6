"""Reads several files, in any mix of formats, as one table whose columns are matched by name."""

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from embedrock.data.messages import Advance, Warn, quote_all
from embedrock.data.sources import parquet
from embedrock.data.sources.chunks import Chunk, Selection
from embedrock.data.sources.decimal_marks import find_decimal_mark
from embedrock.data.sources.delimited.reader import DelimitedSource
from embedrock.data.sources.json_lines import JsonLinesSource
from embedrock.data.sources.lines import READ_ERRORS, decompressed, read_blocks
from embedrock.data.sources.names import match_names, numbered_names
from embedrock.errors import InvalidArgumentError


class FileSource(Protocol):
    """Reads one file of one format, under the file's own column names."""

    path: str
    names: list[str]
    omits_missing: bool  # if so, a column that the file never mentions is empty rather than absent

    def chunks(self) -> Iterator[Chunk]: ...


@dataclass
class Files:
    """Implements `Source` for a list of files."""

    paths: list[str]
    warn: Warn
    decimal: str | None
    advance: Advance | None

    def __str__(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    def chunks(self, columns: Selection) -> Iterator[Chunk]:
        names, label = columns.names or [], [columns.label] if columns.label else []
        for index, path in enumerate(self.paths):
            with _open(path, names or label, self.warn) as (file, source):
                chunks, size = source.chunks(), os.fstat(file.fileno()).st_size
                if columns.names is None:
                    names = names or source.names
                    self._warn_of_extra_columns(source, names)
                    chunks = self._without_blank_rows(chunks)
                else:
                    _check_positions(source, columns)
                    found = match_names([*label, *names], source.names, path)
                    if columns.label in found:  # without labels, a blank row is an example to predict for
                        optional = None if columns.label in names else source.names[found[columns.label]]
                        chunks = self._without_blank_rows(chunks, optional)
                for chunk in self._select(source, chunks, names, columns.decimal):
                    if self.advance and size and file.seekable():
                        self.advance((index + file.tell() / size) / len(self.paths))
                    yield chunk

    def _warn_of_extra_columns(self, source: FileSource, names: Sequence[str]) -> None:
        found = set(match_names(names, source.names, source.path).values())
        if extra := [name for position, name in enumerate(source.names) if position not in found]:
            self.warn(f"{source.path}: ignored {quote_all(extra)}, which {self.paths[0]} does not have.")

    def _select(
        self, source: FileSource, chunks: Iterator[Chunk], names: Sequence[str], default_decimal: str | None
    ) -> Iterator[Chunk]:
        """Keep the columns `names`, under those spellings, and give each chunk the file's decimal mark."""
        path, found = source.path, match_names(names, source.names, source.path)
        if absent := [name for name in names if name not in found]:
            if not (source.omits_missing and found):
                raise InvalidArgumentError(
                    f"{path} has no column {quote_all(absent)}. It has {quote_all(source.names)}."
                )
            self.warn(f"{path}: the start of the file has no {quote_all(absent)}; where absent, they count as missing.")
        own_names = {name: source.names[found[name]] if name in found else name for name in names}
        decimal = self.decimal
        for index, chunk in enumerate(filter(len, chunks)):
            if index == 0:
                decimal = decimal or chunk.decimal or find_decimal_mark(chunk) or default_decimal
            yield replace(chunk, columns={name: chunk.columns[own] for name, own in own_names.items()}, decimal=decimal)

    def _without_blank_rows(self, chunks: Iterator[Chunk], label: str | None = None) -> Iterator[Chunk]:
        """Drop the rows that have no values. With `label`, start only once that column has had a value."""
        skipped, first = 0, ""
        for chunk in chunks:
            if label is not None and not chunk.missing(label).all():
                label = None
            blank = np.full(len(chunk), label is None)
            for name in chunk.columns:
                blank &= chunk.missing(name)
                if not blank.any():
                    break
            else:
                first = first or chunk.where(blank.argmax())
                skipped += int(blank.sum())
                chunk = chunk.take(np.flatnonzero(~blank))
            yield chunk
        if skipped:
            self.warn(f"{first}: skipped a row with no values ({skipped:,} in all).")


@contextlib.contextmanager
def _open(path: str, expected: Collection[str], warn: Warn) -> Iterator[tuple[IO[bytes], FileSource]]:
    """Open a file in the format that its content shows. Any failure to read it raises `InvalidArgumentError`."""
    try:
        with open(path, "rb") as file:
            stream = decompressed(file)
            if not stream.peek(8).startswith(parquet.MAGIC):
                yield file, _text_source(stream, path, expected, warn)
            elif stream is file and file.seekable():
                yield file, parquet.ParquetSource(file, path, warn)
            else:
                with tempfile.TemporaryFile() as copy:  # Parquet is read from its end
                    shutil.copyfileobj(stream, copy)
                    yield file, parquet.ParquetSource(copy, path, warn)
    except (*READ_ERRORS, pa.ArrowException) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InvalidArgumentError(f"{path} cannot be read: {cause}.") from error


def _text_source(stream: io.BufferedReader, path: str, expected: Collection[str], warn: Warn) -> FileSource:
    blocks = read_blocks(stream, path, warn)
    first = next((block for block in blocks if not block.data.isspace()), None)
    if first is None:
        raise InvalidArgumentError(f"{path} is empty.")
    opening = b"".join(first.data[:4096].split())
    is_json = opening.startswith((b'{"', b"{}", b"[{")) or ".jsonl" in Path(path).suffixes
    return (JsonLinesSource if is_json else DelimitedSource)(first, blocks, path, expected, warn)


def _check_positions(source: FileSource, columns: Selection) -> None:
    """Refuse a file without a header if its width is not the training file's, since its columns would shift."""
    names, expected = source.names, numbered_names(len(columns.trained))
    fits = names == expected or [*names, columns.label] == expected
    if not fits and names == numbered_names(len(names)) and set(columns.trained) == set(expected):
        raise InvalidArgumentError(
            f"{source.path} has no header and {len(names)} columns, but the training file had {len(expected)}. "
            "Give it the same columns in the same order. To predict, the label's may be empty."
        )
