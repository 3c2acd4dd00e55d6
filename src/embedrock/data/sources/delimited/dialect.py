"""Infers the separator and the header of a delimited file from its first lines."""

import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from embedrock.data.sources.chunks import Request
from embedrock.data.sources.lines import MAX_LINE_BYTES, LineBlock
from embedrock.data.sources.names import (
    CRITEO_CATEGORIES,
    CRITEO_NUMBERS,
    ROW_NAMES,
    check_distinct,
    check_width,
    fold,
    numbered_names,
)
from embedrock.errors import InvalidArgumentError

_SEPARATORS = "\t;,|\x01"  # a tie goes to the earlier: commas and bars also occur inside values
_LINES_SEEN = 200
_CHARACTERS_SEEN = 1 << 20
_ENOUGH_ROW_NAMES = 10  # fewer distinct first fields, without quotes, could be chance
NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")
_SPARSE_FORMATS = {
    "LibSVM": re.compile(r"[-+\d.,]+([ \t]+qid:\d+)?([ \t]+\d+(:\d+)?:[-+\d.eE]+)+\s*(#.*)?$"),
    "Vowpal Wabbit": re.compile(r"([-+\d.]+ [^|,\t]*\|([^|\s,]+ [^|\s]| [^|\s]+( [^|\s]|:\S+$)))|\| ?\S+ [^|\s]"),
}


@dataclass(frozen=True)
class Dialect:
    """How a delimited file separates its fields, and where its header and data start."""

    separator: str
    names: list[str]
    width: int  # fields in a row: more than `names` if rows end with a separator
    title_lines: int  # lines of text above the header
    body_start: int  # lines before the first row of data
    header: list[str]  # as it was written; empty if there is none
    short_header: bool = False  # the file has no heading for its row names, so `header` starts with one of ours


@dataclass(frozen=True)
class ParsedRow:
    """The fields of one row, which covers `lines[start:end]`."""

    fields: list[str]
    start: int
    end: int
    padded: bool = False  # a first field was added, for the row names

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


