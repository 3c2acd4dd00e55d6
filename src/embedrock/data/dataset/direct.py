"""Encodes the few rows of a request in microseconds, with the kernels that encode a file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
from embedrock.data.columns.encoder import Encoder, Schema
from embedrock.data.columns.hashing import hash_plain, respell
from embedrock.data.columns.python_cells import ABSENT, OTHER, Form, PlainCells
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.vocabulary import MISSING, RARE
from embedrock.data.dataset.encoding import encode
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings, tally
from embedrock.data.sources.chunks import Selection
from embedrock.data.sources.memory import InMemory, as_lists
from embedrock.data.sources.options import Data, FileOptions
from embedrock.data.sources.source import Source
from embedrock.dtypes import float64, int32, int64
from embedrock.errors import InvalidArgumentError

MOST_CELLS = 1 << 19  # copying them holds the GIL, for about 10 ms


class _Column(Record):
    function, context, form = Field(), Field(), Field()


class DirectEncoder:
    """Gives the ids that `read_examples` would, without its cost for each column. Threads may share it."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._codecs = encoder, encoder.features
        self._names = tuple(codec.column.source for codec in self._codecs)
        self._places = {name: place for place, name in enumerate(self._names)}
        # Of the features that are derived from one column, only the last gets its cells.
        self._found = np.array([ABSENT if self._places[x] == i else OTHER for i, x in enumerate(self._names)], np.uint8)
        self._forms = np.array([codec.column.kind.form for codec in self._codecs], int64)
        self._converts = encoder.rules is not Rules.FIRST  # under the first rules, an array's type changes its ids
        self._finders = [codec.finder(float64) for codec in self._codecs if not codec.column.kind.is_list]
        singles = zip(self._finders, self._forms.tolist(), strict=False)  # the lists come last, and have no finder
        records = [
            _Column.pack(function=f.address, context=address_of(context), form=form) for (f, context), form in singles
        ]
        self._columns = np.array(records, int64)
        self._find_all = _find_all()

    def encode(self, data: Data, findings: Findings) -> Examples | None:
        """Return None unless the data is small, is in memory, and has every column under its exact name."""
        if (cells := self._copy(data)) is None or ABSENT in cells.found:
            return None
        rows, singles = len(cells.numbers) // len(self._names), len(self._finders)
        keys, marked = hash_plain(cells.offsets, cells.text)
        if marked is not None:
            self._respell(cells, keys, marked, rows)
        ids, counts = np.empty((singles, rows), int32), np.empty((len(self._names), 3), int64)
        arrays = map(address_of, (self._columns, keys, cells.numbers, ids, counts))
        self._find_all.call_holding_gil(*arrays, singles, rows)
        examples = Examples(
            np.zeros((rows, 1), np.float32),
            ids.T,
            np.empty((rows, 0), int32),
            np.empty(0, int32),
            np.empty((rows, 0), np.float32),
        )
        if OTHER in cells.found:
            others = [place for place, found in enumerate(cells.found) if found == OTHER]
            if (completed := self._with_others(data, others, examples, counts, findings)) is None:
                return None
            examples = completed
        findings.rows, findings.tally = rows, counts
        return examples

    def _copy(self, data: Data) -> PlainCells | None:
        most_rows = MOST_CELLS // len(self._names)
        if type(data) in (list, tuple):
            are_dicts = len(data) <= most_rows and set(map(type, rows := tuple(data))) == {dict}
            return PlainCells(rows, self._places, self._forms, self._found, len(rows)) if are_dicts else None
        lists = as_lists(data, self._names, most_rows, converts=self._converts)
        return PlainCells(lists, None, self._forms, self._found, len(lists[0])) if lists else None

    def _respell(self, cells: PlainCells, keys: np.ndarray, marked: np.ndarray, rows: int) -> None:
        """Hash the cells that have another spelling again, for all columns of a kind at once."""
        texts = pa.StringArray.from_buffers(len(keys), pa.py_buffer(cells.offsets), pa.py_buffer(cells.text))
        places: dict[Any, list[int]] = {}
        for place in set((marked // rows).tolist()):
            places.setdefault(self._codecs[place].column.kind, []).append(place)
        for kind, own in places.items():
            chosen = marked if len(places) == 1 else marked[np.isin(marked // rows, own)]
            keys[chosen] = respell(texts.take(chosen), kind.spelling(self._encoder.rules, "."))

    def _with_others(
        self, data: Data, places: Sequence[int], examples: Examples, counts: np.ndarray, findings: Findings
    ) -> Examples | None:
        """Fill in the columns that are not plain, by the general reader."""
        codecs, is_rows = [self._codecs[place] for place in places], isinstance(data, list | tuple)
        columns = {x: [row.get(x) for row in data] if is_rows else data[x] for x in (c.column.source for c in codecs)}
        source = Source([InMemory(columns, InMemory.name_of(data))], FileOptions(), findings.note)
        try:
            chunk, *more = source.chunks(Selection(names=list(columns)))
        except InvalidArgumentError:  # such as a dict in a cell, whose meaning depends on the other columns
            return None
        if more:
            return None
        read = Schema(self._encoder.labels, [codec.column for codec in codecs]).read(chunk, labelled=False)
        findings.add_rows(read)
        encoded = encode(list(read.columns.values()), [codec.encode for codec in codecs])
        counts[places] = tally(encoded)
        for place, column in zip(places, encoded, strict=True):
            if column.lengths is None:
                examples.ids[:, place] = column.values
        if rest := [column for column in encoded if column.lengths is not None or column.floats is not None]:
            return replace(Examples.from_columns(examples.labels, rest, np.arange(len(examples))), ids=examples.ids)
        return examples


@kernel
def _find_all(
    k: Kernel, columns: Expr, keys: Expr, numbers: Expr, ids: Expr, counts: Expr, count: Expr, rows: Expr
) -> None:
    """Find each column's ids, and `tally` them."""
    with k.loop(0, count) as place:
        column, own = _Column.at(k, columns, place), Array(k, ids, int32) + place * rows
        tokens = (column.form == Form.NUMBER).where(numbers, keys) + 8 * place * rows
        k.call(column.function, column.context, tokens, own.address, rows)
        missing, unseen = k.variable(0), k.variable(0)
        with k.loop(0, rows) as row:
            missing.value += k.word(own[row] == MISSING)
            unseen.value += k.word(own[row] == RARE)
        for index, total in enumerate((missing.value, unseen.value, rows - missing.value)):
            Array(k, counts)[3 * place + index] = total
