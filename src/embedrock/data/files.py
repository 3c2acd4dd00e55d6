"""Opens files of any supported format, and matches their columns by name."""

import contextlib
import dataclasses
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from embedrock.data import parquet
from embedrock.data.chunks import Chunk
from embedrock.data.delimited import DelimitedReader
from embedrock.data.json_lines import JsonLinesReader
from embedrock.data.messages import Warn, quote_all
from embedrock.data.names import match_names, numbered_names
from embedrock.data.numbers import find_decimal_mark
from embedrock.data.paths import Paths, expand
from embedrock.data.text import READ_ERRORS, decompressed, read_blocks
from embedrock.errors import InvalidArgumentError


class Reader(Protocol):
    names: list[str]
    omits_missing: bool  # a column that the file never mentions is then merely empty

    def chunks(self) -> Iterator[Chunk]: ...


class Files:
    """The rows of some files, in order, read once. `advance` hears what share of them has been read."""

    def __init__(
        self, paths: Paths, *, warn: Warn, decimal: str | None = None, advance: Callable[[float], None] | None = None
    ) -> None:
        if decimal not in (None, ".", ","):
            raise InvalidArgumentError(f"--decimal is '.' or ',', not {decimal!r}.")
        self.paths = expand(paths, warn)
        self._warn, self.decimal, self._advance = warn, decimal, advance

    def __str__(self) -> str:
        return self.paths[0] + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")

    def read_all(self, label: str | None) -> Iterator[Chunk]:
        """Every column of the first file, from each file. `label`, if it is known, helps to find the header."""
        names: list[str] = []
        for index, path in enumerate(self.paths):
            with self._open(index, names or ([label] if label else [])) as (reader, chunks):
                names = names or list(reader.names)
                found = set(match_names(names, reader.names, path).values())
                if extra := [name for position, name in enumerate(reader.names) if position not in found]:
                    self._warn(f"{path}: ignored {quote_all(extra)}, which {self.paths[0]} does not have.")
                yield from self._select(reader, self._without_blank_rows(chunks), names, path)

    def read(self, names: Sequence[str], label: str, trained: Collection[str], decimal: str | None) -> Iterator[Chunk]:
        """The columns `names`, for a model that was `trained` on those. `decimal` serves where a file shows no mark.

        A row of empty cells is an example only in a file that has no labels.
        """
        for index, path in enumerate(self.paths):
            with self._open(index, names) as (reader, chunks):
                _check_positions(reader.names, trained, label, path)
                if (position := match_names([label, *names], reader.names, path).get(label)) is not None:
                    chunks = self._without_blank_rows(chunks, None if label in names else reader.names[position])
                yield from self._select(reader, chunks, names, path, decimal)

    def _select(
        self, reader: Reader, chunks: Iterator[Chunk], names: Sequence[str], path: str, fallback: str | None = None
    ) -> Iterator[Chunk]:
        found = match_names(names, reader.names, path)
        if absent := [name for name in names if name not in found]:
            if not (reader.omits_missing and found):
                raise InvalidArgumentError(
                    f"{path} has no column {quote_all(absent)}. It has {quote_all(reader.names)}."
                )
            self._warn(
                f"{path}: the start of the file has no {quote_all(absent)}; where absent, they count as missing."
            )
        own_names = {name: reader.names[found[name]] if name in found else name for name in names}
        decimal = self.decimal
        for index, chunk in enumerate(filter(len, chunks)):
            if index == 0:
                decimal = decimal or chunk.decimal or find_decimal_mark(chunk.columns.values()) or fallback
            columns = {name: chunk.columns[own] for name, own in own_names.items()}
            yield dataclasses.replace(chunk, columns=columns, decimal=decimal)

    def _without_blank_rows(self, chunks: Iterator[Chunk], label: str | None = None) -> Iterator[Chunk]:
        """With a `label`, rows are kept for as long as that column is empty: it is then a mere placeholder."""
        skipped, first = 0, ""
        for chunk in chunks:
            if label is not None and not chunk.columns[label].missing[chunk.columns[label].codes].all():
                label = None
            blank = np.full(len(chunk), label is None)
            for cells in chunk.columns.values():
                blank &= cells.missing[cells.codes]
                if not blank.any():
                    break
            else:
                first = first or f"{chunk.path}, {chunk.unit} {chunk.places[blank.argmax()]}"
                skipped += int(blank.sum())
                chunk = chunk.take(np.flatnonzero(~blank))
            yield chunk
        if skipped:
            self._warn(f"{first}: skipped a row with no values ({skipped:,} in all).")

    @contextlib.contextmanager
    def _open(self, index: int, expected: Collection[str]) -> Iterator[tuple[Reader, Iterator[Chunk]]]:
        path = self.paths[index]
        try:
            with open(path, "rb") as file, contextlib.ExitStack() as stack:
                reader = self._choose_reader(file, path, expected, stack)
                yield reader, self._with_progress(reader, file, index)
        except (*READ_ERRORS, pa.ArrowException) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else error
            raise InvalidArgumentError(f"{path} cannot be read: {cause}.") from error

    def _choose_reader(
        self, file: io.BufferedReader, path: str, expected: Collection[str], stack: contextlib.ExitStack
    ) -> Reader:
        stream = decompressed(file)
        if stream.peek(8).startswith(parquet.MAGIC + b"\x15"):  # the first byte of Thrift rules out a header "PAR1..."
            seekable: IO[bytes] = stream
            if stream is not file or not file.seekable():
                seekable = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(stream, seekable)
            return parquet.ParquetReader(seekable, path, self._warn)
        blocks = read_blocks(stream, path, self._warn)
        first = next((block for block in blocks if not block.data.isspace()), None)
        if first is None:
            raise InvalidArgumentError(f"{path} is empty.")
        opening = b"".join(first.data[:4096].split())
        is_json = opening.startswith((b'{"', b"{}", b"[{")) or ".jsonl" in Path(path).suffixes
        return (JsonLinesReader if is_json else DelimitedReader)(first, blocks, path, expected, self._warn)

    def _with_progress(self, reader: Reader, file: io.BufferedReader, index: int) -> Iterator[Chunk]:
        size = os.fstat(file.fileno()).st_size
        for chunk in reader.chunks():
            if self._advance and size and file.seekable():
                self._advance((index + file.tell() / size) / len(self.paths))
            yield chunk


def _check_positions(names: list[str], trained: Collection[str], label: str, path: str) -> None:
    """Without headers, a column more or less would shift the others into their neighbours' places."""
    expected = numbered_names(len(trained))
    fits = names == expected or [*names, label] == expected
    if not fits and names == numbered_names(len(names)) and set(trained) == set(expected):
        raise InvalidArgumentError(
            f"{path} has no header and {len(names)} columns, but the training file had {len(expected)}. "
            "Give it the same columns in the same order. To predict, the label's may be empty."
        )
