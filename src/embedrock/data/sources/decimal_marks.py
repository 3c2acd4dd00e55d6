"""Parses numbers under either decimal mark, with grouped thousands and units, and finds the mark that a file uses."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn, matches

MOSTLY = 0.95
"""A column is numeric if this share of its filled text are numbers; the rest are stray words."""

ASK = "ask"
"""Stands for the mark of a model trained on decimal commas: `1.234` is then refused in a file that shows no mark."""

_LETTER = "[a-df-zA-DF-Z]"
_DECORATION = r"^[$€£¥]\s*|\s*[%$€£¥]$"
_ACCOUNTING_MINUS = r"^\((.*)\)$|^(.*)-$"
_GROUPING = r"(\d)[ '\x{2019}](\d{3})"


def _pattern(mark: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


def readings(values: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """Parse each value with a decimal point, and with a decimal comma. It is NaN where it cannot be read that way."""
    values = pc.if_else(pc.match_substring_regex(values, _LETTER), None, values)  # spares words the slower patterns
    values = pc.replace_substring(pc.replace_substring_regex(values, _DECORATION, ""), "\u2212", "-")
    values = pc.replace_substring_regex(values, _ACCOUNTING_MINUS, r"-\1\2")
    for _ in range(2):  # matches cannot overlap, so one pass takes every other gap
        values = pc.replace_substring_regex(values, _GROUPING, r"\1\2")

    def read(mark: str, group: str) -> np.ndarray:
        valid = pc.if_else(pc.match_substring_regex(values, _pattern(mark, group)), values, None)
        return np.array(pc.replace_substring(pc.replace_substring(valid, group, ""), mark, ".").cast(pa.float64()))

    return read(".", ","), read(",", ".")


def marks_shown(point: np.ndarray, comma: np.ndarray) -> set[str]:
    """Return the decimal marks that some value proves, by having no other reading."""
    proofs = {".": ~np.isnan(point) & np.isnan(comma), ",": np.isnan(point) & ~np.isnan(comma)}
    return {mark for mark, proof in proofs.items() if proof.any()}


def find_decimal_mark(chunk: Chunk) -> str | None:
    """Return the decimal mark that a chunk's numeric columns prove, if they prove just one."""
    shown: set[str] = set()
    for name, column in chunk.columns.items():
        if not any(pc.any(pc.match_substring(column, mark)).as_py() for mark in ".,"):
            continue
        text = chunk.text(name)
        marked = text.values.filter(pc.match_substring_regex(text.values, "[.,]"))[:1000]
        if len(marked):
            point, comma = readings(marked)
            if np.mean(~np.isnan(point) | ~np.isnan(comma)) >= MOSTLY:
                shown |= marks_shown(point, comma) or _marks_hinted(marked, text)
    return shown.pop() if len(shown) == 1 else None


def _marks_hinted(marked: pa.StringArray, text: TextColumn) -> set[str]:
    """Infer a decimal comma from `1.250` beside `17`: a program that writes 17 bare would not pad 1.25."""
    beside_integers = matches(text.values, r"^[1-9]\d\d?$").any()
    return {","} if beside_integers and matches(marked, r"\.\d\d0$").any() else set()
