"""Infers a column's kind from its name and a sample of its rows."""

import re
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from embedrock.data.columns import dates, naming
from embedrock.data.columns.kinds.base import Column, ColumnKind, Role
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.lists import LIST, list_items
from embedrock.data.columns.kinds.number import BUCKETS, NUMBER
from embedrock.data.columns.kinds.vector import VECTOR, read_items
from embedrock.data.columns.numbers import INFINITY, guess_numbers
from embedrock.data.columns.rules import LATEST
from embedrock.data.columns.spelling import SCIENTIFIC, spell
from embedrock.data.columns.time_inference import as_dates, check_event_time
from embedrock.data.messages import Warn, quote
from embedrock.data.sources.decimal_marks import MOSTLY
from embedrock.data.sources.names import ROW_NAMES
from embedrock.data.sources.text import ITEM_END, TextColumn, matches, to_mask

ONE_PER_ROW = "one value per row"
_MEASUREMENT = "named like a measurement"

# A data frame's index restarts in each file, so it is recognised by its name. The last two names are pandas'.
_INDEX_NAMES = {ROW_NAMES, "Unnamed: 0", "__index_level_0__"}
_SPARSE = 10  # integers whose median gap is this wide are taken for ids, not counts
_SENTINELS = 2  # such as the largest int64, which stand for "never" or "unknown" among ordinary numbers
_LIST_SEPARATORS = "|;,^ "
_JOINED_NUMBERS = {"|": rf"[|{ITEM_END}]|^(\[|array\()", ";": ";", ",": r"\.\d+, ?-?\d+\.", " ": r"\.\d+ +-?\d+\."}
_FEW_KNOWN = 0.02  # the least share of a sequence's items that must be known. It is low, since a sample lacks rare ones
_UNIT = rf"[\p{{Sc}}%]|{dates.DURATION}"  # an amount, a share or a duration
_PLACEHOLDER = r"(?i)^([?.\p{Pd}]+|n[./]?a\.?|nan|none|null|missing|unknown)$"

# The mean squared difference between the counts of neighbouring integers, in standard deviations and capped at 9.
# It is about 1 where counts vary smoothly, as those of a measurement do.
_ROUGH = 2.5


def infer_column(name: str, sample: TextColumn, rows: int, date_order: str | None, warn: Warn) -> Column:
    """Choose a column's kind, with a reason. `sample` is drawn evenly from all `rows` training rows."""
    if name in _INDEX_NAMES:
        return Column(name, CATEGORY, "a data frame's index", role=Role.IGNORED)
    if found := as_dates(name, sample, date_order, warn):
        return check_event_time(*found, sample, warn)
    column = _infer_from_values(name, sample, warn)
    if column.kind not in (LIST, VECTOR) and column.reason != _MEASUREMENT and _is_row_number(sample, rows):
        return Column(name, column.kind, ONE_PER_ROW, role=Role.IGNORED)
    return column


def _infer_from_values(name: str, sample: TextColumn, warn: Warn) -> Column:
    counts = sample.counts() * ~sample.missing
    numbers = guess_numbers(sample.values)
    is_number = ~np.isnan(numbers)
    if is_number.any():  # however many rows say `?` among many numbers, it stands for one that is missing
        no_words = _PLACEHOLDER + "|" + INFINITY if is_number.sum() > BUCKETS else INFINITY
        counts[~is_number] *= ~matches(sample.values.filter(~is_number), no_words)
    filled, numeric = counts.sum(), counts[is_number].sum()
    words = np.count_nonzero(counts[~is_number])
    if numeric and filled - numeric <= max(1, (1 - MOSTLY) * filled) and words < is_number.sum():
        kind, reason = _infer_from_numbers(name, sample, numbers, counts * is_number)
        if kind is INTEGER_ID and len(sample.values) < MOSTLY * filled:  # else it will be ignored
            _warn_of_rounded_ids(name, sample, numbers, warn)
        return Column(name, kind, reason)
    if separator := _find_list_separator(sample, counts):
        return _infer_from_items(Column(name, LIST, f"items joined by {separator!r}", separator), sample, warn)
    if 2 * numeric > filled and is_number.sum() > max(BUCKETS, 2 * words) and not naming.is_an_id(name):
        warn(
            f"Column {quote(name)} is {numeric / filled:.0%} numbers and otherwise words, so it is read as a category. "
            f"Pass --numeric {quote(name)} to count the words as missing."
        )
    return Column(name, CATEGORY, "text")


