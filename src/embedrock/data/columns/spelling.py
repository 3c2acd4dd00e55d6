"""Gives each value one spelling, whatever its type and whichever program wrote it. Its key is the hash of that."""

import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns import dates
from embedrock.data.columns.rules import Rules
from embedrock.data.sources.text import to_text, try_cast

BOOLEANS = ("true", "True", "TRUE", "false", "False", "FALSE")
SCIENTIFIC = r"^-?\d(\.\d+)?[eE]\+\d\d?$"

_BOOLEANS = pa.array(BOOLEANS)
_BOOLEANS_SPELLED = {Rules.FIRST: pa.array(["true"] * 3 + ["false"] * 3), Rules.CANONICAL: pa.array([*"111000"])}
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def standardise(array: pa.Array) -> pa.Array:
    """Undo how values were stored: times become UTC, durations seconds, whole numbers integers, and UUIDs text."""
    if array.type == pa.uuid():
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if pa.types.is_timestamp(array.type):
        return array.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_duration(array.type):
        array = pc.divide(array.cast(pa.int64()).cast(pa.float64(), safe=False), _PER_SECOND[array.type.unit])
    if pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
        array = pc.if_else(array.is_null(nan_is_null=True), None, array)
        if (whole := try_cast(array, pa.int64())) is not None:
            return whole
    return array


def spell(texts: pa.StringArray, rules: Rules, *, is_id: bool = False, decimal: str | None = None) -> pa.StringArray:
    """Rewrite normalised texts that are booleans, whole numbers or times. `hashing.py` must spot all such texts."""
    texts = spell_booleans(texts, rules)
    if rules is Rules.FIRST:
        return _as_digits(texts, r"[.,]00?", 2.0**53) if is_id else texts
    if not pc.any(pc.match_substring_regex(texts, r"^-?\d.*(0$|[+:])")).as_py():
        return texts
    zeros = r"[.,](00?|0{4,})" if decimal == "," else r"(\.0+|,00?|,0{4,})"  # three zeros may be a thousand
    texts = _as_digits(texts, zeros, 2.0**63)
    texts = pc.replace_substring_regex(texts, r"^(\d\d:\d\d:\d\d)(?:\.|(\.\d*[1-9]))0*$", r"\1\2")
    if pc.any(times := pc.match_substring_regex(texts, dates.ISO_TIME)).as_py():
        instants = pc.cast(dates.readings(pc.if_else(times, texts, None))[0], pa.timestamp("us"))
        texts = pc.coalesce(pc.replace_substring_regex(to_text(instants), r"( 00:00:00)?\.0+$", ""), texts)
    return texts


def spell_booleans(texts: pa.StringArray, rules: Rules) -> pa.StringArray:
    positions = pc.index_in(texts, _BOOLEANS)
    return texts if positions.null_count == len(texts) else pc.coalesce(_BOOLEANS_SPELLED[rules].take(positions), texts)


def _as_digits(texts: pa.StringArray, zeros: str, limit: float) -> pa.StringArray:
    """Rewrite the whole numbers that a program wrote as floats: with `zeros` after them, or with an exponent."""
    texts = pc.replace_substring_regex(texts, rf"^(-?\d+){zeros}$", r"\1")
    if not pc.any(pc.match_substring(texts, "+")).as_py():
        return texts
    numbers = pc.cast(pc.if_else(pc.match_substring_regex(texts, SCIENTIFIC), texts, None), pa.float64())
    exact = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), limit))
    return pc.coalesce(to_text(pc.cast(pc.if_else(exact, numbers, None), pa.int64())), texts)
