"""Reads CSV, TSV and their relatives.

Arrow parses each block in which every line is one row, or is empty. It does not report lines, so a block with values
of several lines or a fault goes through the `csv` module, which does.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embedrock.data.messages import plural
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.chunks import Chunk, Request
from embedrock.data.sources.delimited.dialect import NUMBER, ParsedRow, find_dialect, split_rows
from embedrock.data.sources.delimited.escapes import with_doubled_quotes
from embedrock.data.sources.lines import MAX_LINE_BYTES, LineBlock
from embedrock.data.sources.text import TextColumn, to_mask
from embedrock.errors import InvalidArgumentError

_CACHED_BYTES = 512 << 10  # Arrow is a fifth faster on pieces that stay in the cache while it converts them
_TOO_MANY_FOR_CHANCE = 4  # lines of one value that each have the fields of a row


class DelimitedReader:
    """Implements `Reader` for a delimited file, in the dialect that its first block shows."""

    omits_missing, pads = False, True

    def __init__(self, first: LineBlock, rest: Iterator[LineBlock], request: Request) -> None:
        self.path, self._warn, self._is_cut = request.path, request.warn, request.span.stop is not None
        blocks = with_doubled_quotes(itertools.chain([first], rest), request.options.separator)
        data = (first := next(blocks)).data.lstrip(b"\n")
        start = LineBlock.of(data, first.first_line + len(first.data) - len(data))
        self._dialect = dialect = find_dialect(start, request)
        self.names = dialect.names
        written = _as_headings(TextColumn.of(pa.array(dialect.header, pa.string())).texts()).to_pylist()
        self._headings = {name: heading for name, heading in zip(self.names, written, strict=False) if heading}
        if dialect.title_lines:
            self._warn(f"{self.path}: skipped {plural(dialect.title_lines, 'line')} of text above the table.")
        if dialect.short_header:
            self._warn(
                f"{self.path}: the header has one field fewer than the rows, so the first column is read as row names."
            )
        body = LineBlock.of(data.split(b"\n", dialect.body_start)[-1], start.first_line + dialect.body_start)
        self._blocks = (
            blocks if request.span.start else itertools.chain([body if dialect.body_start else first], blocks)
        )
        self._spaced_quote = re.compile(b'(?:^|[\n%b]) +"' % re.escape(dialect.separator.encode()))

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        def parse(job: tuple[int, LineBlock]) -> tuple[LineBlock, Chunk | None, np.ndarray | None]:
            index, block = job
            wanted = list(dict.fromkeys(names if index else self.names))  # any column may show the decimal mark
            chunk = self._parse_regular(block, wanted)
            if chunk is None and not block.has_quotes and b" \n" in block.data:  # perhaps lines of nothing but spaces
                chunk = self._parse_regular(block := replace(block, data=re.sub(rb"(?m)^ +$", b"", block.data)), wanted)
            if chunk and len(wanted) < len(self.names) and (len(self._repeats(chunk)) or len(chunk.blank_rows())):
                chunk = self._parse_regular(block, self.names)  # only the whole row can tell whether it is data
            return block, chunk, None if chunk is None else self._repeats(chunk)

        unfinished = None  # a row whose quotes are still open at the end of a block
        for block, chunk, repeats in map_ahead(parse, enumerate(self._blocks)):
            if unfinished or chunk is None or repeats is None:
                block = LineBlock.of(unfinished.data + block.data, unfinished.first_line) if unfinished else block
                chunk, unfinished = self._parse_irregular(block)
                repeats = self._repeats(chunk)
            if unfinished and len(unfinished.data) > MAX_LINE_BYTES:
                break
            if len(repeats):
                self._warn(f"{chunk.where(repeats[0])}: skipped a repeat of the header.")
            yield chunk.without(repeats) if len(repeats) else chunk
        if unfinished:
            how = "in this rank's share. If it closes later, split the file in several" if self._is_cut else ""
            raise InvalidArgumentError(
                f"{self.path}, line {unfinished.first_line}: a quote opens and never closes {how}".rstrip() + "."
            )

    def _parse_regular(self, block: LineBlock, names: list[str]) -> Chunk | None:
        """Parse some columns of a block with Arrow, or return None unless each of its lines is one well-formed row."""
        data, dialect = block.data, self._dialect
        has_quotes = block.has_quotes
        if has_quotes and b' "' in data and self._spaced_quote.search(data):
            return None  # Arrow would take that quote for text
        if not data or (dialect.separator == " " and b"  " in data):
            return None
        extras = [f"\0{position}" for position in range(len(self.names), dialect.width)]
        fields = self.names + extras
        read = list(dict.fromkeys([*names, *extras, *fields[-1:] * has_quotes]))
        for size in _CACHED_BYTES, len(data) + 1:  # a row must be shorter than a piece
            try:
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(data),
                    pyarrow.csv.ReadOptions(column_names=fields, block_size=size, use_threads=False),
                    pyarrow.csv.ParseOptions(delimiter=dialect.separator, ignore_empty_lines=len(fields) > 1),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(read, pa.string()), include_columns=read, check_utf8=False
                    ),
                ).combine_chunks()
                break
            except pa.ArrowInvalid:
                continue
        else:
            return None
        if not len(table):
            return Chunk(self.path, "line", np.arange(0), dict.fromkeys(names, pa.array([], pa.string())))
        places = block.first_line + np.arange(len(table)) if len(table) == block.lines else block.filled_lines()
        if len(places) != len(table) or any(pc.any(pc.not_equal(table[extra], "")).as_py() for extra in extras):
            return None
        if has_quotes and pc.any(pc.ends_with(table[fields[-1]], "\n")).as_py():
            return None  # a piece ends inside quotes
        return Chunk(self.path, "line", places, {name: table[name].chunk(0) for name in names})

    def _parse_irregular(self, block: LineBlock) -> tuple[Chunk, LineBlock | None]:
        """Parse a block with `csv`. Return its rows, and a last row whose quote is still open."""
        width, separator = len(self.names), self._dialect.separator
        lines = [line + "\n" for line in (block.data.decode() + ".").split("\n")]  # an open quote swallows the last
        *rows, last = split_rows(lines, separator, keep_empty=width == 1)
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
        columns = {name: cells.take(np.arange(at, len(cells), width)) for at, name in enumerate(self.names)}
        open_row = "".join(lines[last.start : -1]).encode()
        chunk = Chunk(self.path, "line", np.array(places, np.int64), columns)
        return chunk, LineBlock.of(open_row, block.first_line + last.start) if open_row else None

    def _fit(self, row: ParsedRow, line: int) -> list[str]:
        """Drop empty fields past the last column, or refuse the row. With one column, a blank line is missing."""
        fields, width = row.fields or [""], len(self.names)
        if self._dialect.short_header and fields == self._dialect.header[1:]:
            return self._dialect.header  # a repeat, which is taken out later
        if len(fields) < width or any(field.strip() for field in fields[width:]):
            cause = "The row is cut short." if len(fields) < width else "A value that holds the separator needs quotes."
            if len(fields) == self._dialect.width > width:
                cause += " If every row starts with a row name instead, give that column a heading."
            found = plural(len(fields), "field")
            raise InvalidArgumentError(f"{self.path}, line {line}: {found} where {width} were expected. {cause}")
        return fields[:width]

    def _check_quotes(self, lines: list[str], line: int) -> None:
        """Check that a value of several lines is not due to a stray quote, which would swallow the next rows."""
        separator = self._dialect.separator
        where = f"{self.path}, line {line}: a quote opens and runs to line {line + len(lines) - 1}"
        try:
            list(split_rows((re.sub('" +', '"', text) for text in lines), separator, strict=True))
        except csv.Error as error:
            raise InvalidArgumentError(f"{where}, where text follows it. Close the quote, or remove it.") from error
        width, rows = len(self.names), [text.rstrip("\n").split(separator) for text in lines if text.strip()]
        numeric = [at for at, field in enumerate(rows[0][:width]) if NUMBER.fullmatch(field)]
        whole = sum(
            len(row) >= width
            and not "".join(row[width:]).strip()
            and all(NUMBER.fullmatch(row[at] or "0") for at in numeric[:1])
            for row in rows
        )
        if width > 1 and whole > max(1, (0.5 if numeric or separator == "\t" else 0.9) * len(rows)):
            if separator == "\t" or whole >= _TOO_MANY_FOR_CHANCE:
                raise InvalidArgumentError(
                    f"{where}, over lines that look like rows of their own. Remove the quote, or quote the whole "
                    "value and double the quote inside it."
                )
            self._warn(f"{where}. These lines are read as one row, though each looks like a row of its own.")

    def _repeats(self, chunk: Chunk) -> np.ndarray:
        """Return the rows that repeat the header, which come from joining files end to end."""

        def is_heading(name: str, column: pa.Array) -> np.ndarray:
            text = TextColumn.of(column)
            return to_mask(pc.equal(_as_headings(text.values), self._headings[name])).take(text.codes)

        names = [name for name in chunk.columns if name in self._headings]
        return chunk.rows_where(names, is_heading) if names and len(self.names) > 1 else np.arange(0)


def _as_headings(texts: pa.StringArray) -> pa.StringArray:
    return pc.utf8_lower(pc.utf8_ltrim(texts, "\ufeff# "))
