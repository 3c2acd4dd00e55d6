"""Works out from the first lines of a delimited file how its fields are separated and where its header is."""

import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from embedrock.data.names import (
    CRITEO_CATEGORIES,
    CRITEO_NUMBERS,
    ROW_NAMES,
    check_distinct,
    check_width,
    fold,
    numbered_names,
)
from embedrock.data.text import MAX_LINE_BYTES
from embedrock.errors import InvalidArgumentError

_SEPARATORS = "\t;,|\x01"  # a tie goes to the earlier: commas and bars also occur inside values
_LINES_SEEN = 200
_CHARACTERS_SEEN = 1 << 20
_ENOUGH_ROW_NAMES = 10  # fewer distinct first fields, without quotes, could be chance
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    width: int  # fields in a row: more than `names` if rows end with a separator
    title_lines: int  # lines of text above the header
    body_start: int  # lines before the first row of data
    header: list[str]  # as it was written; empty if there is none
    short_header: bool = False  # it was written without a field for the row names, which `header` has in front


@dataclass(frozen=True)
class Record:
    """The fields of one row, which covers `lines[start:end]`."""

    fields: list[str]
    start: int
    end: int
    padded: bool = False  # with a first field that the file does not have

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)


def split_records(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[Record]:
    if csv.field_size_limit() < 2 * MAX_LINE_BYTES:
        csv.field_size_limit(2 * MAX_LINE_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    start = 0
    for fields in reader:
        yield Record(fields, start, reader.line_num)
        start = reader.line_num


def find_layout(data: bytes, path: str, expected: Collection[str]) -> Layout:
    """`data` opens the file. The header is the first row with most `expected` names, or else the first full row."""
    lines = _first_lines(data)
    declared = re.fullmatch(r'"?sep=([^"\w\n])"?\s*', lines[0])  # Excel's way to name the separator
    if declared:
        lines[0] = "\n"
    separator, records = _split_best(lines, declared[1] if declared else _SEPARATORS, expected)
    if not records:
        raise InvalidArgumentError(f"{path} is empty.")
    widest = max(records, key=lambda record: len(record.fields))
    check_width(len(widest.fields), f"{path}, line {widest.start + 1}")
    width = _usual_width(records)[0]

    header = _find_named(records, expected)
    if header is None:
        used = max(_used_width(record) for record in records if len(record.fields) == width)
        full = (r for r in records if len(r.fields) >= used and 2 * r.filled > used and not _is_comment(r, records))
        header = next(full, records[0])
        if _criteo_names([header]) or _is_data(header, [r for r in records if r.start > header.start]):
            titles = list(itertools.takewhile(lambda r: r is not header and _is_title(r, width), records))
            names = _criteo_names([r for r in records if len(r.fields) == width]) or numbered_names(width)
            return Layout(separator, names, width, len(titles), titles[-1].end if titles else bool(declared), [])

    where = f"{path}, line {header.start + 1}"
    if header.fields[-1].endswith("\n") and header.end == len(lines):
        raise InvalidArgumentError(f"{where}: a quote opens and never closes.")
    body = [record for record in records if record.start >= header.start and len(record.fields) == len(header.fields)]
    fields = header.fields[: max(map(_used_width, body))]
    names = _names_in(fields)
    check_distinct(names, where)
    return Layout(separator, names, max(width, len(names)), records.index(header), header.end, fields, header.padded)


def _names_in(header: list[str]) -> list[str]:
    unnamed = [ROW_NAMES, *numbered_names(len(header))[1:]]
    names = [" ".join(field.split()) or default for field, default in zip(header, unnamed, strict=True)]
    names[0] = names[0].lstrip("# ") or names[0]  # NumPy writes a header as a comment
    return names


def _first_lines(data: bytes) -> list[str]:
    end = data.find(b"\n", _CHARACTERS_SEEN) + 1 or len(data)
    text = data[:end].decode()
    leading = len(text) - len(text.lstrip("\n"))
    return [line + "\n" for line in text.split("\n", leading + _LINES_SEEN)[:-1]]


def _split_best(lines: list[str], separators: str, expected: Collection[str]) -> tuple[str, list[Record]]:
    """The separator that reveals the expected names, or else the one under which most rows are equally wide."""

    def split(separator: str) -> tuple[str, list[Record]]:
        records = [record for record in split_records(lines, separator) if record.filled]
        return separator, _pad_short_header(records, lines, separator)

    def merit(candidate: tuple[str, list[Record]]) -> tuple[bool, int, int]:
        records = candidate[1]
        width, rows = _usual_width(records)
        header = _find_named(records, expected)
        named = header is not None and (len(header.fields) > 1) == (width > 1)
        return named, rows if width > 1 else 0, width

    best = max(map(split, separators), key=merit)
    named, rows, _ = merit(best)
    if rows < len(best[1]):  # spaces are the last resort, because they occur inside so many values
        lines = [line.strip(" \n") + "\n" for line in lines]
        spaced = split(" ")
        spaced_named, spaced_rows, _ = merit(spaced)
        if spaced_named >= named and spaced_rows == len(spaced[1]) > max(rows, 1):
            return spaced
    return best


def _pad_short_header(records: list[Record], lines: list[str], separator: str) -> list[Record]:
    """R's `write.table` starts each row with its name, and gives that column no field in the header.

    A stray separator also makes a row too wide. Row names are all different, and are quoted or else many.
    """
    width = _usual_width(records)[0]
    rows = [record for record in records if len(record.fields) == width]
    if not rows or rows[0] is records[0]:
        return records
    position = records.index(rows[0]) - 1
    header = records[position]
    is_short = header.filled == len(header.fields) == width - 1 and max(map(_used_width, rows)) == width
    if not is_short or header.fields[0].startswith("#") or _is_data(header, []) or not _is_data(rows[0], rows[1:]):
        return records
    are_quoted = all(lines[row.start].startswith(f'"{row.fields[0]}"{separator}') for row in rows)
    are_many = len(rows) >= _ENOUGH_ROW_NAMES and width > 2
    if len({row.fields[0] for row in rows}) < len(rows) or not (are_quoted or are_many):
        return records
    padded = dataclasses.replace(header, fields=[ROW_NAMES, *header.fields], padded=True)
    return [*records[:position], padded, *records[position + 1 :]]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """The commonest number of fields, and how many rows have it."""
    widths = Counter(len(record.fields) for record in records)
    return max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))


