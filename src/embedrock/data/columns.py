"""The kinds of column, and how each reads its text."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.chunks import ITEM_END, Cells, to_mask

Kind = Literal["category", "integer id", "number", "list", "ignored"]

_BOOLEANS = pa.array(["True", "TRUE", "False", "FALSE"])
SCIENTIFIC = r"^-?\d(\.\d+)?[eE]\+\d\d?$"
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
# One pair of brackets around it all, which `(a)|(b)` is not.
_PRINTED = rf"(?s)^(\[({_QUOTED}|[^\]])*\]|\{{({_QUOTED}|[^}}])*\}}|\(({_QUOTED}|[^)])*\))$"
_PRINTED_ITEM = rf"[\s,]*(?:{_QUOTED}|([^,]+)|$)"


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    kind: Kind
    reason: str  # why it has that kind, for people
    separator: str | None = None  # between the items of a list


def canonical(texts: pa.StringArray, kind: Kind) -> pa.StringArray:
    """Undo what other programs do to values: the case of booleans, and `7.0` or `1e+05` for an id that met a float."""
    if pc.any(booleans := pc.is_in(texts, _BOOLEANS)).as_py():
        texts = pc.if_else(booleans, pc.utf8_lower(texts), texts)
    if kind == "integer id" and pc.any(pc.ends_with(texts, "0")).as_py():
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]00?$", r"\1")
    if kind == "integer id" and pc.any(pc.match_substring(texts, "+")).as_py():
        numbers = pc.cast(pc.if_else(pc.match_substring_regex(texts, SCIENTIFIC), texts, None), pa.float64())
        exact = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**53))
        texts = pc.coalesce(pc.cast(pc.cast(pc.if_else(exact, numbers, None), pa.int64()), pa.string()), texts)
    return texts


def split_lists(texts: pa.StringArray, separator: str) -> tuple[Cells, np.ndarray]:
    """The items of all the lists, end to end, and the length of each list. Missing items are left out.

    A list may be stored as such, written `a|b`, or printed as JSON, Python and NumPy do: `["a", "b"]`, `[1 2]`.
    """
    texts = texts.fill_null("")
    joined = pc.if_else(pc.ends_with(texts, ITEM_END), texts, pc.replace_substring(texts, separator, ITEM_END))
    if pc.any(printed := pc.match_substring_regex(texts, _PRINTED)).as_py():
        joined = pc.if_else(printed, _join_printed(texts, separator), joined)
    lists = pc.split_pattern(joined, ITEM_END)
    items = Cells.of(lists.flatten())
    kept = to_mask(items.values.is_valid())[items.codes]
    owners = pc.list_parent_indices(lists).to_numpy()[kept]
    return items.take(np.flatnonzero(kept)), np.bincount(owners, minlength=len(texts))


def _join_printed(texts: pa.StringArray, separator: str) -> pa.StringArray:
    """Printed lists as stored ones. Quotes protect whatever is inside them."""
    bare = pc.utf8_slice_codeunits(texts, 1, -1)
    bare = pc.if_else(pc.match_substring_regex(bare, "['\"]"), bare, pc.replace_substring(bare, separator, ","))
    bare = pc.if_else(pc.match_substring_regex(bare, r"^[-.\d\s]*$"), pc.replace_substring(bare, " ", ","), bare)
    return pc.replace_substring_regex(bare, _PRINTED_ITEM, rf"\1\2\3{ITEM_END}")
