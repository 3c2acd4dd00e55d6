"""Rewrites quotes that are escaped with a backslash, as Spark and R write them, as the doubled ones of RFC 4180."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.sources.lines import LineBlock

_DOUBLED, _ESCAPED = r'(?:"[^"]*")+', r'"(?:[^"\\]|\\[\s\S])*"'


def with_doubled_quotes(blocks: Iterable[LineBlock], separator: str | None) -> Iterator[LineBlock]:
    """Start to rewrite at the first block that makes sense only with escapes. `"C:\\"` is a whole value without."""
    has_escapes, between = False, rf"[\x{ord(separator):02x} \n]" if separator else r"[\t;,|\x01 \n]"
    for block in blocks:
        data = block.data
        if (
            block.has_quotes
            and (has_escapes or (b'\\"' in data and not _fits(data, _DOUBLED, between)))
            and _fits(data, _ESCAPED, between)
        ):
            has_escapes = True
            block = replace(block, data=re.sub(_ESCAPED.encode(), _unescape, data))
        yield block


def _fits(data: bytes, quoted: str, between: str) -> bool:
    """Tell whether every quote belongs to a whole field of the form `quoted`."""
    pattern = rf'\A(?:(?:[^"]*{between})?{quoted}{between})*[^"]*\z'
    return bool(pc.match_substring_regex(pa.scalar(data), pattern).as_py())


def _unescape(field: re.Match[bytes]) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in field[0].split(b"\\\\"))
