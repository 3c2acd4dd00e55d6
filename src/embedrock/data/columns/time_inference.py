"""Infers from a sample whether a column holds dates, and whether they are the times of the events themselves."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from embedrock.data.columns import dates, naming
from embedrock.data.columns.kinds.base import Column, Role
from embedrock.data.columns.kinds.clock import CYCLES, LEAST_UNIX_TIME
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.number import BUCKETS
from embedrock.data.columns.numbers import guess_numbers
from embedrock.data.messages import Warn, quote
from embedrock.data.sources.decimal_marks import MOSTLY
from embedrock.data.sources.text import TextColumn, matches, to_mask

_UNIX_SECONDS, _UNIX_FINER = "Unix seconds", "Unix times"
_COMPACT = r"^(19|20)\d\d(0[1-9]|1[012])([012]\d|3[01])([01]\d|2[0-3])([0-5]\d){0,2}$"  # as 2025030114


def as_dates(name: str, sample: TextColumn, given_order: str | None, warn: Warn) -> tuple[Column, np.ndarray] | None:
    """Return a column of dates with its distinct instants, if the values are dates or Unix times."""
    counts, start = sample.counts() * ~sample.missing, sample.values[:100].drop_null()
    if 2 * matches(start, dates.DATE).sum() < max(1, len(start)):
        return _as_unix_times(name, sample) if matches(start, r"^-?\d{9}|^\d\.\d+e\+").any() else None
    day_first, month_first = dates.readings(sample.values)
    instants, shown = pc.coalesce(day_first, month_first), dates.orders_shown(day_first, month_first)
    if 2 * counts[to_mask(instants.is_valid())].sum() < counts.sum():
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


def _as_unix_times(name: str, sample: TextColumn) -> tuple[Column, np.ndarray] | None:
    """Recognise recent times under a time's name, and under any name the milliseconds that pandas writes to JSON."""
    numbers, is_named = guess_numbers(sample.values.drop_null()), naming.is_a_time(name)
    is_named_otherwise = naming.is_a_measurement(name) or (naming.is_an_id(name) and not is_named)
    if is_named_otherwise or not np.all(np.abs(numbers) < 2.0**63):
        return None
    unit, instants = np.median(dates.units_of(numbers)), np.unique(dates.from_numbers(numbers).drop_null())
    years, step = 1970 + instants / (365 * dates.DAY), np.gcd.reduce(instants)
    are_recent = np.count_nonzero((years > 1990) & (years < 2100)) > MOSTLY * len(years)
    is_clock = step == dates.SECOND or step % (60 * dates.SECOND) == 0  # and not round amounts, such as billions
    if (are_recent and is_named) or (unit == 1000 and (is_clock if are_recent else step % dates.DAY == 0)):
        return Column(name, DATE, _UNIX_SECONDS if unit == dates.SECOND else _UNIX_FINER), instants
    return None


def check_event_time(column: Column, instants: np.ndarray, sample: TextColumn, warn: Warn) -> Column:
    """Ignore a column that holds each event's time, or warn if it may.

    A table row for each instant inflates the validation metrics, and is of no use for later instants.
    """
    name = column.name
    is_fine = len(instants) > BUCKETS
    is_unix_time = column.reason == _UNIX_SECONDS or (column.reason == _UNIX_FINER and np.any(instants % dates.SECOND))
    if is_fine and (is_unix_time or naming.is_a_timestamp(name)):
        warn(
            f"Column {quote(name)} is a time, so it is left out: a model would learn nothing of later times from it. "
            f"To use it all the same, pass --categorical {quote(name)}. {_hint(name)}"
        )
        return Column(name, DATE, "a time", role=Role.IGNORED)
    repeats = len(instants) < MOSTLY * len(sample.codes)  # a column with one value for each row is ignored later
    if is_fine and np.any(instants % dates.DAY) and repeats:
        warn(
            f"Column {quote(name)} is a time. Each moment gets a row, so validation may flatter, and later times will "
            f"have none. Pass --ignore {quote(name)} to leave it out. {_hint(name)}"
        )
    elif naming.is_the_time(name):
        warn(f"Column {quote(name)} looks like the time of each row. {_hint(name)}")
    return column


def _hint(name: str) -> str:
    return f"With --time {quote(name)}, the latest rows validate, and the model gets the hour and the day of the week."


def as_the_time(column: Column, sample: TextColumn, given_order: str | None, warn: Warn) -> list[Column]:
    """Return the column of --time, and the features that are derived from it unless it is a mere counter."""
    day_first, month_first = dates.readings(sample.values)
    shown, numbers = dates.orders_shown(day_first, month_first), guess_numbers(sample.values)
    column = replace(column, date_order=shown.pop() if len(shown) == 1 else given_order)
    small = numbers[np.abs(numbers) < LEAST_UNIX_TIME]
    is_compact = matches(sample.values.drop_null(), _COMPACT).all()  # which could not be told from a Unix time
    if is_compact or not np.all((small // 10_000 >= 1900) & (small // 10_000 < 2200) & (small // 100 % 100 <= 12)):
        warn(f"--time: {quote(column.name)} has no Unix times or days, so its numbers only give the rows' order.")
        return [column]
    derived = replace(column, reason="derived from the time", role=Role.FEATURE, derived_from=column.name)
    return [column, *(replace(derived, name=f"{column.name} ({kind.name})", kind=kind) for kind in CYCLES)]
