"""Reads JSON Lines. Numbers are kept as they were written, since Arrow's reader would round long ids to floats."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.data.messages import quote_all
from embedrock.data.sources.chunks import Chunk, Request
from embedrock.data.sources.lines import LineBlock
from embedrock.data.sources.names import check_width, common_keys, fold
from embedrock.data.sources.text import ITEM_END
from embedrock.errors import InvalidArgumentError

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_ROWS_AT_ONCE = 1000  # their objects stay in the cache until they are turned into columns

_Object = dict[str, str | None]


class JsonLinesReader:
    """Implements `Reader`. The columns are the first block's keys, and those asked for; nested keys join with dots."""

    omits_missing, pads = True, False

    def __init__(self, first: LineBlock, rest: Iterator[LineBlock], request: Request) -> None:
        self.path, self._warn, self._is_training = request.path, request.warn, request.selection.names is None
        parsed = list(self._parse(first))
        self._blocks = itertools.chain([] if request.span.start else [iter(parsed)], map(self._parse, rest))
        rows = [row for batch in parsed for row in batch.values()]
        self._known = set(itertools.chain.from_iterable(rows))
        self.names = common_keys(rows, self.path, self._warn if self._is_training else None)
        if self._is_training:
            check_width(len(self.names), self.path)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        self._known.update(names)
        for batches in self._blocks:
            lines, parts = list[int](), list[pa.RecordBatch]()
            for rows in batches:
                lines += rows
                parts.append(self._to_columns(rows, list(dict.fromkeys(names))))
            if parts:
                table = pa.Table.from_batches(parts)
                yield Chunk(self.path, "line", np.array(lines), {x: table[x].combine_chunks() for x in names}, ".")

    def _to_columns(self, rows: dict[int, _Object], names: list[str]) -> pa.RecordBatch:
        new = set(itertools.chain.from_iterable(rows.values())) - self._known
        self._known |= new
        if new and (unknown := new if self._is_training else {x for x in new if fold(x) in map(fold, names)}):
            line, keys = next(line for line in rows if not unknown.isdisjoint(rows[line])), quote_all(sorted(unknown))
            self._warn(f"{self.path}, line {line}: ignored {keys}, which the start of the file does not have.")
        try:
            return pa.record_batch({x: pa.array([row.get(x) for row in rows.values()], pa.string()) for x in names})
        except UnicodeEncodeError as error:
            line = next(line for line in rows if error.object in rows[line].values())
            raise InvalidArgumentError(f"{self.path}, line {line}: half of a surrogate pair.") from error

    def _parse(self, block: LineBlock) -> Iterator[dict[int, _Object]]:
        """Yield the objects by line, a few at a time."""
        rows = {}
        for line, text in zip(
            block.filled_lines().tolist(), filter(None, block.data.decode().split("\n")), strict=True
        ):
            if text := text.strip().lstrip("\ufeff"):
                try:
                    rows[line] = _flatten(_DECODER.decode(text))
                except (ValueError, RecursionError) as error:
                    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                    raise InvalidArgumentError(
                        f"{self.path}, line {line}: {cause}. JSON Lines has one whole object on each line."
                    ) from error
            if len(rows) == _ROWS_AT_ONCE:
                yield rows
                rows = {}
        if rows:
            yield rows


def _flatten(value: Any, prefix: str = "") -> _Object:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    if {str, type(None)}.issuperset(map(type, value.values())) and not prefix:
        return value
    row: _Object = {}
    for key, item in value.items():
        if item is None or type(item) is str:
            row[prefix + key] = item
        elif isinstance(item, dict):
            row |= _flatten(item, f"{prefix}{key}.")
        elif isinstance(item, list):
            row[prefix + key] = "".join(f"{part}{ITEM_END}" for part in item if part is not None)
        else:
            row[prefix + key] = str(item)
    return row
