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

_Object = dict[str, str | None]


class JsonLinesReader:
    """Implements `Reader`. The columns are the first block's keys, and those asked for; nested keys join with dots."""

    omits_missing, pads = True, False

    def __init__(self, first: LineBlock, rest: Iterator[LineBlock], request: Request) -> None:
        self.path, self._warn, self._is_training = request.path, request.warn, request.selection.names is None
        rows, places = self._parse(first)
        self._parsed = itertools.chain([(rows, places)], map(self._parse, rest))
        self._known = set(itertools.chain.from_iterable(rows))
        self.names = common_keys(rows, self.path, self._warn if self._is_training else None)
        if self._is_training:
            check_width(len(self.names), self.path)

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        known, folded = self._known.union(names), set(map(fold, names))
        for rows, places in self._parsed:
            new = set(itertools.chain.from_iterable(rows)) - known
            known |= new
            if unknown := {key for key in new if self._is_training or fold(key) in folded}:  # the rest are of no use
                line = next(place for row, place in zip(rows, places, strict=True) if not unknown.isdisjoint(row))
                keys = quote_all(sorted(unknown))
                self._warn(f"{self.path}, line {line}: ignored {keys}, which the start of the file does not have.")
            try:
                columns = {key: pa.array([row.get(key) for row in rows], pa.string()) for key in names}
            except UnicodeEncodeError as error:
                place = next(p for row, p in zip(rows, places, strict=True) if error.object in row.values())
                raise InvalidArgumentError(f"{self.path}, line {place}: half of a surrogate pair.") from error
            yield Chunk(self.path, "line", np.array(places, np.int64), columns, decimal=".")

    def _parse(self, block: LineBlock) -> tuple[list[_Object], list[int]]:
        rows, places = [], []
        for line, text in zip(
            block.filled_lines().tolist(), filter(None, block.data.decode().split("\n")), strict=True
        ):
            if text := text.strip().lstrip("\ufeff"):
                try:
                    rows.append(_flatten(_DECODER.decode(text)))
                except (ValueError, RecursionError) as error:
                    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                    raise InvalidArgumentError(
                        f"{self.path}, line {line}: {cause}. JSON Lines has one whole object on each line."
                    ) from error
                places.append(line)
        return rows, places


def _flatten(value: Any, prefix: str = "") -> _Object:
    if not isinstance(value, dict):
        raise ValueError("not an object")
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
