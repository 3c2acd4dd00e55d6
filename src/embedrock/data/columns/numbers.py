"""Reads a column as numbers."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.data.columns import dates
from embedrock.data.columns.cells import Cells, scan
from embedrock.data.columns.rules import LATEST, Rules
from embedrock.data.columns.spelling import spell_booleans, standardise
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk, is_missing
from embedrock.data.sources.decimal_marks import ASK, marks_shown, readings
from embedrock.data.sources.text import TextColumn, matches, to_text, try_cast
from embedrock.dtypes import bool_, float64, int32
from embedrock.errors import InvalidArgumentError

INFINITY = r"(?i)^[-+]?(inf|infinity|∞)$"

_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|RUB|kr|zł)"
_ONES = 0x0101010101010101


def guess_numbers(values: pa.StringArray) -> np.ndarray:
    """Parse each value as a finite float64, or NaN, to infer a column's kind. `1,234` may get either reading."""
    if (numbers := _cast(values)) is None:
        numbers = np.full(len(values), np.nan)
        if len(rows := np.flatnonzero(matches(values, r"^[^a-y]*\d([^a-z]|e[-+]?\d+$|kr|zł)*$|^kr| day"))):
            point, comma = _readings(values.take(rows))
            numbers[rows] = np.where(np.isnan(point), comma, point)
    return np.where(np.isinf(numbers), np.nan, numbers)


def read_numbers(
    chunk: Chunk, name: str, tasks: Tasks, rules: Rules = LATEST, note: Callable[[np.ndarray], None] | None = None
) -> np.ndarray:
    """Return a column as float64, once `tasks` have run. `note` gets the rows that have a value but get NaN, if any."""

    def parse(values: pa.Array, rows: np.ndarray) -> np.ndarray:
        numbers = _parse(chunk, name, values, rows, rules)
        numbers = np.where(np.isinf(numbers), np.nan, numbers) if rules is Rules.FIRST else numbers
        unread = np.flatnonzero(np.isnan(numbers))
        if note and len(unread) and len(strays := unread[~is_missing(values.take(unread))]):
            note(rows[strays])
        return numbers

    array, types = chunk.columns[name], pa.types
    if rules is Rules.FIRST:  # under these rules a float32 is read by way of its shortest text
        is_finite_float64 = array.type == pa.float64() and not pc.any(pc.is_inf(array)).as_py()
        is_number = types.is_integer(array.type) or is_finite_float64
    else:
        array = standardise(array) if types.is_duration(array.type) else array
        checks = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
        is_number = any(check(array.type) for check in checks)
    if is_number:
        return np.asarray(array.cast(pa.float64(), safe=False))
    if not types.is_string(array.type):
        return parse(array, np.arange(len(chunk)))
    numbers = np.empty(len(array))
    scan(_read_digits(), array, numbers, tasks, parse)
    return numbers


def _parse(chunk: Chunk, name: str, array: pa.Array, rows: np.ndarray, rules: Rules) -> np.ndarray:
    """Parse these `rows` of a column. They, or else their file, must show whether `1,234` has decimals."""

    def cast(texts: pa.StringArray) -> np.ndarray | None:
        may_group = chunk.decimal in (",", ASK) and pc.any(pc.match_substring(texts, ".")).as_py()
        return None if may_group else _cast(texts)

    if not pa.types.is_dictionary(array.type) and (numbers := cast(to_text(array))) is not None:
        return numbers
    text = TextColumn.of(array)
    values = text.values
    if (numbers := cast(values)) is not None:
        return numbers.take(text.codes)
    point, comma = readings(values) if rules is Rules.FIRST else _readings(spell_booleans(values, rules))
    shown = marks_shown(point, comma)
    mark = shown.pop() if len(shown) == 1 else chunk.decimal
    if mark in (None, ASK):
        doubtful = np.zeros(len(chunk), bool)
        doubtful[rows] = (matches(values, "[.,]" if mark else ",") & ~np.isnan(point) & ~np.isnan(comma))[text.codes]
        if found := chunk.find(name, doubtful):
            raise InvalidArgumentError(
                f"{found}, where the mark could start decimals or group thousands. "
                "Pass --decimal , or --decimal . to name the one that starts decimals."
            )
    preferred, other = (comma, point) if mark == "," else (point, comma)
    numbers = np.where(np.isnan(preferred), other, preferred)
    numbers = np.where(matches(values, INFINITY), np.where(matches(values, "^-"), -np.inf, np.inf), numbers)
    return numbers.take(text.codes)


def _cast(texts: pa.StringArray) -> np.ndarray | None:
    """Parse plain numbers, or return None if there is any other text."""
    numbers = try_cast(texts, pa.float64())
    return None if numbers is None else np.array(numbers)


def _readings(values: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """Extend `readings` to amounts in any currency, and to durations."""
    currency = rf"^([-+(\x{{2212}}]?) ?{_CURRENCY} ?| ?{_CURRENCY}(\)?)$"
    point, comma = readings(pc.replace_substring_regex(values, currency, r"\1\2"))
    if (are_durations := matches(values, dates.DURATION)).any():
        point[are_durations] = comma[are_durations] = dates.to_seconds(values.filter(are_durations))
    return point, comma


@kernel
def _read_digits(k: Kernel, offsets: Expr, data: Expr, count: Expr, out: Expr, marks: Expr) -> None:
    """Read the cells that are empty or have up to eight digits, and mark the others."""
    for cells, strip, mask in Cells.each(k, offsets, data, count):
        word, bits = cells.word(0)
        digits = (word ^ ord("0") * _ONES) << (64 - bits & 63)  # with leading zeros, the first in the lowest byte
        are_digits = ((digits + 0x76 * _ONES) | digits) & 0x80 * _ONES == 0
        Array(k, marks, bool_).store(strip, (cells.lengths > 8) | (bits != 0) & ~are_digits, mask)
        pairs = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF
        fours = (pairs * 100 + (pairs >> 16)) & 0x0000FFFF0000FFFF
        numbers = (fours * 10_000 + (fours >> 32)).astype(int32).astype(float64)
        Array(k, out, float64).store(strip, (bits == 0).where(np.nan, numbers), mask)
