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

from embedrock.data.messages import Warn, plural
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.delimited.dialect import ParsedRow, find_dialect, split_rows
from embedrock.data.sources.lines import MAX_LINE_BYTES, LineBlock
from embedrock.data.sources.text import TextColumn, to_mask
from embedrock.errors import InvalidArgumentError


class DelimitedSource:
    """Reads a delimited file, in the dialect that its first block shows."""

    omits_missing = False

    def __init__(
        self, first: LineBlock, rest: Iterator[LineBlock], path: str, expected: Collection[str], warn: Warn
    ) -> None:
        self.path, self._warn = path, warn
        self._dialect = dialect = find_dialect(first.data, path, expected)
        self.names = dialect.names
        written = _as_headings(TextColumn.of(pa.array(dialect.header, pa.string())).texts()).to_pylist()
        self._headings = {name: heading for name, heading in zip(self.names, written, strict=False) if heading}
        if dialect.title_lines:
            warn(f"{path}: skipped {plural(dialect.title_lines, 'line')} of text above the table.")
        if dialect.short_header:
            warn(f"{path}: the header has one field fewer than the rows, so the first column is read as row names.")
        body = first.data.split(b"\n", dialect.body_start)[-1]
        self._blocks = itertools.chain([LineBlock(body, first.first_line + dialect.body_start)], rest)
        self._spaced_quote = re.compile(b'(?:^|[\n%b]) +"' % re.escape(dialect.separator.encode()))

    def chunks(self) -> Iterator[Chunk]:
        unfinished = None  # a row whose quotes are still open at the end of a block
        for block in self._blocks:
            if unfinished:
                block = LineBlock(unfinished.data + block.data, unfinished.first_line)
            if (columns := self._parse_regular(block)) is not None:
                places, unfinished = block.first_line + np.arange(len(columns[0])), None
            else:
                columns, places, unfinished = self._parse_irregular(block)
            if unfinished and len(unfinished.data) > MAX_LINE_BYTES:
                break
            texts = {name: TextColumn.of(column) for name, column in zip(self.names, columns, strict=False)}
            yield self._without_headers(Chunk(self.path, "line", places, texts))
        if unfinished:
            raise InvalidArgumentError(f"{self.path}, line {unfinished.first_line}: a quote opens and never closes.")

    def _parse_regular(self, block: LineBlock) -> list[pa.Array] | None:
        """Parse a block with Arrow, or return None unless each of its lines is one well-formed row."""
        data, dialect = block.data, self._dialect
        if b'"' in data and b' "' in data and self._spaced_quote.search(data):
            return None  # Arrow would take that quote for text
        names = [str(position) for position in range(dialect.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string())), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != block.lines or (dialect.separator == " " and b"  " in data):
            return None
        columns = [column.combine_chunks() for column in table.columns]
        ends_inside_quotes = columns[-1][-1].as_py().endswith("\n")
        overflows = any(extra.dictionary.to_pylist() != [""] for extra in columns[len(self.names) :])
        return None if ends_inside_quotes or overflows else columns

    def _parse_irregular(self, block: LineBlock) -> tuple[list[pa.Array], np.ndarray, LineBlock | None]:
        """Parse a block with `csv`. Return the columns, each row's line, and a last row whose quote is still open."""
        width, separator = len(self.names), self._dialect.separator
        # The split leaves one blank line at the end, which an open quote swallows.
        lines = [line + "\n" for line in block.data.decode().split("\n")]
        *rows, last = split_rows(lines, separator)
        table, places = [], []
        for row in rows:
            fields, line = row.fields, block.first_line + row.start
            if row.end - row.start > 1:
                self._check_quotes(lines[row.start : row.end], line)
            if len(fields) != width:
                if width > 1 and not row.filled:
                    continue
                fields = self._fit(row, line)
            table.append(fields)
            places.append(line)
        cells = pa.array(list(itertools.chain.from_iterable(table)), pa.string())
        columns = [cells.take(np.arange(position, len(cells), width)) for position in range(width)]
        open_row = "".join(lines[last.start : -1]).encode()
        return (
            columns,
            np.array(places, np.int64),
            LineBlock(open_row, block.first_line + last.start) if open_row else None,
        )

    def _fit(self, row: ParsedRow, line: int) -> list[str]:
        """Drop empty fields past the last column, or refuse the row. With one column, a blank line is missing."""
        fields, width = row.fields or [""], len(self.names)
        if self._dialect.short_header and fields == self._dialect.header[1:]:
            return self._dialect.header  # a repeat, which `_without_headers` takes out
        if len(fields) < width or any(field.strip() for field in fields[width:]):
            raise InvalidArgumentError(
                f"{self.path}, line {line}: {plural(len(fields), 'field')} where {width} were expected. "
                + ("The row is cut short." if len(fields) < width else "A value that holds the separator needs quotes.")
            )
        return fields[:width]

    def _check_quotes(self, lines: list[str], line: int) -> None:
        """Check that a value of several lines is not due to a stray quote, which would swallow the next rows."""
        separator = self._dialect.separator
        where = f"{self.path}, line {line}: a quote opens and runs to line {line + len(lines) - 1}"
        try:
            list(split_rows((re.sub('" +', '"', text) for text in lines), separator, strict=True))
        except csv.Error as error:
            raise InvalidArgumentError(f"{where}, where text follows it. Close the quote, or remove it.") from error
        if len(self.names) > 1 and all(text.count(separator) == len(self.names) - 1 for text in lines):
            self._warn(f"{where}. These lines are read as one row, though each looks like a row of its own.")

    def _without_headers(self, chunk: Chunk) -> Chunk:
        """Drop repeats of the header, which come from joining files end to end."""
        if not self._headings or len(self.names) == 1:
            return chunk
        repeats = np.ones(len(chunk), bool)
        for name, heading in reversed(self._headings.items()):
            text = chunk.text(name)
            repeats &= to_mask(pc.equal(_as_headings(text.values), heading))[text.codes]
            if not repeats.any():
                return chunk
        self._warn(f"{chunk.where(repeats.argmax())}: skipped a repeat of the header.")
        return chunk.take(np.flatnonzero(~repeats))


def _as_headings(texts: pa.StringArray) -> pa.StringArray:
    return pc.utf8_lower(pc.utf8_ltrim(texts, "\ufeff# "))
