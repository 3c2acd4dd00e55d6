"""Reads dates and times, in their usual spellings, as microseconds since 1970 in UTC. A time without a zone is UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.text import to_mask, try_cast

ISO_TIME = r"^\d{4}-\d\d-\d\d[T ]\d\d:"
SECOND = 10**6
DAY = 86_400 * SECOND
_SPREADSHEET_1970 = 25_569

_DAY_NUMBER, _MONTH_NAME = r"\d\d?(?:st|nd|rd|th)?", r"(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    r"\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",  # and not 1.2.10, which is a version
    rf"{_DAY_NUMBER}[-./ ]+{_MONTH_NAME}[-.,/ ]+\d\d(?:\d\d)?",
    rf"{_MONTH_NAME}\.? {_DAY_NUMBER},? \d{{4}}",
    rf"\d{{4}}[-/ ]{_MONTH_NAME}[-/ ]\d\d?",
)
DATE = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?(?P<day>{'|'.join(_DAYS)})"
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d{1,6})?)\d*)? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
_DURATIONS = (
    r"^(?P<d>-?\d+) days?(?:,? \+?(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d(?:\.\d+)?))?$",
    r"^P(?:(?P<d>-?\d+)D)?T?(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:(?P<s>\d+(?:\.\d+)?)S)?$",
)
DURATION = r"^P(T\d.*[HMS]|\d+D(T.*)?)$|\d days?\b"
"""A quick test for the texts that `to_seconds` may be able to read."""


def readings(texts: pa.StringArray) -> tuple[pa.Int64Array, pa.Int64Array]:
    """Parse each text with the day first, and with the month first. It is null where it cannot be read that way."""
    for iso in pa.timestamp("us"), pa.timestamp("us", "UTC"):
        if (instants := try_cast(texts, iso)) is not None:
            return (instants.cast(pa.int64()),) * 2
    found = pc.extract_regex(texts, DATE)
    parts = dict(zip(found.type.names, found.flatten(), strict=True))

    def number(name: str) -> np.ndarray:
        return np.asarray(pc.cast(pc.if_else(pc.equal(parts[name], ""), "0", parts[name]), pa.float64()).fill_null(0))

    def has(name: str, pattern: str) -> np.ndarray:
        return to_mask(pc.match_substring_regex(parts[name], pattern, ignore_case=True))

    hours = np.where(has("half", "."), number("hour") % 12 + 12 * has("half", "p"), number("hour"))
    zone = np.where(has("sign", "-"), -1, 1) * (60 * number("hours") + number("minutes"))
    clock = np.rint(SECOND * (60 * (60 * hours + number("minute") - zone) + number("second"))).astype(np.int64)
    days = pc.dictionary_encode(parts["day"])
    day_first, month_first = (pc.add(_days(days.dictionary, x).take(days.indices), clock) for x in ("%d/%m", "%m/%d"))
    return day_first, month_first


def _days(texts: pa.StringArray, order: str) -> pa.Int64Array:
    texts = pc.replace_substring_regex(texts, r"(?i)(\d+|[a-z]{3})[a-z]*\W*", r"\1/")

    def parse(*formats: str) -> pa.Array:
        return pc.coalesce(*(pc.strptime(texts, f"{format}/", "us", error_is_null=True) for format in formats))

    year_last = parse(*(f"{start}/{year}" for start in (order, "%d/%b", "%b/%d") for year in ("%y", "%Y")))
    year_first = parse("%Y/%m/%d", "%Y/%b/%d")
    return pc.if_else(pc.match_substring_regex(texts, r"^\d{4}"), year_first, year_last).cast("int64")


def orders_shown(day_first: pa.Array, month_first: pa.Array) -> set[str]:
    """Return the orders that some date proves, by having no other reading."""
    proofs = {"dmy": (day_first, month_first), "mdy": (month_first, day_first)}
    return {order for order, (one, other) in proofs.items() if pc.any(pc.and_(one.is_valid(), other.is_null())).as_py()}


def from_numbers(numbers: np.ndarray) -> pa.Int64Array:
    """Read each number as a day such as 20240304, as a spreadsheet's such as 45355, or else as Unix time."""
    missing = ~(np.abs(numbers) < 2.0**63)
    numbers = np.where(missing, 0, numbers)
    digits = pa.array(numbers.astype(np.int64), mask=(numbers < 1e7) | (numbers >= 1e8)).cast(pa.string())
    from_spreadsheet = SECOND * np.rint((numbers - _SPREADSHEET_1970) * (DAY // SECOND))
    instants = np.where((numbers > 0) & (numbers < 1e5), from_spreadsheet, np.rint(numbers * units_of(numbers)))
    days = pc.strptime(digits, "%Y%m%d", "us", error_is_null=True).cast(pa.int64())
    return pc.coalesce(days, pa.array(instants.astype(np.int64), mask=missing))


def units_of(numbers: np.ndarray) -> np.ndarray:
    """Return the microseconds in the unit of each Unix time, which is taken to lie before the year 5000."""
    size = np.abs(numbers)
    is_day_near_1970 = (numbers % (DAY // 1000) == 0) & ((numbers < 6e8) | (numbers > 4e9))  # in milliseconds
    return np.select([(size < 1e11) & ~is_day_near_1970, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)


def to_seconds(texts: pa.StringArray) -> np.ndarray:
    """Parse durations as pandas prints them, or in ISO 8601. It is NaN for other text."""

    def parse(pattern: str) -> np.ndarray:
        parts = pc.extract_regex(texts, pattern).flatten()
        numbers = [np.asarray(pc.if_else(pc.equal(part, ""), "0", part).cast(pa.float64())) for part in parts]
        return np.asarray(np.dot([86_400, 3600, 60, 1], numbers))

    printed, iso = map(parse, _DURATIONS)
    return np.where(np.isnan(printed), iso, printed)
