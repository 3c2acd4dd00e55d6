"""Infers a column's kind from its name and a sample of its rows."""

import re

import numpy as np
import pyarrow.compute as pc

from embedrock.data.columns import dates
from embedrock.data.columns.kinds.base import Column, ColumnKind, Role
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.lists import LIST, list_items
from embedrock.data.columns.kinds.number import BUCKETS, NUMBER
from embedrock.data.columns.numbers import INFINITY, guess_numbers
from embedrock.data.columns.spelling import SCIENTIFIC
from embedrock.data.messages import Warn, quote
from embedrock.data.sources.decimal_marks import MOSTLY
from embedrock.data.sources.names import CRITEO_NUMBERS, ROW_NAMES
from embedrock.data.sources.text import ITEM_END, TextColumn, matches, to_mask

ONE_PER_ROW = "one value per row"
_MEASUREMENT = "named like a measurement"

# A data frame's index restarts in each file, so it is recognised by its name. The last two names are pandas'.
_INDEX_NAMES = {ROW_NAMES, "Unnamed: 0", "__index_level_0__"}
_ID_WORDS = {"id", "ids", "idx", "uid", "key", "code", "zip", "hash", "sku", "user", "item", "userid", "itemid"}
_ID_ENDING = re.compile(r"(id|code|sku)$|^(no|nr)$")  # of a name's last word, which may be several run together
_NO_ID = re.compile(r"(paid|valid|^(max|min|avg)?bid|^(ac|a|flu|gr|hum|hybr|k|lip|liqu|m|rap|sol|vo)id)$")
_TIME_WORDS = re.compile(r"time|date|epoch|unix|^(ts|dt|day|at|when|created|updated|modified)$")
_CODE_ENDINGS = {"id", "uid", "userid", "itemid", "code", "ip", "sku", "version", "zip"}  # even `1.10` is no number
_MEASURE_WORDS = {"age", "amount", "count", "days", "duration", "num", "price", "score", "seconds", "total", "year"}
_SENTINELS = 2  # such as the largest int64, which stand for "never" or "unknown" among ordinary numbers
_LIST_SEPARATORS = "|;,^ "
_PLACEHOLDER = r"(?i)^([?.\p{Pd}]+|n[./]?a\.?|nan|none|null|missing|unknown)$"

# The mean squared difference between the counts of neighbouring integers, in standard deviations and capped at 9.
# It is about 1 where counts vary smoothly, as those of a measurement do.
_ROUGH = 2.5


def infer_column(name: str, sample: TextColumn, rows: int, date_order: str | None, warn: Warn) -> Column:
    """Choose a column's kind, with a reason. `sample` is drawn evenly from all `rows` training rows."""
    if name in _INDEX_NAMES:
        return Column(name, CATEGORY, "a data frame's index", role=Role.IGNORED)
    if found := as_dates(name, sample, date_order, warn):
        return _unless_a_time(*found, sample, warn)
    column = _infer_from_values(name, sample, warn)
    if column.kind is not LIST and column.reason != _MEASUREMENT and _is_row_number(sample, rows):
        return Column(name, column.kind, ONE_PER_ROW, role=Role.IGNORED)
    return column


def as_dates(name: str, sample: TextColumn, given_order: str | None, warn: Warn) -> tuple[Column, np.ndarray] | None:
    """Return a column of dates with its distinct instants, if the values are dates or Unix times."""
    counts, start = sample.counts() * ~sample.missing, sample.values[:100].drop_null()
    if 2 * matches(start, dates.DATE).sum() < max(1, len(start)):
        instants = _unix_times(name, sample) if matches(start, r"^-?\d{9}|^\d\.\d+e\+").any() else None
        return None if instants is None else (Column(name, DATE, "Unix times"), instants)
    day_first, month_first = dates.readings(sample.values)
    instants, shown = pc.coalesce(day_first, month_first), dates.orders_shown(day_first, month_first)
    if counts[to_mask(instants.is_valid())].sum() < 0.5 * counts.sum():
        return None
    order = shown.pop() if len(shown) == 1 else given_order
    if order is None and (doubtful := to_mask(pc.not_equal(day_first, month_first))).any():
        warn(
            f"Column {quote(name)} has dates such as {quote(sample.values[int(doubtful.argmax())].as_py())}, which "
            "could have the day or the month first. They are read as text, so another spelling would be unseen. "
            "Pass --date-order dmy or --date-order mdy."
        )
        return None
    return Column(name, DATE, "dates", date_order=order), np.unique(instants.drop_null())


def _unix_times(name: str, sample: TextColumn) -> np.ndarray | None:
    """Return the instants, if the numbers are recent times under a time's name, or milliseconds as pandas writes."""
    numbers, words = guess_numbers(sample.values.drop_null()), _words(name)
    if not np.isfinite(numbers).all() or _is_named_like_an_id(name) or _MEASURE_WORDS.intersection(words):
        return None
    instants = np.unique(dates.from_numbers(numbers).drop_null())
    years = 1970 + instants / (365 * dates.DAY)
    are_recent = np.mean((years > 1990) & (years < 2100)) >= MOSTLY
    are_whole = dates.unit_of(numbers) == 1000 and not np.any(instants % (dates.SECOND if are_recent else dates.DAY))
    return instants if are_whole or (are_recent and any(map(_TIME_WORDS.search, words))) else None


