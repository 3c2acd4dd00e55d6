"""Reads CSV, TSV and their relatives.

Arrow parses each block in which every line is one row. It does not report lines, so a block with blank lines, values of
several lines or a fault goes through the `csv` module, which does.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embedrock.data.chunks import Cells, Chunk, to_mask
from embedrock.data.layout import Record, find_layout, split_records
from embedrock.data.messages import Warn, plural
from embedrock.data.text import MAX_LINE_BYTES, Block
from embedrock.errors import InvalidArgumentError


class DelimitedReader:
    omits_missing = False

    def __init__(self, first: Block, rest: Iterator[Block], path: str, expected: Collection[str], warn: Warn) -> None:
        self._path, self._warn = path, warn
        self._layout = layout = find_layout(first.data, path, expected)
        self.names = layout.names
        written = _as_headings(Cells.of(pa.array(layout.header, pa.string())).texts()).to_pylist()
        self._headings = {name: heading for name, heading in zip(self.names, written, strict=False) if heading}
        if layout.title_lines:
            warn(f"{path}: skipped {plural(layout.title_lines, 'line')} of text above the table.")
        if layout.short_header:
            warn(f"{path}: the header has one field fewer than the rows, so the first column is read as row names.")
        body = first.data.split(b"\n", layout.body_start)[-1]
        self._blocks = itertools.chain([Block(body, first.first_line + layout.body_start)], rest)
        self._spaced_quote = re.compile(b'(?:^|[\n%b]) +"' % re.escape(layout.separator.encode()))

    def chunks(self) -> Iterator[Chunk]:
        unfinished = None  # a row whose quotes are still open at the end of a block
        for block in self._blocks:
            if unfinished:
                block = Block(unfinished.data + block.data, unfinished.first_line)
            if (columns := self._parse_regular(block)) is not None:
                places, unfinished = block.first_line + np.arange(len(columns[0])), None
            else:
                columns, places, unfinished = self._parse_irregular(block)
            if unfinished and len(unfinished.data) > MAX_LINE_BYTES:
                break
            cells = {name: Cells.of(column) for name, column in zip(self.names, columns, strict=False)}
            yield self._without_headers(Chunk(self._path, "line", places, cells))
        if unfinished:
            raise InvalidArgumentError(f"{self._path}, line {unfinished.first_line}: a quote opens and never closes.")

    def _parse_regular(self, block: Block) -> list[pa.Array] | None:
        data, layout = block.data, self._layout
        if b'"' in data and b' "' in data and self._spaced_quote.search(data):
            return None  # Arrow would take that quote for text
        names = [str(position) for position in range(layout.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string())), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != block.lines or (layout.separator == " " and b"  " in data):
            return None
        columns = [column.combine_chunks() for column in table.columns]
        ends_inside_quotes = columns[-1][-1].as_py().endswith("\n")
        overflows = any(extra.dictionary.to_pylist() != [""] for extra in columns[len(self.names) :])
        return None if ends_inside_quotes or overflows else columns

    def _parse_irregular(self, block: Block) -> tuple[list[pa.Array], np.ndarray, Block | None]:
        width, separator = len(self.names), self._layout.separator
        # The split leaves one blank line at the end, which an open quote swallows.
        lines = [line + "\n" for line in block.data.decode().split("\n")]
        *records, last = split_records(lines, separator)
        rows, places = [], []
        for record in records:
            fields, line = record.fields, block.first_line + record.start
            if record.end - record.start > 1:
                self._check_quotes(lines[record.start : record.end], line)
            if len(fields) != width:
                if width > 1 and not record.filled:
                    continue
                fields = self._fit(record, line)
            rows.append(fields)
            places.append(line)
        cells = pa.array(list(itertools.chain.from_iterable(rows)), pa.string())
        columns = [cells.take(np.arange(position, len(cells), width)) for position in range(width)]
        open_row = "".join(lines[last.start : -1]).encode()
        return columns, np.array(places, np.int64), Block(open_row, block.first_line + last.start) if open_row else None

    def _fit(self, record: Record, line: int) -> list[str]:
        """The row without empty fields past the last column. With one column, a blank line is a missing value."""
        fields, width = record.fields or [""], len(self.names)
        if self._layout.short_header and fields == self._layout.header[1:]:
            return self._layout.header  # a repeat, which `_without_headers` takes out
        if len(fields) < width or any(field.strip() for field in fields[width:]):
            raise InvalidArgumentError(
                f"{self._path}, line {line}: {plural(len(fields), 'field')} where {width} were expected. "
                + ("The row is cut short." if len(fields) < width else "A value that holds the separator needs quotes.")
            )
        return fields[:width]

    def _check_quotes(self, lines: list[str], line: int) -> None:
        """A value of several lines must not come from a stray quote, which would swallow the rows after it."""
        separator = self._layout.separator
        where = f"{self._path}, line {line}: a quote opens and runs to line {line + len(lines) - 1}"
        try:
            list(split_records((re.sub('" +', '"', text) for text in lines), separator, strict=True))
        except csv.Error as error:
            raise InvalidArgumentError(f"{where}, where text follows it. Close the quote, or remove it.") from error
        if len(self.names) > 1 and all(text.count(separator) == len(self.names) - 1 for text in lines):
            self._warn(f"{where}. These lines are read as one row, though each looks like a row of its own.")

    def _without_headers(self, chunk: Chunk) -> Chunk:
        """Files that were joined end to end repeat their header."""
        if not self._headings or len(self.names) == 1:
            return chunk
        repeats = np.ones(len(chunk), bool)
        for name, heading in reversed(self._headings.items()):
            cells = chunk.columns[name]
            repeats &= to_mask(pc.equal(_as_headings(cells.values), heading))[cells.codes]
            if not repeats.any():
                return chunk
        self._warn(f"{self._path}, line {chunk.places[repeats.argmax()]}: skipped a repeat of the header.")
        return chunk.take(np.flatnonzero(~repeats))


def _as_headings(texts: pa.StringArray) -> pa.StringArray:
    return pc.utf8_lower(pc.utf8_ltrim(texts, "\ufeff# "))
