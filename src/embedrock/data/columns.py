"""The kinds of column, and how each reads its text."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.chunks import ITEM_END, Cells, to_mask

Kind = Literal["category", "integer id", "number", "list", "ignored"]

_BOOLEANS = pa.array(["True", "TRUE", "False", "FALSE"])
_BRACKETS = r"(?s)^[\[{(](.*)[\]})]$"


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    kind: Kind
    reason: str  # why it has that kind, for people
    separator: str | None = None  # between the items of a list


def canonical(texts: pa.StringArray, kind: Kind) -> pa.StringArray:
    """Undo what other programs do to values: the case of booleans, and the `.0` of an integer column with gaps."""
    if pc.any(booleans := pc.is_in(texts, _BOOLEANS)).as_py():
        texts = pc.if_else(booleans, pc.utf8_lower(texts), texts)
    if kind == "integer id" and pc.any(pc.ends_with(texts, "0")).as_py():
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]00?$", r"\1")
    return texts


def split_lists(texts: pa.StringArray, separator: str) -> tuple[Cells, np.ndarray]:
    """The items of all the lists, end to end, and the length of each list. Missing items are left out.

    A list may be stored as such, written `a|b`, or printed as Python and JSON do, `["a", "b"]`.
    """
    texts = texts.fill_null("")
    stored = pc.ends_with(texts, ITEM_END)
    texts = pc.if_else(stored, texts, pc.replace_substring(texts, separator, ITEM_END))
    printed = pc.match_substring_regex(texts, _BRACKETS)
    if pc.any(printed).as_py():
        bare = pc.replace_substring(pc.replace_substring_regex(texts, _BRACKETS, r"\1"), ",", ITEM_END)
        quotes = rf"""(^|{ITEM_END})\s*(?:'([^{ITEM_END}]*)'|"([^{ITEM_END}]*)")"""
        texts = pc.if_else(printed, pc.replace_substring_regex(bare, quotes, r"\1\2\3"), texts)
    lists = pc.split_pattern(texts, ITEM_END)
    items = Cells.of(lists.flatten())
    kept = to_mask(items.values.is_valid())[items.codes]
    owners = pc.list_parent_indices(lists).to_numpy()[kept]
    return items.take(np.flatnonzero(kept)), np.bincount(owners, minlength=len(texts))
