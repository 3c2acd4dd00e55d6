"""Holds a column as normalised text, and writes typed values as text, so that all formats give the same model."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ITEM_END = "\x03"
"""Follows each item in the text of a Parquet or JSON list."""

MISSING_WORDS = "NA na N/A n/a #N/A <NA> NaN nan NAN NaT NULL Null null None \\N".split()  # noqa: SIM905
_MISSING = pa.array(["", *MISSING_WORDS])
_MOST_MARKS = 100  # consecutive combining marks. No language has more than 30
_NO_TEXT = pa.scalar(None, pa.string())


@dataclass(frozen=True)
class TextColumn:
    """Holds text in dictionary encoding: row `i` is `values[codes[i]]`. String work is done once for each value."""

    values: pa.StringArray  # normalised and trimmed; null where missing
    codes: np.ndarray

    @classmethod
    def of(cls, array: pa.Array) -> "TextColumn":
        """Convert an array of any type to normalised text."""
        is_dictionary = pa.types.is_dictionary(array.type)
        is_integer = pa.types.is_integer(array.type)  # then it is faster to write only the distinct values
        keys = array.indices if is_dictionary else array if is_integer else to_text(array)
        encoded = pc.dictionary_encode(keys, null_encoding="encode")
        values = to_text(array.dictionary.take(encoded.dictionary) if is_dictionary else encoded.dictionary)
        if not pc.all(pc.string_is_ascii(values), min_count=0).as_py():
            values = _normalised(values)
        values = pc.utf8_trim_whitespace(values)
        values = pc.if_else(pc.is_in(values, _MISSING), _NO_TEXT, values)
        return cls(values, encoded.indices.to_numpy())

    @property
    def missing(self) -> np.ndarray:
        """A mask of the `values` that are missing."""
        return to_mask(self.values.is_null()) if self.values.null_count else np.zeros(len(self.values), bool)

    def counts(self) -> np.ndarray:
        """Count the rows that hold each of `values`."""
        return np.bincount(self.codes, minlength=len(self.values))

    def commonest(self, count: int) -> list[str]:
        """Return the `count` most frequent values, in descending order."""
        counts = self.counts() * ~self.missing
        order = np.argsort(-counts, kind="stable")[: min(count, np.count_nonzero(counts))]
        return list(self.values.take(order).to_pylist())

    def texts(self) -> pa.StringArray:
        """Return each row's text."""
        return self.values.take(self.codes)


def _normalised(values: pa.StringArray) -> pa.StringArray:
    """Apply NFKC, except to values with a very long run of combining marks, for which it takes quadratic time."""
    if pc.max(pc.binary_length(values)).as_py() < 2 * _MOST_MARKS:
        return pc.utf8_normalize(values, "NFKC")
    is_absurd = pc.match_substring_regex(values, rf"[\pM\x{{FF9E}}\x{{FF9F}}]{{{_MOST_MARKS}}}")
    return pc.if_else(is_absurd, values, pc.utf8_normalize(pc.if_else(is_absurd, "", values), "NFKC"))


def to_text(array: pa.Array) -> pa.StringArray:
    """Write each value as its shortest exact text."""
    if pa.types.is_string(array.type):
        return array
    if is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        items = pc.binary_join_element_wise(to_text(array.flatten()).fill_null(""), ITEM_END, "")
        return pc.binary_join(pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)].astype(np.int32), items), "")
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    try:
        return pc.cast(array, pa.string())
    except pa.ArrowInvalid:  # raw bytes, such as a UUID: one at a time, so that no text depends on other rows
        return pa.array([value and bytes_to_text(value) for value in array.to_pylist()], pa.string())


def try_cast(array: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    """Cast an array, or return None if some value cannot be cast."""
    try:
        array[:100].cast(dtype)  # fail early: Arrow tries every value before it raises, and each failure is slow
        return array.cast(dtype)
    except pa.ArrowInvalid:
        return None


def bytes_to_text(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def is_list(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def to_mask(flags: pa.BooleanArray) -> np.ndarray:
    """Convert Arrow's booleans to NumPy's, with null as false."""
    return np.asarray((flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False))


def matches(texts: pa.StringArray, pattern: str) -> np.ndarray:
    """Return a mask of the `texts` in which the regular expression is found."""
    return to_mask(pc.match_substring_regex(texts, pattern))