def _unless_a_time(column: Column, instants: np.ndarray, sample: TextColumn, warn: Warn) -> Column:
    """Leave out the time of each event: a row for each moment flatters validation, and no later moment has one."""
    name, words = column.name, "".join(_words(column.name))
    are_seconds = column.reason != "dates" and dates.unit_of(guess_numbers(sample.values.drop_null())) == dates.SECOND
    if len(instants) <= BUCKETS:
        return column
    if are_seconds or "timestamp" in words or (column.reason != "dates" and np.any(instants % dates.SECOND)):
        warn(
            f"Column {quote(name)} is a time, so it is left out: a model would learn nothing of later times from it. "
            f"To use it all the same, pass --numeric {quote(name)} or --categorical {quote(name)}."
        )
        return Column(name, DATE, "a time", role=Role.IGNORED)
    if np.any(instants % dates.DAY) and len(instants) < MOSTLY * len(sample.codes):  # else it will be ignored
        warn(
            f"Column {quote(name)} is a time. Each moment gets a row, so validation may flatter, and later times will "
            f"have none. Pass --ignore {quote(name)} to leave it out."
        )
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
        return _unless_a_vector(Column(name, LIST, f"items joined by {separator!r}", separator), sample, warn)
    if 2 * numeric > filled and is_number.sum() > max(BUCKETS, 2 * words) and _ID_WORDS.isdisjoint(_words(name)):
        warn(
            f"Column {quote(name)} is {numeric / filled:.0%} numbers and otherwise words, so it is read as a category. "
            f"Pass --numeric {quote(name)} to count the words as missing."
        )
    return Column(name, CATEGORY, "text")


def _unless_a_vector(column: Column, sample: TextColumn, warn: Warn) -> Column:
    """Leave out lists of floats. With a row for each float, the model would learn nothing from their sizes."""
    items = list_items(sample.values[:1000], column.separator or "|")[0]
    numbers = guess_numbers(items.values)[np.unique(items.codes)]
    if not len(numbers) or np.mean(np.isnan(numbers)) > 1 - MOSTLY or np.mean(numbers != np.rint(numbers)) < 0.25:
        return column
    is_used = len(numbers) <= BUCKETS
    warn(
        f"Column {quote(column.name)} has lists of floats, which cannot be read as a vector of numbers. "
        + (
            "Each float is read as a category."
            if is_used
            else "It is left out: give each position a column of its own."
        )
    )
    return column if is_used else Column(column.name, LIST, "lists of floats", role=Role.IGNORED)


def _warn_of_rounded_ids(name: str, sample: TextColumn, numbers: np.ndarray, warn: Warn) -> None:
    """Warn of ids that lost digits: a float keeps 53 bits, and Excel, which writes a capital E, keeps six digits."""
    lossy = (np.abs(numbers) >= 2**53) | matches(sample.values, "E")
    if (rounded := lossy & matches(sample.values, SCIENTIFIC)).any():
        warn(
            f"Column {quote(name)} has ids such as {quote(sample.values[int(rounded.argmax())].as_py())}, which were "
            "rounded when the file was written, so different ids may have become one. Save them as text or integers."
        )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_named_like_an_id(name: str) -> bool:
    words = _words(name) or [""]
    return bool(_ID_WORDS.intersection(words) or words[-1] == "ip" or _ends_like_an_id(words))


def _ends_like_an_id(words: list[str]) -> bool:
    return any(_ID_ENDING.search(word) and not _NO_ID.search(word) for word in words[-1:])


def _infer_from_numbers(
    name: str, sample: TextColumn, numbers: np.ndarray, counts: np.ndarray
) -> tuple[ColumnKind, str]:
    present = counts > 0
    values, positions = np.unique(numbers[present], return_inverse=True)
    if np.any(values != np.rint(values)):
        is_code = _CODE_ENDINGS.intersection(_words(name)[-1:])
        return (CATEGORY, "named like a code") if is_code else (NUMBER, "has fractions")
    is_long = np.abs(values) >= 2**53
    if is_long.sum() > min(_SENTINELS, len(values) / BUCKETS):
        return INTEGER_ID, "too long for a number"
    words = _words(name)
    if name.upper() in CRITEO_NUMBERS or (_MEASURE_WORDS.intersection(words) and not _ends_like_an_id(words)):
        return NUMBER, _MEASUREMENT
    if _is_named_like_an_id(name):
        return INTEGER_ID, "named like an id"
    if matches(sample.values, r"^0\d+$")[present].any():
        return INTEGER_ID, "has leading zeros"
    if len(values) <= BUCKETS:
        return NUMBER, "a few integers"
    return _infer_from_histogram(values[~is_long].astype(np.int64), np.bincount(positions, counts[present])[~is_long])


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
