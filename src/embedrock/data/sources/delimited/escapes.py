"""Rewrites quotes that are escaped with a backslash, as Spark and R write them, as the doubled ones of RFC 4180."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.lines import LineBlock

_DOUBLED, _ESCAPED = r'(?:"[^"]*")+', r'"(?:[^"\\]|\\[\s\S])*"'
_BETWEEN = r"[\t;,|\x01 \n]"


def with_doubled_quotes(blocks: Iterable[LineBlock]) -> Iterator[LineBlock]:
    """Start to rewrite at the first block that makes sense only with escapes. `"C:\\"` is a whole value without."""
    has_escapes = False
    for block in blocks:
        data = block.data
        if (
            block.has_quotes
            and (has_escapes or (b'\\"' in data and not _fits(data, _DOUBLED)))
            and _fits(data, _ESCAPED)
        ):
            has_escapes = True
            block = replace(block, data=re.sub(_ESCAPED.encode(), _unescape, data))
        yield block


def _fits(data: bytes, quoted: str) -> bool:
    """Tell whether every quote belongs to a whole field of the form `quoted`."""
    pattern = rf'\A(?:(?:[^"]*{_BETWEEN})?{quoted}{_BETWEEN})*[^"]*\z'
    return bool(pc.match_substring_regex(pa.scalar(data), pattern).as_py())


def _unescape(field: re.Match[bytes]) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in field[0].split(b"\\\\"))
