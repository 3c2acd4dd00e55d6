"""What every reader yields: runs of rows as text, each row with its place in its file."""

import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.errors import InvalidArgumentError

Warn = Callable[[str], None]

ITEM_END = "\x03"
"""Follows each item of a Parquet or JSON list, so that a list too is one piece of text."""

_MISSING = pa.array(
    ["", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "Null", "null", "None", "\\N"]
)
_NO_TEXT = pa.scalar(None, pa.string())


@dataclass(frozen=True)
class Cells:
    """One column of a chunk: row `i` holds `values[codes[i]]`. Work is done on the few values, not the many rows."""

    values: pa.StringArray  # trimmed; null where missing
    codes: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "Cells":
        """Tidy an array of strings, or a dictionary array of them without null indices."""
        if not pa.types.is_dictionary(texts.type):
            texts = pc.dictionary_encode(texts, null_encoding="encode")
        values = texts.dictionary
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = pc.utf8_normalize(values, "NFKC")  # one spelling for accents, odd spaces and wide digits
        values = pc.utf8_trim_whitespace(values)
        values = pc.if_else(pc.is_in(values, _MISSING), _NO_TEXT, values)
        return cls(values, texts.indices.to_numpy().astype(np.min_scalar_type(len(values))))

    @property
    def missing(self) -> np.ndarray:
        """Which of `values` are missing."""
        return to_mask(self.values.is_null()) if self.values.null_count else np.zeros(len(self.values), bool)

    def counts(self) -> np.ndarray:
        """How many rows hold each of `values`."""
        return np.bincount(self.codes, minlength=len(self.values))

    def take(self, rows: np.ndarray) -> "Cells":
        return Cells(self.values, self.codes.take(rows))

    def texts(self) -> pa.StringArray:
        return self.values.take(self.codes)


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    path: str
    unit: str  # what `places` counts, from 1: "line" or "row"
    places: np.ndarray
    columns: dict[str, Cells]
    decimal: str | None = None  # the file's decimal mark where it is known, or `numbers.ASK`

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: np.ndarray) -> "Chunk":
        columns = {name: cells.take(rows) for name, cells in self.columns.items()}
        return Chunk(self.path, self.unit, self.places[rows], columns, self.decimal)

    def find(self, name: str, marked: np.ndarray) -> str | None:
        """Describe the first row whose value in column `name` is marked; `marked` goes with that column's `values`."""
        cells = self.columns[name]
        if not marked.any() or not (rows := marked[cells.codes]).any():
            return None
        row = int(rows.argmax())
        value = cells.values[int(cells.codes[row])].as_py()
        content = "no value" if value is None else quote(value)
        return f"{self.path}, {self.unit} {self.places[row]}: column {quote(name)} has {content}"


def to_mask(flags: pa.BooleanArray) -> np.ndarray:
    """Arrow's booleans as NumPy's, with null as false."""
    return np.asarray((flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False))


def quote(text: str) -> str:
    """The user's text for a message: short, and with its control characters spelled out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def quote_all(texts: Iterable[str]) -> str:
    first, *_ = shown = [quote(text) for text in texts] or ["nothing"]
    return ", ".join(shown) if len(shown) <= 45 else f"{first} to {shown[-1]} ({len(shown):,} in all)"


def fold(name: str) -> str:
    """A column's name without what people vary: letter case, spaces against underscores, and a comment's `#`."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().lstrip("# ").replace("_", " ").split())


def match_names(wanted: Collection[str], present: list[str], path: str) -> dict[str, int]:
    """The position in `present` of each wanted name that is there. An exact spelling wins over a folded one."""
    exact = {name: position for position, name in enumerate(present)}
    folded: dict[str, list[int]] = {}
    taken = set(wanted)
    for position, name in enumerate(present):
        if name not in taken:
            folded.setdefault(fold(name), []).append(position)
    positions = {}
    for name in wanted:
        candidates = [exact[name]] if name in exact else folded.pop(fold(name), [])  # a column serves once
        if len(candidates) > 1:
            raise InvalidArgumentError(
                f"{path}: {quote(name)} could be any of the columns {quote_all(present[i] for i in candidates)}."
            )
        if candidates:
            positions[name] = candidates[0]
    return positions
