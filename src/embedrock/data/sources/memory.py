"""Reads data frames, Arrow's tables and streams, dicts of columns and lists of dicts. It imports no frame library."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.data.messages import quote
from embedrock.data.sources.chunks import Chunk, Reader, Request
from embedrock.data.sources.objects import Converter
from embedrock.data.sources.tables import TableReader
from embedrock.errors import InvalidArgumentError

_FORMS = "a path, a list of paths, a data frame, an Arrow table or stream, a dict of columns or a list of dicts"


class InMemory:
    """Implements `Part`."""

    def __init__(self, data: Any, path: str = "", *, omits_missing: bool = True) -> None:
        """With `omits_missing`, a column that none of a list's rows has is empty, and otherwise it is an error."""
        self._data, self._is_rows = data, isinstance(data, list | tuple)
        self.path = path or self.name_of(data)
        self._omits_missing = omits_missing and self._is_rows
        self.identity: Hashable = id(data)
        self.is_repeatable = isinstance(data, Sized)
        if self._is_rows:
            for number, row in enumerate(data, 1):
                if not isinstance(row, Mapping):
                    raise InvalidArgumentError(f"Data is {_FORMS}, but item {number} is a {type(row).__name__}.")
        elif not (_has_columns(data) or hasattr(data, "__arrow_c_stream__")):
            raise InvalidArgumentError(f"Data is {_FORMS}, but this is a {type(data).__name__}.")

    @staticmethod
    def name_of(data: Any) -> str:
        return "the list of rows" if isinstance(data, list | tuple) else f"the {type(data).__name__}"

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[tuple[Reader, Callable[[Chunk], float]]]:
        data, converter = self._data, Converter(request)
        if self._is_rows or _has_columns(data):
            if self._is_rows:
                arrays = list(converter.rows(data))
            else:
                arrays = [pair for name, values in self.columns() for pair in converter.column(name, values)]
            if not arrays:
                raise InvalidArgumentError(f"{self.path} has no columns.")
            data = pa.table([array for _, array in arrays], [name for name, _ in arrays])
        stream = data.to_reader() if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data)
        reader = TableReader(
            stream.schema, lambda names: (x.select(names) for x in stream), request, omits_missing=self._omits_missing
        )
        yield reader, lambda chunk: chunk.places[-1] / len(data) if self.is_repeatable else 0

    def columns(self) -> list[tuple[str, Any]]:
        """List the columns of a frame or a dict, and check that they make a table."""
        data = self._data
        columns = list((data.to_dict() if _is(data, "polars", "DataFrame") else data).items())
        if _is(data, "pandas", "DataFrame"):  # a named index is data, as it is in the frame's Parquet file
            levels = [(at, name) for at, name in enumerate(data.index.names) if name not in (None, *data.columns)]
            columns += [(name, data.index.get_level_values(at)) for at, name in levels]
        indexes = [values.index for _, values in columns if _is(values, "pandas", "Series")]
        for name, values in columns:
            where = f"{self.path}: column {quote(str(name))}"
            is_scalar = not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0
            if is_scalar or isinstance(values, str | bytes | Mapping | set | frozenset):
                raise InvalidArgumentError(f"{where} is a {type(values).__name__}. Put a single row in a list.")
            if len(values) != (rows := len(columns[0][1])):
                raise InvalidArgumentError(f"{where} has {len(values):,} values, but the first has {rows:,}.")
            if _is(values, "pandas", "Series") and not values.index.equals(indexes[0]):
                raise InvalidArgumentError(f"{where} has another index than the first series. Join them in a frame.")
        return [(str(name), values) for name, values in columns]


def as_lists(data: Any, names: Sequence[str], most_rows: int, *, converts: bool) -> tuple[list[Any], ...] | None:
    """Return columns of a small dict or frame as lists of Python's values, or None if that cannot be done cheaply."""
    if converts and _is(data, "pandas", "DataFrame") and data.size <= most_rows * len(names):
        if data.columns.is_unique:
            data = dict(zip(data.columns.tolist(), data.to_numpy(object).T.tolist(), strict=True))
    elif converts and _is(data, "polars", "DataFrame") and len(data) <= most_rows and {*names} <= {*data.columns}:
        data = {name: data.get_column(name).to_list() for name in names}
    if type(data) is not dict or not all(map(data.__contains__, names)):
        return None
    if set(map(type, columns := data.values())) != {list}:
        if not (converts and all(type(x) is list or _is_short_vector(x, most_rows) for x in columns)):
            return None
        data = {name: x if type(x) is list else x.tolist() for name, x in data.items()}
    rows, *others = set(map(len, data.values()))
    return tuple(map(data.__getitem__, names)) if 0 < rows <= most_rows and not others else None


def _is_short_vector(values: Any, most: int) -> bool:
    """Times are left out, since `tolist` makes integers of some."""
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biufUO" and len(values) <= most


def _has_columns(data: Any) -> bool:
    """Frames are converted column by column, so that one that is not used may have any type."""
    return isinstance(data, Mapping) or _is(data, "pandas", "DataFrame") or _is(data, "polars", "DataFrame")


def _is(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))
