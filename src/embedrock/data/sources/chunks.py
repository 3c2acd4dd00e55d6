"""Defines what passes between a reader and the rest: a `Selection` of columns goes in, and `Chunk`s come out."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.messages import Warn, quote
from embedrock.data.sources.lines import Span
from embedrock.data.sources.options import FileOptions
from embedrock.data.sources.text import ITEM_END, TextColumn, is_list, to_mask


@dataclass(frozen=True)
class Chunk:
    """Holds consecutive rows of one file or table, with the place of each row for error messages."""

    path: str
    unit: str  # what `places` counts, from 1: "line" or "row"
    places: np.ndarray
    columns: dict[str, pa.Array]  # text is as it was written, and other types are kept
    decimal: str | None = None  # the decimal mark where it is known, or `decimal_marks.ASK`
    date_order: str | None = None  # if the user has given it
    copied: Sequence[pa.Array] = ()  # see `Selection`

    def __len__(self) -> int:
        return len(self.places)

    def without(self, rows: np.ndarray) -> "Chunk":
        kept = np.delete(np.arange(len(self)), rows)
        return replace(self, places=self.places[kept], columns={n: x.take(kept) for n, x in self.columns.items()})

    def compact(self) -> "Chunk":
        """Copy any column that is a slice, which would be pickled with its whole."""

        def compact(column: pa.Array) -> pa.Array:
            return column if column.get_total_buffer_size() < 1.1 * column.nbytes else pa.concat_arrays([column])

        columns = {name: compact(column) for name, column in self.columns.items()}
        return replace(self, columns=columns, copied=[*map(compact, self.copied)])

    def text(self, name: str) -> TextColumn:
        return TextColumn.of(self.columns[name])

    def rows_where(self, names: Iterable[str], test: Callable[[str, pa.Array], np.ndarray]) -> np.ndarray:
        """Return the rows that pass `test` in all these columns. Usually the first column rules them all out."""
        rows = np.arange(len(self))
        for name in names:
            column = self.columns[name]
            if not len(rows := rows[test(name, column if len(rows) == len(self) else column.take(rows))]):
                break
        return rows

    def blank_rows(self) -> np.ndarray:
        return self.rows_where(self.columns, lambda _, column: is_missing(column))

    def where(self, row: int | np.integer) -> str:
        return f"{self.path}, {self.unit} {self.places[row]}"

    def find(self, name: str, rows: np.ndarray) -> str | None:
        """Describe the place of the first row in the mask `rows`, and its value in a column. None if there is none."""
        return self.describe(name, rows.argmax()) if rows.any() else None

    def describe(self, name: str, row: int | np.integer) -> str:
        value = TextColumn.of(self.columns[name].slice(row, 1)).values[0].as_py()
        shown = "no value" if value is None else quote(value.rstrip(ITEM_END).replace(ITEM_END, "|"))
        return f"{self.where(row)}: column {quote(name)} has {shown}"


def is_missing(column: pa.Array) -> np.ndarray:
    """Return a mask of the rows that have no value. NaN, an empty list and words such as `NA` are no value."""
    if is_list(column.type):
        return ~to_mask(pc.greater(pc.list_value_length(column), 0))
    if pa.types.is_primitive(column.type):
        return to_mask(column.is_null(nan_is_null=True))
    text = TextColumn.of(column)
    return text.missing.take(text.codes)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Names the columns to read, with what a reader must know of the model to find them."""

    names: Sequence[str] | None = None  # None for every column, as training reads them
    skipped: Collection[str] = ()  # of every column, those that are not read, and come back empty
    copied: Sequence[str] = ()  # more columns, which only pass through. One may be a column of `names` too
    label: str | None = None  # even if it is not read, it helps to find the header and to tell blank rows from examples
    trained: Collection[str] = ()  # all the columns of the training data, used or not
    order: Sequence[str] = ()  # the same in their order there, if it is known
    decimal: str | None = None  # for data that does not show its own decimal mark
    names_new: bool = False  # whether to warn of the columns that are not among `trained`


@dataclass(frozen=True)
class Request:
    """Holds all that a reader is told."""

    path: str  # names the data in messages
    selection: Selection
    expected: Sequence[str]  # the names that it should hold, as far as they are known
    options: FileOptions
    warn: Warn
    span: Span = Span()  # noqa: RUF009
    """Whose rows it reads. It learns their form from the start of the file, wherever this begins."""


class Reader(Protocol):
    """Reads one file or table, under its own column names."""

    names: list[str]
    omits_missing: bool  # if so, a column that is never mentioned is empty rather than absent
    pads: bool  # whether a row without values may be mere padding, as in a spreadsheet

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Yield the rows in order, with at least these columns."""
