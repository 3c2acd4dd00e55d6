"""Defines the `Source`: any mix of files, or data in memory, read as one table whose columns are matched by name."""

import contextlib
import itertools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import pyarrow as pa

from embedrock.data.messages import Advance, Warn, once, quote, quote_all
from embedrock.data.sources.chunks import Chunk, Reader, Request, Selection, is_missing
from embedrock.data.sources.decimal_marks import find_decimal_mark
from embedrock.data.sources.files import File
from embedrock.data.sources.lines import READ_ERRORS, Span
from embedrock.data.sources.memory import InMemory
from embedrock.data.sources.names import match_names, numbered_names
from embedrock.data.sources.options import Data, FileOptions
from embedrock.data.sources.paths import expand
from embedrock.data.sources.shares import own_spans
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Exchange, gather, keeping_touch


class Part(Protocol):
    """One file, or one table in memory."""

    path: str  # names it in messages
    identity: Hashable  # equal for the same data
    is_repeatable: bool  # a pipe or a stream can be read only once

    def open(self, request: Request) -> AbstractContextManager[tuple[Reader, Callable[[Chunk], float]]]:
        """Return a reader, and a function that tells what share is read after a chunk."""


def open_source(
    data: Data,
    *,
    warn: Warn,
    options: FileOptions | None = None,
    advance: Advance = lambda share: None,
    exchange: Exchange = ALONE,
) -> "Source":
    """Check that `data` exists, and return its source. Nothing is read until its chunks are."""
    given = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | os.PathLike) for path in given):
        parts: list[Part] = [File(*found) for found in expand(given, warn)]
    else:
        parts = [InMemory(data)]
    return Source(parts, options or FileOptions(), once(warn), advance, exchange)


