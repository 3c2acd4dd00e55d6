"""Encodes a column of lists. Each item is looked up as a category is."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.hashing import NO_VALUE
from embedrock.data.columns.kinds.base import Column, Tokens
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.rules import LATEST, Rules
from embedrock.data.messages import quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import ITEM_END, TextColumn, is_list, matches

_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
# A printed list has one pair of brackets around all of it, which `(a)|(b)` does not.
_PRINTED = rf"(?s)^(\[({_QUOTED}|[^\]])*\]|\{{({_QUOTED}|[^}}])*\}}|\(({_QUOTED}|[^)])*\))$"
_PRINTED_ITEM = rf"[\s,]*(?:{_QUOTED}|([^,]+)|$)"
_NUMPY_SCALAR = r"""(?:np|numpy)\.(?:\w+\(('[^']*'|"[^"]*"|[^()]*)\)|(True|False)_)"""
_NUMPY_ARRAY = r"(?s)^array\((\[.*\])(?:,\s*\w+=[^\[\]]*)?\)$"
_CUT = r"[\s,]\.\.\.[\s,]"
CUT_SHORT = rf"(?s)^(array\()?\[.*{_CUT}"  # as NumPy prints more than 1,000 items


class List(Category):
    is_list, form = True, Form.NEITHER

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        lists, is_cut = chunk.columns[column.name], False
        if not is_list(lists.type):
            text = chunk.text(column.name)
            is_cut = bool(matches(text.values, CUT_SHORT).any())
            lists = split_lists(text.values, column.separator or "|", column.rules).take(text.codes)
        tokens = self.keys(lists.flatten(), chunk, column, tasks)
        if is_cut:
            tokens.warning = (
                f"{chunk.path}: column {quote(column.name)} has lists that were cut short with '...' when they were "
                "printed, so most of their items are lost. Save them as Parquet, or joined with '|'."
            )

        def drop_missing() -> None:
            ends, kept = np.cumsum(lists.value_lengths().fill_null(0), dtype=np.int64), tokens.values != NO_VALUE
            if not kept.all():
                ends, tokens.values = np.r_[0, np.cumsum(kept)][ends], tokens.values[kept]
            tokens.lengths = np.diff(ends, prepend=0).astype(np.int32)

        tasks.afterwards(drop_missing)
        return tokens


def split_lists(texts: pa.StringArray, separator: str, rules: Rules = LATEST) -> pa.ListArray:
    """Split each text into its items, some of which may be missing values.

    A list may come from a list type, be written `a|b`, or be printed as JSON, Python and NumPy do: `["a"]`, `[1 2]`.
    """
    texts = texts.fill_null("")
    if not pc.any(pc.match_substring_regex(texts, r"^([\[({]|array\()")).as_py():
        printed = None
    else:
        if rules is not Rules.FIRST:
            texts = pc.replace_substring_regex(
                pc.replace_substring_regex(texts, _NUMPY_ARRAY, r"\1"), _NUMPY_SCALAR, r"\1\2"
            )
            texts = pc.if_else(pc.starts_with(texts, "["), pc.replace_substring_regex(texts, _CUT, " "), texts)
        printed = pc.match_substring_regex(texts, _PRINTED)
    joined = pc.if_else(pc.ends_with(texts, ITEM_END), texts, pc.replace_substring(texts, separator, ITEM_END))
    if printed is not None:
        joined = pc.if_else(printed, _join_printed(texts, separator, rules), joined)
    return pc.split_pattern(joined, ITEM_END)


def list_items(texts: pa.StringArray, separator: str) -> tuple[TextColumn, np.ndarray]:
    """Return the items of all the lists, end to end, and the length of each list. Missing items are left out."""
    lists = split_lists(texts, separator)
    items = TextColumn.of(lists.flatten())
    kept = ~items.missing[items.codes]
    owners = np.asarray(lists.value_parent_indices())
    return TextColumn(items.values, items.codes[kept]), np.bincount(owners[kept], minlength=len(lists))


def _join_printed(texts: pa.StringArray, separator: str, rules: Rules) -> pa.StringArray:
    """Rewrite printed lists with `ITEM_END` after each item. Quotes protect whatever is inside them."""
    bare = pc.utf8_slice_codeunits(texts, 1, -1)
    bare = pc.if_else(pc.match_substring_regex(bare, "['\"]"), bare, pc.replace_substring(bare, separator, ","))
    if rules is Rules.FIRST:
        spaced, commas = r"^[-.\d\s]*$", pc.replace_substring(bare, " ", ",")
    else:  # NumPy prints the whole floats as `1.`
        spaced, commas = r"^([-.\d\s]|e[-+]\d|nan|True|False)*$", pc.replace_substring_regex(bare, r"\.?(\s+|$)", ",")
    bare = pc.if_else(pc.match_substring_regex(bare, spaced), commas, bare)
    return pc.replace_substring_regex(bare, _PRINTED_ITEM, rf"\1\2\3{ITEM_END}")


LIST = List("list")
