"""Types a column by looking at a sample of its rows."""

import re

import numpy as np

from embedrock.data.chunks import ITEM_END, Cells, matches
from embedrock.data.columns import SCIENTIFIC, Column, Kind, split_lists
from embedrock.data.messages import Warn, quote
from embedrock.data.names import CRITEO_NUMBERS, ROW_NAMES
from embedrock.data.numbers import MOSTLY, guess_numbers
from embedrock.data.vocabulary import BUCKETS

ONE_PER_ROW = "one value per row"
_MEASUREMENT = "named like a measurement"

# An index starts again in each file, so it is known by its name and not by its values. The others are pandas'.
_INDEX_NAMES = {ROW_NAMES, "Unnamed: 0", "__index_level_0__"}
_ID_WORDS = {"id", "ids", "idx", "uid", "key", "code", "zip", "hash", "sku", "user", "item", "userid", "itemid"}
_CODE_ENDINGS = {"id", "uid", "userid", "itemid", "code", "ip", "sku", "version", "zip"}  # even `1.10` is no number
_MEASURE_WORDS = {"age", "amount", "count", "days", "duration", "num", "price", "score", "seconds", "total", "year"}
_LIST_SEPARATORS = "|;,^ "
_PLACEHOLDER = r"(?i)^([?.\p{Pd}]+|n[./]?a\.?|nan|none|null|missing|unknown)$"

# The mean squared difference between the counts of neighbouring integers, in standard deviations and capped at 9.
# It is about 1 where counts vary smoothly, as those of a measurement do.
_ROUGH = 2.5


def infer_column(name: str, sample: Cells, rows: int, warn: Warn) -> Column:
    """`sample` is drawn evenly from `rows` rows."""
    if name in _INDEX_NAMES:
        return Column(name=name, kind="ignored", reason="a data frame's index")
    column = _type_values(name, sample, warn)
    if column.kind != "list" and column.reason != _MEASUREMENT and _is_row_number(sample, rows):
        return Column(name=name, kind="ignored", reason=ONE_PER_ROW)
    return column


def _type_values(name: str, sample: Cells, warn: Warn) -> Column:
    def column(kind: Kind, reason: str, separator: str | None = None) -> Column:
        return Column(name=name, kind=kind, reason=reason, separator=separator)

    counts = sample.counts() * ~sample.missing
    numbers = guess_numbers(sample.values)
    is_number = ~np.isnan(numbers)
    if is_number.sum() > BUCKETS:  # however many rows say `?`, it stands for a number that is missing
        counts = counts * ~matches(sample.values, _PLACEHOLDER)
    filled, numeric = counts.sum(), counts[is_number].sum()
    words = np.count_nonzero(counts[~is_number])
    if numeric and filled - numeric <= max(1, (1 - MOSTLY) * filled) and words < is_number.sum():
        kind, reason = _type_numbers(name, sample, numbers, counts * is_number)
        if kind == "integer id" and len(sample.values) < MOSTLY * filled:  # one id a row is ignored anyway
            _warn_of_rounded_ids(name, sample, numbers, warn)
        return column(kind, reason)
    if separator := _find_list_separator(sample, counts):
        return column("list", f"items joined by {separator!r}", separator)
    if 2 * numeric > filled and is_number.sum() > max(BUCKETS, 2 * words) and _ID_WORDS.isdisjoint(_words(name)):
        warn(
            f"Column {quote(name)} is {numeric / filled:.0%} numbers and otherwise words, so it is read as a category. "
            f"Pass --numeric {quote(name)} to count the words as missing."
        )
    return column("category", "text")


def _warn_of_rounded_ids(name: str, sample: Cells, numbers: np.ndarray, warn: Warn) -> None:
    """A float keeps 53 bits of an id, and Excel, which writes a capital E, keeps six digits."""
    lossy = (np.abs(numbers) >= 2**53) | matches(sample.values, "E")
    if (rounded := lossy & matches(sample.values, SCIENTIFIC)).any():
        warn(
            f"Column {quote(name)} has ids such as {quote(sample.values[int(rounded.argmax())].as_py())}, which were "
            "rounded when the file was written, so different ids may have become one. Save them as text or integers."
        )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _type_numbers(name: str, sample: Cells, numbers: np.ndarray, counts: np.ndarray) -> tuple[Kind, str]:
    present = counts > 0
    values, positions = np.unique(numbers[present], return_inverse=True)
    if np.any(values != np.rint(values)):
        is_code = _CODE_ENDINGS.intersection(_words(name)[-1:])
        return ("category", "named like a code") if is_code else ("number", "has fractions")
    if np.abs(values).max() >= 2**53:
        return "integer id", "too long for a number"
    words = set(_words(name))
    if name.upper() in CRITEO_NUMBERS or (words & _MEASURE_WORDS and not name.lower().endswith("id")):
        return "number", _MEASUREMENT
    if words & _ID_WORDS or "ip" in _words(name)[-1:]:
        return "integer id", "named like an id"
    if matches(sample.values, r"^0\d+$")[present].any():
        return "integer id", "has leading zeros"
    if len(values) <= BUCKETS:
        return "number", "a few integers"
    return _type_by_histogram(values.astype(np.int64), np.bincount(positions, counts[present]))


def _type_by_histogram(values: np.ndarray, counts: np.ndarray) -> tuple[Kind, str]:
    """A measurement's histogram is smooth and has a slope. That of ids is rough, or else flat and without holes."""
    gaps = np.diff(values)
    steps = gaps // np.gcd.reduce(gaps)
    following = np.where(steps == 1, counts[1:], 0)
    pairs = counts[:-1] + following
    telling = pairs >= 6
    deviations = np.minimum((counts[:-1] - following) ** 2 / pairs, 9)[telling]
    if len(deviations) >= 10 and deviations.mean() > _ROUGH:
        return "integer id", "neighbouring values are unrelated"
    quarters = np.histogram(values, bins=4, weights=counts)[0]
    if len(values) > 4 * BUCKETS and np.median(gaps) == 1 and quarters.max() < 1.5 * quarters.min():
        return "integer id", "evenly fills a range"
    return "number", "integers on a scale"


def _is_row_number(sample: Cells, rows: int) -> bool:
    """Whether a sample of `rows` rows in all could be their numbering, which gives away the label of a sorted file."""
    if len(sample.values) < len(sample.codes) or len(sample.codes) < 10:
        return False
    numbers = guess_numbers(sample.values)
    return bool(np.all(numbers == np.rint(numbers)) and np.ptp(numbers) < 2 * rows)


def _find_list_separator(sample: Cells, counts: np.ndarray) -> str | None:
    def share(pattern: str) -> float:
        return float(counts[matches(sample.values, pattern)].sum() / max(1, counts.sum()))

    if share(ITEM_END) > 0 or share(r"^(\[.*\]|\{.*\})$") >= MOSTLY:
        return "|"
    distinct = np.count_nonzero(counts)
    for separator in _LIST_SEPARATORS:
        if share(re.escape(separator)) >= 1 - MOSTLY:
            items, lengths = split_lists(sample.values, separator)
            # Lists are many combinations of few items. Names and dates have separators too, but a fixed length.
            varied = len(np.unique(lengths[counts > 0])) > 1
            if separator == "|" or (varied and 2 * len(items.values) <= distinct):
                return separator
    return None
