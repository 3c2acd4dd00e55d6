"""Reads dates and times, in their usual spellings, as microseconds since 1970 in UTC. A time without a zone is UTC."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.text import to_mask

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


def readings(texts: pa.StringArray) -> tuple[pa.Int64Array, pa.Int64Array]:
    """Parse each text with the day first, and with the month first. It is null where it cannot be read that way."""
    for iso in pa.timestamp("us"), pa.timestamp("us", "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            texts[:100].cast(iso)  # Arrow tries every value before it fails, and a failure is slow
            return (texts.cast(iso).cast(pa.int64()),) * 2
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
    return pc.if_else(pc.match_substring_regex(texts, r"^\d{4}"), parse("%Y/%m/%d", "%Y/%b/%d"), year_last).cast(
        "int64"
    )


def orders_shown(day_first: pa.Array, month_first: pa.Array) -> set[str]:
    """Return the orders that some date proves, by having no other reading."""
    proofs = {"dmy": (day_first, month_first), "mdy": (month_first, day_first)}
    return {order for order, (one, other) in proofs.items() if pc.any(pc.and_(one.is_valid(), other.is_null())).as_py()}


def from_numbers(numbers: np.ndarray) -> pa.Int64Array:
    """Read numbers such as 20240304 and a spreadsheet's 45355 as days, and others as Unix time in any unit."""
    missing = ~(np.abs(numbers) < 2.0**63)
    numbers = np.where(missing, 0, numbers)
    if np.all(missing | ((numbers > 19_000_100) & (numbers < 22_000_000))):
        digits = pa.array(numbers.astype(np.int64), mask=missing).cast(pa.string())
        return pc.strptime(digits, "%Y%m%d", "us", error_is_null=True).cast(pa.int64())
    if np.all(missing | ((numbers > 0) & (numbers < 100_000))):
        numbers = np.rint((numbers - _SPREADSHEET_1970) * (DAY // SECOND))
    return pa.array(np.rint(numbers * unit_of(numbers)).astype(np.int64), mask=missing)


def unit_of(numbers: np.ndarray) -> float:
    """Return the microseconds in one unit of these Unix times, which are taken to lie before the year 5000."""
    largest = np.abs(numbers).max(initial=0)
    return next((unit for unit in (1e6, 1e3, 1.0) if largest * unit < 1e17), 1e-3)
