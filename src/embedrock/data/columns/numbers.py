"""Reads a column's text as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.decimal_marks import ASK, cast_numbers, marks_shown, readings
from embedrock.data.sources.text import matches, to_mask
from embedrock.errors import InvalidArgumentError


def guess_numbers(values: pa.StringArray) -> np.ndarray:
    """Parse each value as a float64, or NaN, to infer a column's kind. `1,234` may get either of its readings."""
    try:
        cast_numbers(values[:100])  # Arrow tries every value before it fails, and a failure is slow
        return cast_numbers(values)
    except pa.ArrowInvalid:
        point, comma = readings(values)
        return np.where(np.isnan(point), comma, point)


def read_numbers(chunk: Chunk, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Parse a column as float64, with NaN for what is no number. Row `i` holds `numbers[codes[i]]` of the result.

    The column, or else its file, must show whether the comma of `1,234` starts decimals. Otherwise it is an error.
    """
    text = chunk.text(name)
    values = text.values
    if chunk.decimal not in (",", ASK) or not to_mask(pc.match_substring(values, ".")).any():
        try:
            return cast_numbers(values), text.codes
        except pa.ArrowInvalid:
            pass
    point, comma = readings(values)
    shown = marks_shown(point, comma)
    mark = shown.pop() if len(shown) == 1 else chunk.decimal
    if mark in (None, ASK):
        doubtful = matches(values, "[.,]" if mark else ",") & ~np.isnan(point) & ~np.isnan(comma)
        if found := chunk.find(name, doubtful[text.codes]):
            raise InvalidArgumentError(
                f"{found}, where the mark could start decimals or group thousands. "
                "Pass --decimal , or --decimal . to name the one that starts decimals."
            )
    preferred, other = (comma, point) if mark == "," else (point, comma)
    return np.where(np.isnan(preferred), other, preferred), text.codes
