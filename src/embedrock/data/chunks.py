"""What every reader yields: runs of rows as text, each row with its place in its file."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.messages import quote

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

    def commonest(self, count: int) -> list[str]:
        """Up to `count` of the values that rows hold, from the most frequent down."""
        counts = self.counts() * ~self.missing
        order = np.argsort(-counts, kind="stable")[: min(count, np.count_nonzero(counts))]
        return list(self.values.take(order).to_pylist())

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


def matches(texts: pa.StringArray, pattern: str) -> np.ndarray:
    """Which of `texts` hold the regular expression."""
    return to_mask(pc.match_substring_regex(texts, pattern))