def _used_width(record: Record) -> int:
    return max(position for position, field in enumerate(record.fields, 1) if field.strip())


def _find_named(records: list[Record], expected: Collection[str]) -> Record | None:
    names = set(map(fold, expected))
    if not names:
        return None
    matches = [r for r in records if 2 * len(names.intersection(map(fold, r.fields[:20_000]))) > len(names)]
    fullest = max((record.filled for record in matches), default=0)
    return next((record for record in matches if 2 * record.filled > fullest), None)  # a title may name the label too


def _is_title(record: Record, width: int) -> bool:
    """Whether a line above a table without a header is not one of its rows, however sparse or short that may be."""
    first, *rest = (field.strip() for field in record.fields)
    return first.startswith("#") or not (_NUMBER.fullmatch(first) or (len(record.fields) == width and any(rest)))


def _is_comment(record: Record, records: list[Record]) -> bool:
    """Whether a line that starts with `#` stands above the header, and is not the header itself."""
    if not record.fields[0].startswith("#"):
        return False
    below = records[records.index(record) + 1 :]
    return bool(below) and not _is_data(below[0], below[1:])


def _is_data(first: Record, below: list[Record]) -> bool:
    fields = [field.strip() for field in first.fields]
    if len(fields) > 2 and fields == [str(position) for position in range(len(fields))]:
        return False  # pandas numbers the columns that have no names
    rows = [[field.strip() for field in row.fields] for row in below if len(row.fields) == len(fields)]
    columns = list(zip(*(row for row in rows if row != fields), strict=True))
    if any(_NUMBER.fullmatch(field) for field in fields):
        words_over_numbers = [
            field[:1].isalpha() and fold(field) not in ("na", "n/a", "nan", "null", "none")
            for field, column in zip(fields, columns, strict=False)
            if _all_numbers(column)
        ]
        return len(rows) < 5 or 2 * sum(words_over_numbers) <= len(words_over_numbers)
    return 2 * sum(field in column for field, column in zip(fields, columns, strict=False)) > len(fields)


def _all_numbers(column: Iterable[str]) -> bool:
    matches = [_NUMBER.fullmatch(field) for field in column if field]
    return bool(matches) and all(matches)


def _criteo_names(rows: list[Record]) -> list[str] | None:
    """Criteo's names if equally wide rows have its layout, with or without the label and a last separator."""

    def are_hashes(start: int, stop: int) -> bool:
        cells = [field.strip() for row in rows for field in row.fields[start:stop] if field.strip()]
        return 2 * sum(bool(re.fullmatch("[0-9a-f]{8}", cell)) for cell in cells) > len(cells)

    for names in (["label", *CRITEO_NUMBERS, *CRITEO_CATEGORIES], [*CRITEO_NUMBERS, *CRITEO_CATEGORIES]):
        end, start = len(names), len(names) - len(CRITEO_CATEGORIES)
        fits = all(len(row.fields) in (end, end + 1) and _used_width(row) <= end for row in rows)
        if fits and are_hashes(start, end) and not are_hashes(start - 1, start):
            return names
    return None