def _infer_from_items(column: Column, sample: TextColumn, warn: Warn) -> Column:
    """Make a column of float lists a vector, or leave it out: as categories, floats would lose their magnitudes."""
    items = list_items(sample.values[:1000], column.separator or "|")[0]
    numbers = guess_numbers(items.values)[np.unique(items.codes)]
    if not len(numbers) or np.mean(np.isnan(numbers)) > 1 - MOSTLY or np.mean(numbers != np.rint(numbers)) < 0.25:
        return column
    if vector := as_vector(replace(column, reason="equally long lists of floats"), sample):
        return vector
    found = f"Column {quote(column.name)} has lists of floats, which are no vector, since their lengths differ."
    if len(numbers) <= BUCKETS:
        warn(f"{found} Each float is read as a category.")
        return column
    warn(f"{found} It is left out.")
    return Column(column.name, LIST, "lists of floats", role=Role.IGNORED)


def as_vector(column: Column, sample: TextColumn) -> Column | None:
    """Make a column a vector if nearly all its lists have one length. Reading it names the row of any other."""
    lengths = np.bincount(read_items(sample.values[:1000], column.separator)[1])
    shares = np.bincount(lengths[lengths > 0], sample.counts()[: len(lengths)][lengths > 0], minlength=1)
    return replace(column, kind=VECTOR, length=int(shares.argmax())) if shares.max() > 0.8 * shares.sum() else None


def as_flagged_numbers(column: Column, sample: TextColumn) -> Column:
    """Make a column of `--numeric` a vector if its values are lists. A comma alone may be a number's own mark."""
    values = sample.values.drop_null()
    for separator, pattern in _JOINED_NUMBERS.items():
        if 2 * matches(values, pattern).sum() > len(values):
            return as_vector(replace(column, separator=separator), sample) or column
    return column


def as_sequence(column: Column, sample: TextColumn, owners: TextColumn, warn: Warn) -> Column:
    """Choose the separator under which most items are values of the column that is listed. Warn if few are."""
    known, some = spell(owners.values.drop_null(), LATEST), sample.values[:1000]

    def share(separator: str) -> float:
        items = spell(list_items(some, separator)[0].texts(), LATEST)
        return float(to_mask(pc.is_in(items, known)).mean()) if len(items) else 1

    separator = column.separator or max(_LIST_SEPARATORS, key=share)
    where = f"Column {quote(column.name)} lists"
    if share(separator) < _FEW_KNOWN:
        warn(f"{where} hardly any values of {quote(column.table)}. Are they written another way?")
    elif "-1" in list_items(some, separator)[0].values.to_pylist() and "-1" not in known.to_pylist():
        warn(f"{where} -1, which counts as an item. If it is padding, leave it out.")
    return replace(column, separator=separator)


def _warn_of_rounded_ids(name: str, sample: TextColumn, numbers: np.ndarray, warn: Warn) -> None:
    """Warn of ids that lost digits: a float keeps 53 bits, and Excel, which writes a capital E, keeps six digits."""
    lossy = (np.abs(numbers) >= 2**53) | matches(sample.values, "E")
    if (rounded := lossy & matches(sample.values, SCIENTIFIC)).any():
        warn(
            f"Column {quote(name)} has ids such as {quote(sample.values[int(rounded.argmax())].as_py())}, which were "
            "rounded when the file was written, so different ids may have become one. Save them as text or integers."
        )