@dataclass(frozen=True)
class Source:
    parts: list[Part]
    options: FileOptions
    warn: Warn
    advance: Advance = lambda share: None
    exchange: Exchange = ALONE
    """The ranks that share the reading."""

    def __str__(self) -> str:
        return self.parts[0].path + (f" and {len(self.parts) - 1} more" if len(self.parts) > 1 else "")

    @property
    def paths(self) -> list[str]:
        return [part.path for part in self.parts]

    def chunks(self, selection: Selection) -> Iterator[Chunk]:
        """Yield this rank's rows in order, under the names in `selection`, or else the first part's.

        No chunk is empty. All ranks call this, and each hears the warnings of all.
        """
        exchange, warnings = self.exchange, list[str]()
        spans = dict.fromkeys(range(0 if exchange.rank else len(self.parts)), Span())
        if exchange.size == 1:
            yield from self._chunks(selection, spans)
            return
        files = [part for part in self.parts if isinstance(part, File) and part.is_repeatable]
        if len(files) == len(self.parts):  # or else the first rank reads it all
            with _reading(str(self)):
                spans = own_spans(files, self.options.encoding, exchange, warnings.append)
        own = replace(self, warn=warnings.append, advance=lambda share: self.advance(min(1, share * exchange.size)))
        yield from keeping_touch(exchange, own._chunks(selection, spans) if spans else ())  # noqa: SLF001
        for warning in itertools.chain(*gather(exchange, warnings)):
            self.warn(warning)

    def _chunks(self, selection: Selection, spans: Mapping[int, Span]) -> Iterator[Chunk]:
        names, label = selection.names or [], [selection.label] if selection.label else []
        for index in sorted({*spans} if names else {0, *spans}):
            part, span, head = self.parts[index], spans.get(index, Span()), None
            request = Request(part.path, selection, names or label, self.options, self.warn, span)
            if span.start:
                with _reading(part.path), part.open(replace(request, span=Span())) as (whole, _):
                    head = next(filter(len, whole.chunks(whole.names)), None) if whole.pads else None
            with _reading(part.path), part.open(request) as (reader, share):
                names = names or reader.names
                for chunk in self._read(reader, part.path, names, selection, head) if index in spans else ():
                    self.advance((index + share(chunk)) / len(self.parts))
                    yield chunk

    def _read(
        self, reader: Reader, path: str, names: Sequence[str], selection: Selection, head: Chunk | None
    ) -> Iterator[Chunk]:
        """Yield the columns `names`, under those spellings, with the part's decimal mark.

        The first chunk shows that, and whether there are labels. It is the `head`, if the reader starts after it.
        """
        skipped = {names[position] for position in match_names(selection.skipped, list(names), path).values()}
        label = [selection.label] if selection.names and selection.label else []
        found = {name: reader.names[at] for name, at in match_names([*label, *names], reader.names, path).items()}
        if selection.names is not None:
            _check_positions(reader, path, selection)
            known = (
                match_names([*selection.trained, *names], reader.names, path).values() if selection.names_new else ()
            )
            if known and (new := [name for at, name in enumerate(reader.names) if at not in known]):
                self.warn(f"{path}: ignored {quote_all(new)}, which the model that is continued does not have.")
        elif extra := [name for name in reader.names if name not in found.values()]:
            self.warn(f"{path}: ignored {quote_all(extra)}, which {self.parts[0].path} does not have.")
        if absent := [name for name in names if name not in found and name not in skipped]:
            if not (reader.omits_missing and len(absent) < len(names)):
                raise InvalidArgumentError(
                    f"{path} has no column {quote_all(absent)}. It has {quote_all(reader.names)}."
                )
            self.warn(f"{path}: the first rows have no {quote_all(absent)}; where absent, they count as missing.")

        own = {name: found.get(name, name) for name in names if name not in skipped}
        copied = [_resolve_copied(name, reader, path) for name in selection.copied]
        wanted = [*own.values(), *copied]
        if selection.names is None or selection.label in names:
            chunks = self._without_blank_rows(reader.chunks(wanted))
        elif reader.pads and selection.label in found:  # without labels, a blank row is an example to predict for
            chunks = reader.chunks([own_label := found[selection.label], *wanted])
            first = [*itertools.islice(filter(len, chunks), 1)]
            has_labels = any(not is_missing(x.columns[own_label]).all() for x in ([head] if head else first))
            chunks = itertools.chain(iter(first), chunks)
            chunks = self._without_blank_rows(chunks) if has_labels else chunks
        else:
            chunks = reader.chunks(wanted)
        decimal = self.options.decimal
        for index, chunk in enumerate(filter(len, chunks)):
            if index == 0:
                decimal = decimal or chunk.decimal or find_decimal_mark(head or chunk) or selection.decimal
            columns = {name: chunk.columns[own[name]] if name in own else pa.nulls(len(chunk)) for name in names}
            copies = [chunk.columns[name] for name in copied]
            yield Chunk(path, chunk.unit, chunk.places, columns, decimal, self.options.date_order, copies)

    def _without_blank_rows(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        skipped, first = 0, ""
        for chunk in chunks:
            if len(blank := chunk.blank_rows()):
                first, skipped = first or chunk.where(blank[0]), skipped + len(blank)
                chunk = chunk.without(blank)
            yield chunk
        if skipped:
            where = "all" if self.exchange.size == 1 else f"rank {self.exchange.rank}'s share"
            self.warn(f"{first}: skipped a row with no values ({skipped:,} in {where}).")


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (*READ_ERRORS, pa.ArrowException) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InvalidArgumentError(f"{path} cannot be read: {cause}.") from error


def _resolve_copied(name: str, reader: Reader, path: str) -> str:
    if not (found := match_names([name], reader.names, path)):
        raise InvalidArgumentError(f"--keep: {path} has no column {quote(name)}. It has {quote_all(reader.names)}.")
    return reader.names[found[name]]


def _check_positions(reader: Reader, path: str, selection: Selection) -> None:
    """Refuse a file without a header if its width is not the training file's, since its columns would shift."""
    names, expected = reader.names, numbered_names(len(selection.trained))
    fits = names == expected or [*names, selection.label] == expected
    if not fits and names == numbered_names(len(names)) and set(selection.trained) == set(expected):
        raise InvalidArgumentError(
            f"{path} has no header and {len(names)} columns, but the training file had {len(expected)}. "
            "Give it the same columns in the same order. To predict, the label's may be empty."
        )
