"""Defines how all data is read: a `Source` yields `Chunk`s that hold the columns in a `Selection`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.messages import quote
from embedrock.data.sources.text import TextColumn, is_list, to_mask
from embedrock.errors import InvalidArgumentError


@dataclass(frozen=True)
class Chunk:
    """Holds consecutive rows of one file, with the place of each row for error messages."""

    path: str
    unit: str  # what `places` counts, from 1: "line" or "row"
    places: np.ndarray
    columns: dict[str, TextColumn | pa.Array]  # numbers, booleans, times and lists keep their Arrow types
    decimal: str | None = None  # the decimal mark where it is known, or `decimal_marks.ASK`

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: np.ndarray) -> "Chunk":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, places=self.places[rows], columns=columns)

    def text(self, name: str) -> TextColumn:
        """Return a column as text. A typed column is converted on each call."""
        column = self.columns[name]
        try:
            return column if isinstance(column, TextColumn) else TextColumn.of(column)
        except pa.ArrowException as error:
            raise InvalidArgumentError(f"{self.path} cannot be read: {error}.") from error

    def missing(self, name: str) -> np.ndarray:
        """Return a mask of the rows that have no value in a column. NaN and an empty list are no value."""
        column = self.columns[name]
        if isinstance(column, TextColumn):
            return column.missing.take(column.codes)
        if is_list(column.type):
            return ~to_mask(pc.greater(pc.list_value_length(column), 0))
        return to_mask(column.is_null(nan_is_null=True))

    def where(self, row: int | np.integer) -> str:
        return f"{self.path}, {self.unit} {self.places[row]}"

    def find(self, name: str, rows: np.ndarray) -> str | None:
        """Describe the place of the first row in the mask `rows`, and its value in a column. None if there is none."""
        if not rows.any():
            return None
        text, row = self.text(name), rows.argmax()
        value = text.values[int(text.codes[row])].as_py()
        return f"{self.where(row)}: column {quote(name)} has {'no value' if value is None else quote(value)}"


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Names the columns to read, with what a source must know of the model to find them."""

    names: Sequence[str] | None = None  # None for every column, as training reads them
    label: str | None = None  # even if it is not read, it helps to find the header and to tell blank rows from examples
    trained: Collection[str] = ()  # all the columns of the training data, used or not
    decimal: str | None = None  # for data that does not show its own decimal mark


class Source(Protocol):
    """Provides rows of data, perhaps only once. `str(source)` names the data in messages."""

    paths: list[str]
    decimal: str | None  # the decimal mark, if the user has given it

    def chunks(self, columns: Selection) -> Iterator[Chunk]:
        """Yield the rows in order, under the names in `columns`. No chunk is empty."""