def split_rows(
    lines: Iterable[str], separator: str, *, strict: bool = False, keep_empty: bool = False
) -> Iterator[ParsedRow]:
    if csv.field_size_limit() < 2 * MAX_LINE_BYTES:
        csv.field_size_limit(2 * MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 0
    for fields in reader:
        if fields or keep_empty:
            yield ParsedRow(fields, start, reader.line_num)
        start = reader.line_num


def find_dialect(block: LineBlock, request: Request) -> Dialect:
    """Infer the dialect from a file's start. The header is the row with the expected names, or the first full one."""
    lines, path, options = _first_lines(block.data), request.path, request.options
    expected = () if options.header is False else request.expected
    declared = re.fullmatch(r'"?sep=([^"\w\n])"?\s*', lines[0])  # Excel's way to name the separator
    if declared:
        lines[0] = "\n"
    given = options.separator or (declared and declared[1])
    separator, rows = _split(lines, given) if given else _split_best(lines, expected)
    if not rows:
        raise InvalidArgumentError(f"{path} is empty.")
    if not given:
        _check_is_delimited([lines[row.start] for row in rows], separator, path)
    widest = max(rows, key=lambda row: len(row.fields))
    check_width(len(widest.fields), f"{path}, line {block.first_line + widest.start}")
    width = _usual_width(rows)[0]

    header = _find_named(rows, expected)
    if header is None:
        used = max(_used_width(row) for row in rows if len(row.fields) == width)
        full = (r for r in rows if len(r.fields) >= used and 2 * r.filled > used and not _is_comment(r, rows))
        header, trained = next(full, rows[0]), set(request.selection.trained)
        is_known = options.header is False or (trained and trained == set(numbered_names(len(trained))))
        is_data = _criteo_names([header]) or _is_data(header, [r for r in rows if r.start > header.start])
        if not options.header and (is_known or is_data):
            is_wordy = header.filled == width and not any(map(NUMBER.fullmatch, header.fields))
            if options.header is None and is_wordy and not is_data:
                line = block.first_line + header.start
                request.warn(f"{path}, line {line}: this is read as a row, since the training file had no header.")
            above = itertools.takewhile(lambda r: r is not header and _is_title(r, width), rows)
            titles = [r for r in above if not is_known or len(r.fields) != width]
            names = _positional_names([r for r in rows if len(r.fields) == width], request)
            body_start = titles[-1].end if titles else 1 if declared else 0
            return Dialect(separator, names, width, len(titles), body_start, [])

    where = f"{path}, line {block.first_line + header.start}"
    if header.fields[-1].endswith("\n") and header.end == len(lines):
        raise InvalidArgumentError(f"{where}: a quote opens and never closes.")
    body = [row for row in rows if row.start >= header.start and len(row.fields) == len(header.fields)]
    fields = header.fields[: max(map(_used_width, body))]
    names = _names_in(fields)
    check_distinct(names, where)
    return Dialect(separator, names, max(width, len(names)), rows.index(header), header.end, fields, header.padded)


def _names_in(header: list[str]) -> list[str]:
    unnamed = [ROW_NAMES, *numbered_names(len(header))[1:]]
    names = [" ".join(field.split()) or default for field, default in zip(header, unnamed, strict=True)]
    names[0] = names[0].lstrip("# ") or names[0]  # NumPy writes a header as a comment
    return names


def _positional_names(rows: list[ParsedRow], request: Request) -> list[str]:
    """Name the columns of a file without a header. If the user says that it has none, they are those of training."""
    width, order = len(rows[0].fields), list(request.selection.order)
    if request.options.header is False and order != numbered_names(len(order)):
        for names in (order, [name for name in order if name != request.selection.label]):
            if len(names) == width:
                return names
    return _criteo_names(rows) or numbered_names(width)


def _first_lines(data: bytes) -> list[str]:
    """Return the first lines. If they end with a separator, add one that does not: their last column may be empty."""
    end = data.find(b"\n", _CHARACTERS_SEEN) + 1 or len(data)
    *lines, rest = data[:end].decode().split("\n", _LINES_SEEN)
    last = lines[-1][-1:] if lines else ""
    if last and last in _SEPARATORS and (later := re.search(rf"[^{last}\n]\n", rest)):
        line = rest[rest.rfind("\n", 0, later.start()) + 1 : later.end() - 1]
        if line.count('"') % 2 == 0:
            lines.append(line)
    return [line + "\n" for line in lines]


def _check_is_delimited(lines: list[str], separator: str, path: str) -> None:
    """Refuse text that would split into meaningless fields: sparse formats, and separators of several characters."""
    starts = [line[:1000].rpartition(" ")[0] if line[1000:] else line for line in lines]
    starts = [start for start in starts if not start.startswith("#") and not NUMBER.fullmatch(start.strip())] or starts
    for name, pattern in _SPARSE_FORMATS.items():
        if pattern.match(starts[0]) and sum(bool(pattern.match(start)) for start in starts) > 0.9 * len(starts):
            raise InvalidArgumentError(
                f"{path} has the lines of {name}, which are not read. Save it as a table with a column for each "
                "feature or, if it is one, pass --separator."
            )
    if found := re.search(r"[:|~^#@!*%&$;<>]{2,}", lines[0]):
        run = found[0]
        is_regular = len(lines) > 1 and all(line.count(run) == lines[0].count(run) for line in lines)
        if is_regular and set(run) != {separator} and separator not in lines[0].replace(run, "").replace(" ", ""):
            raise InvalidArgumentError(
                f"{path} separates its fields with {run!r}, but a separator is one character. Replace it with a tab."
            )


def _split(lines: list[str], separator: str) -> tuple[str, list[ParsedRow]]:
    rows = [row for row in split_rows(lines, separator) if row.filled]
    return separator, _pad_short_header(rows, lines, separator)


def _split_best(lines: list[str], expected: Collection[str]) -> tuple[str, list[ParsedRow]]:
    """Split by the separator that reveals the expected names, or else that makes the most rows equally wide."""

    def merit(candidate: tuple[str, list[ParsedRow]]) -> tuple[bool, int, int]:
        rows = candidate[1]
        width, regular = _usual_width(rows)
        header = _find_named(rows, expected)
        named = header is not None and (len(header.fields) > 1) == (width > 1)
        return named, regular if width > 1 else 0, width

    best = max((_split(lines, separator) for separator in _SEPARATORS), key=merit)
    named, regular, _ = merit(best)
    if regular < len(best[1]):  # spaces are the last resort, because they occur inside so many values
        lines = [line.strip(" \n") + "\n" for line in lines]
        spaced = _split(lines, " ")
        spaced_named, spaced_regular, _ = merit(spaced)
        if spaced_named >= named and spaced_regular == len(spaced[1]) > max(regular, 1):
            return spaced
    return best


def _pad_short_header(rows: list[ParsedRow], lines: list[str], separator: str) -> list[ParsedRow]:
    """Add a heading for row names if the header lacks one, as it does in the output of R's `write.table`.

    A stray separator also makes a row too wide. So row names must all differ, and be either quoted or many.
    """
    width = _usual_width(rows)[0]
    body = [row for row in rows if len(row.fields) == width]
    if not body or body[0] is rows[0]:
        return rows
    position = rows.index(body[0]) - 1
    header = rows[position]
    is_short = header.filled == len(header.fields) == width - 1
    if not is_short or header.fields[0].startswith("#") or _is_data(header, []) or not _is_data(body[0], body[1:]):
        return rows
    are_quoted = all(lines[row.start].startswith(f'"{row.fields[0]}"{separator}') for row in body)
    if max(map(_used_width, body)) == width:
        are_names = are_quoted or (len(body) >= _ENOUGH_ROW_NAMES and width > 2)
    else:  # the last field may be a separator that ends each row, but only R would then quote numbers
        are_names = are_quoted and all(row.fields[0].isdigit() for row in body) and not _quotes_all(lines, body)
    if not are_names or len({row.fields[0] for row in body}) < len(body):
        return rows
    padded = dataclasses.replace(header, fields=[ROW_NAMES, *header.fields], padded=True)
    return [*rows[:position], padded, *rows[position + 1 :]]


def _quotes_all(lines: list[str], rows: list[ParsedRow]) -> bool:
    """Tell whether every value is in quotes, even a number after the first field."""
    has_numbers = any(NUMBER.fullmatch(field) for field in rows[0].fields[1:])
    return has_numbers and all(lines[row.start].count('"') >= 2 * row.filled for row in rows)


def _usual_width(rows: list[ParsedRow]) -> tuple[int, int]:
    """Return the commonest number of fields, and how many rows have it."""
    widths = Counter(len(row.fields) for row in rows)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _used_width(row: ParsedRow) -> int:
    """Count a row's fields up to the last one that is not empty."""
    return max(position for position, field in enumerate(row.fields, 1) if field.strip())


def _find_named(rows: list[ParsedRow], expected: Collection[str]) -> ParsedRow | None:
    """Return the first well-filled row that holds more than half of the expected names, if any."""
    names = set(map(fold, expected))
    if not names:
        return None
    matches = [r for r in rows if 2 * len(names.intersection(map(fold, r.fields[:20_000]))) > len(names)]
    fullest = max((row.filled for row in matches), default=0)
    return next((row for row in matches if 2 * row.filled > fullest), None)  # a title may name the label too


def _is_title(row: ParsedRow, width: int) -> bool:
    """Tell whether a line at the top of a file without a header is a title, rather than a sparse or short row."""
    first, *rest = (field.strip() for field in row.fields)
    return first.startswith("#") or not (NUMBER.fullmatch(first) or (len(row.fields) == width and any(rest)))


def _is_comment(row: ParsedRow, rows: list[ParsedRow]) -> bool:
    """Tell whether a line that starts with `#` is a comment above the header, rather than the header itself."""
    if not row.fields[0].startswith("#"):
        return False
    below = rows[rows.index(row) + 1 :]
    return bool(below) and not _is_data(below[0], below[1:])


def _is_data(first: ParsedRow, below: list[ParsedRow]) -> bool:
    """Tell whether a row resembles the data below it, rather than a header."""
    fields = [field.strip() for field in first.fields]
    if len(fields) > 2 and fields == [str(position) for position in range(len(fields))]:
        return False  # pandas numbers the columns that have no names
    rows = [[field.strip() for field in row.fields] for row in below if len(row.fields) == len(fields)]
    columns = list(zip(*(row for row in rows if row != fields), strict=True))
    if any(NUMBER.fullmatch(field) for field in fields):
        words_over_numbers = [
            field[:1].isalpha() and fold(field) not in ("na", "n/a", "nan", "null", "none")
            for field, column in zip(fields, columns, strict=False)
            if _all_numbers(column)
        ]
        return len(rows) < 5 or 2 * sum(words_over_numbers) <= len(words_over_numbers)
    return 2 * sum(field in column for field, column in zip(fields, columns, strict=False)) > len(fields)


def _all_numbers(column: Iterable[str]) -> bool:
    matches = [NUMBER.fullmatch(field) for field in column if field]
    return bool(matches) and all(matches)


def _criteo_names(rows: list[ParsedRow]) -> list[str] | None:
    """Return Criteo's column names if the rows have its layout, with or without the label and a last separator."""

    def are_hashes(start: int, stop: int) -> bool:
        cells = [field.strip() for row in rows for field in row.fields[start:stop] if field.strip()]
        return 2 * sum(bool(re.fullmatch("[0-9a-f]{8}", cell)) for cell in cells) > len(cells)

    for names in (["label", *CRITEO_NUMBERS, *CRITEO_CATEGORIES], [*CRITEO_NUMBERS, *CRITEO_CATEGORIES]):
        end, start = len(names), len(names) - len(CRITEO_CATEGORIES)
        fits = all(len(row.fields) in (end, end + 1) and _used_width(row) <= end for row in rows)
        if fits and are_hashes(start, end) and not are_hashes(start - 1, start):
            return names
    return None