def _infer_from_numbers(
    name: str, sample: TextColumn, numbers: np.ndarray, counts: np.ndarray
) -> tuple[ColumnKind, str]:
    present = counts > 0
    values, positions = np.unique(numbers[present], return_inverse=True)
    if np.any(values != np.rint(values)):
        return (CATEGORY, "named like a code") if naming.is_a_code(name) else (NUMBER, "has fractions")
    totals, is_long = np.bincount(positions, counts[present]), np.abs(values) >= 2**53
    are_few = len(values) > BUCKETS or totals[~is_long].sum() >= MOSTLY * totals.sum()
    if is_long.sum() > (_SENTINELS if are_few else 0):
        return INTEGER_ID, "too long for a number"
    values, totals = values[~is_long].astype(np.int64), totals[~is_long]
    if naming.is_a_measurement(name):
        return NUMBER, _MEASUREMENT
    if 2 * counts[matches(sample.values, _UNIT)].sum() > counts.sum():
        return NUMBER, "has a unit"
    is_likely_an_id = naming.may_be_an_id(name) and len(values) > 1 and np.median(np.diff(values)) >= _SPARSE
    if naming.is_an_id(name) or is_likely_an_id:
        return INTEGER_ID, "named like an id"
    if matches(sample.values, r"^0\d+$")[present].any():
        return INTEGER_ID, "has leading zeros"
    if len(values) <= BUCKETS:
        return NUMBER, "a few integers"
    return _infer_from_histogram(values, totals)


def _infer_from_histogram(values: np.ndarray, counts: np.ndarray) -> tuple[ColumnKind, str]:
    """Tell measurements, whose histogram is smooth and sloped, from ids, whose histogram is rough or flat."""
    gaps = np.diff(values)
    steps = gaps // np.gcd.reduce(gaps)
    following = np.where(steps == 1, counts[1:], 0)
    pairs = counts[:-1] + following
    telling = pairs >= 6
    deviations = np.minimum((counts[:-1] - following) ** 2 / pairs, 9)[telling]
    if len(deviations) >= 10 and deviations.mean() > _ROUGH:
        return INTEGER_ID, "neighbouring values are unrelated"
    quarters = np.histogram(values, bins=4, weights=counts)[0]
    if len(values) > 4 * BUCKETS and np.median(gaps) == 1 and quarters.max() < 1.5 * quarters.min():
        return INTEGER_ID, "evenly fills a range"
    return NUMBER, "integers on a scale"


def _is_row_number(sample: TextColumn, rows: int) -> bool:
    """Tell whether a column could be the numbering of `rows` rows, which would leak the label of a sorted file."""
    if len(sample.values) < len(sample.codes) or len(sample.codes) < 10:
        return False
    numbers = guess_numbers(sample.values)
    return bool(np.all(numbers == np.rint(numbers)) and np.ptp(numbers) < 2 * rows)


def _find_list_separator(sample: TextColumn, counts: np.ndarray) -> str | None:
    """Return the separator between items, if the values are lists."""

    def share(pattern: str) -> float:
        return float(counts[matches(sample.values, pattern)].sum() / max(1, counts.sum()))

    if not share(rf"[{_LIST_SEPARATORS}{ITEM_END}\[{{]"):
        return None
    if share(ITEM_END) > 0 or share(r"(?s)^(\[.*\]|\{.*\}|array\(\[.*\))$") >= MOSTLY:
        return "|"
    distinct = np.count_nonzero(counts)
    for separator in _LIST_SEPARATORS:
        if share(re.escape(separator)) >= 1 - MOSTLY:
            items, lengths = list_items(sample.values, separator)
            # Lists are many combinations of few items. Names and dates have separators too, but a fixed length.
            varied = len(np.unique(lengths[counts > 0])) > 1
            if separator == "|" or (varied and 2 * len(items.values) <= distinct):
                return separator
    return None
