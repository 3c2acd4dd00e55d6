"""Numbers as people write them: either decimal mark, grouped thousands, and a currency or percent sign."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.chunks import Cells, Chunk, matches, to_mask
from embedrock.errors import InvalidArgumentError

MOSTLY = 0.95
"""A column is numeric if this share of its filled cells are numbers; the rest are stray words."""

ASK = "ask"
"""In place of a decimal mark: the training rows had commas, so even `1.234` is ambiguous in a file that shows none."""

_LETTER = "[a-df-zA-DF-Z]"
_DECORATION = r"^[$€£¥]\s*|\s*[%$€£¥]$"
_ACCOUNTING_MINUS = r"^\((.*)\)$|^(.*)-$"
_GROUPING = r"(\d)[ '\x{2019}](\d{3})"


def _pattern(mark: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


def _readings(values: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """Each value read with a decimal point, and with a decimal comma; NaN where it cannot be read that way."""
    values = pc.if_else(pc.match_substring_regex(values, _LETTER), None, values)  # spares words the slower patterns
    values = pc.replace_substring(pc.replace_substring_regex(values, _DECORATION, ""), "\u2212", "-")
    values = pc.replace_substring_regex(values, _ACCOUNTING_MINUS, r"-\1\2")
    for _ in range(2):  # matches cannot overlap, so one pass takes every other gap
        values = pc.replace_substring_regex(values, _GROUPING, r"\1\2")

    def read(mark: str, group: str) -> np.ndarray:
        valid = pc.if_else(pc.match_substring_regex(values, _pattern(mark, group)), values, None)
        return _cast(pc.replace_substring(pc.replace_substring(valid, group, ""), mark, "."))

    return read(".", ","), read(",", ".")


def _cast(values: pa.StringArray) -> np.ndarray:
    numbers = pc.cast(values, pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _marks_shown(point: np.ndarray, comma: np.ndarray) -> set[str]:
    """The decimal marks that some value proves, by having no other reading."""
    proofs = {".": ~np.isnan(point) & np.isnan(comma), ",": np.isnan(point) & ~np.isnan(comma)}
    return {mark for mark, proof in proofs.items() if proof.any()}


def guess_numbers(values: pa.StringArray) -> np.ndarray:
    """Each value as a float64, or NaN. `1,234` gets either of its readings: this is for telling a column's type."""
    try:
        _cast(values[:100])  # Arrow tries every value before it fails, and a failure is slow
        return _cast(values)
    except pa.ArrowInvalid:
        point, comma = _readings(values)
        return np.where(np.isnan(point), comma, point)


def read_numbers(chunk: Chunk, name: str) -> np.ndarray:
    """Each of a column's `values` as a float64, or NaN. The column, or else its file, must settle what `1,234` is."""
    values = chunk.columns[name].values
    if chunk.decimal not in (",", ASK) or not to_mask(pc.match_substring(values, ".")).any():
        try:
            return _cast(values)
        except pa.ArrowInvalid:
            pass
    point, comma = _readings(values)
    shown = _marks_shown(point, comma)
    mark = shown.pop() if len(shown) == 1 else chunk.decimal
    if mark in (None, ASK):
        doubtful = matches(values, "[.,]" if mark else ",")
        if found := chunk.find(name, doubtful & ~np.isnan(point) & ~np.isnan(comma)):
            raise InvalidArgumentError(
                f"{found}, where the mark could start decimals or group thousands. "
                "Pass --decimal , or --decimal . to name the one that starts decimals."
            )
    preferred, other = (comma, point) if mark == "," else (point, comma)
    return np.where(np.isnan(preferred), other, preferred)


def find_decimal_mark(columns: Iterable[Cells]) -> str | None:
    """The one decimal mark that a file's numeric columns prove, if they prove just one."""
    shown: set[str] = set()
    for cells in columns:
        marked = cells.values.filter(pc.match_substring_regex(cells.values, "[.,]"))[:1000]
        if len(marked):
            point, comma = _readings(marked)
            if np.mean(~np.isnan(point) | ~np.isnan(comma)) >= MOSTLY:
                shown |= _marks_shown(point, comma) or _marks_hinted(marked, cells)
    return shown.pop() if len(shown) == 1 else None


def _marks_hinted(marked: pa.StringArray, cells: Cells) -> set[str]:
    """`1.250` beside `17` is thousands: whatever leaves the decimals off 17 would not pad them on 1.25."""
    beside_integers = matches(cells.values, r"^[1-9]\d\d?$").any()
    return {","} if beside_integers and matches(marked, r"\.\d\d0$").any() else set()
