"""Encodes a column of lists. Each item is looked up as a category is."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.kinds.base import Column
from embedrock.data.columns.kinds.category import Category
from embedrock.data.runs import take_runs
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import ITEM_END, TextColumn, is_list

_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
# A printed list has one pair of brackets around all of it, which `(a)|(b)` does not.
_PRINTED = rf"(?s)^(\[({_QUOTED}|[^\]])*\]|\{{({_QUOTED}|[^}}])*\}}|\(({_QUOTED}|[^)])*\))$"
_PRINTED_ITEM = rf"[\s,]*(?:{_QUOTED}|([^,]+)|$)"


class List(Category):
    name, is_list = "list", True

    def read(self, chunk: Chunk, column: Column) -> tuple[TextColumn, np.ndarray]:
        if isinstance(lists := chunk.columns[column.name], pa.Array) and is_list(lists.type):
            return _items(lists)
        text = chunk.text(column.name)
        items, lengths = split_lists(text.values, column.separator or "|")
        return TextColumn(items.values, take_runs(items.codes, lengths, text.codes)), lengths[text.codes]


def split_lists(texts: pa.StringArray, separator: str) -> tuple[TextColumn, np.ndarray]:
    """Return the items of all the lists, end to end, and the length of each list. Missing items are left out.

    A list may come from a list type, be written `a|b`, or be printed as JSON, Python and NumPy do: `["a"]`, `[1 2]`.
    """
    texts = texts.fill_null("")
    joined = pc.if_else(pc.ends_with(texts, ITEM_END), texts, pc.replace_substring(texts, separator, ITEM_END))
    if pc.any(printed := pc.match_substring_regex(texts, _PRINTED)).as_py():
        joined = pc.if_else(printed, _join_printed(texts, separator), joined)
    return _items(pc.split_pattern(joined, ITEM_END))


def _items(lists: pa.Array) -> tuple[TextColumn, np.ndarray]:
    items = TextColumn.of(lists.flatten())
    kept = ~items.missing[items.codes]
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0))
    return TextColumn(items.values, items.codes[kept]), np.bincount(owners[kept], minlength=len(lists))


def _join_printed(texts: pa.StringArray, separator: str) -> pa.StringArray:
    """Rewrite printed lists with `ITEM_END` after each item. Quotes protect whatever is inside them."""
    bare = pc.utf8_slice_codeunits(texts, 1, -1)
    bare = pc.if_else(pc.match_substring_regex(bare, "['\"]"), bare, pc.replace_substring(bare, separator, ","))
    bare = pc.if_else(pc.match_substring_regex(bare, r"^[-.\d\s]*$"), pc.replace_substring(bare, " ", ","), bare)
    return pc.replace_substring_regex(bare, _PRINTED_ITEM, rf"\1\2\3{ITEM_END}")


LIST = List()
