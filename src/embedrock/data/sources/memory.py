"""Reads data frames, Arrow's tables and streams, dicts of columns and lists of dicts. It imports no frame library."""

import contextlib
import datetime
import decimal
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.data.messages import quote
from embedrock.data.sources.chunks import Chunk, Reader, Request, Selection
from embedrock.data.sources.names import check_width, common_keys, fold
from embedrock.data.sources.tables import TableReader
from embedrock.data.sources.text import bytes_to_text
from embedrock.errors import InvalidArgumentError

_FORMS = "a path, a list of paths, a data frame, an Arrow table or stream, a dict of columns or a list of dicts"
_TYPED = (int, float, str, bytes, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, np.generic)
_LISTS = (list, tuple, set, frozenset, np.ndarray)


class InMemory:
    """Implements `Part`."""

    def __init__(self, data: Any) -> None:
        self._data, self._is_rows = data, isinstance(data, list | tuple)
        self.path = "the list of rows" if self._is_rows else f"the {type(data).__name__}"
        self.identity: Hashable = id(data)
        self.is_repeatable = isinstance(data, Sized)
        if self._is_rows:
            for number, row in enumerate(data, 1):
                if not isinstance(row, Mapping):
                    raise InvalidArgumentError(f"Data is {_FORMS}, but item {number} is a {type(row).__name__}.")
        elif not (isinstance(data, Mapping) or _is_pandas(data) or hasattr(data, "__arrow_c_stream__")):
            raise InvalidArgumentError(f"Data is {_FORMS}, but this is a {type(data).__name__}.")

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[tuple[Reader, Callable[[Chunk], float]]]:
        data = self._data
        if self._is_rows or isinstance(data, Mapping) or _is_pandas(data):
            data = self._to_table(request)
        stream = data.to_reader() if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data)
        reader = TableReader(
            stream.schema, lambda names: (x.select(names) for x in stream), request, omits_missing=self._is_rows
        )
        yield reader, lambda chunk: chunk.places[-1] / len(data) if self.is_repeatable else 0

    def _to_table(self, request: Request) -> pa.Table:
        """Convert the columns that will be read, and leave the others empty."""
        data, is_wanted = self._data, _wanted(request.selection)
        if self._is_rows:
            keys = common_keys(data, request.path, request.warn if request.selection.names is None else None)
            columns = [(key, [row.get(key) for row in data] if is_wanted(str(key)) else data) for key in keys]
        else:
            columns = list(data.items())
            if _is_pandas(data):  # a named index is data, as it is in the frame's Parquet file
                levels = [name for name in data.index.names if name is not None and name not in data.columns]
                columns += [(name, data.index.get_level_values(name)) for name in levels]
            check_width(len(columns), self.path)
        if not columns:
            raise InvalidArgumentError(f"{self.path} has no columns.")
        arrays: list[pa.Array] = []
        for name, values in columns:
            where = f"{self.path}: column {quote(str(name))}"
            is_scalar = not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0
            if is_scalar or isinstance(values, str | bytes | Mapping | set | frozenset):
                raise InvalidArgumentError(f"{where} is a {type(values).__name__}. Put a single row in a list.")
            if len(values) != len(columns[0][1]):
                raise InvalidArgumentError(f"{where} has {len(values):,} values, but the first has {len(arrays[0]):,}.")
            try:
                arrays.append(_column(values) if is_wanted(str(name)) else pa.nulls(len(values)))
            except (UnicodeEncodeError, RecursionError) as error:
                raise InvalidArgumentError(f"{where} cannot be read: {error}.") from error
        return pa.table(arrays, [str(name) for name, _ in columns])


def _is_pandas(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _wanted(selection: Selection) -> Callable[[str], bool]:
    """Make a test for the names that may be read. `user` is among them if `user.country` is."""
    if selection.names is None:
        return lambda name: name not in selection.skipped
    stems = {fold(stem) for name in selection.names for stem in itertools.accumulate(name.split("."), "{}.{}".format)}
    return lambda name: fold(name) in stems


def _column(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a series or an array that knows its type, without a copy if possible, or else each Python value."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if not hasattr(values, "__array_priority__") and hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if hasattr(values, "dtype") and values.dtype != object:
        with contextlib.suppress(pa.ArrowException):  # such as a matrix, or a categorical of mixed types
            if not isinstance((array := pa.array(values, from_pandas=True)).type, pa.ExtensionType):
                return array
    return _from_objects(list(values))


def _from_objects(values: list[Any]) -> pa.Array:
    """Keep one type if the values share it. Otherwise write them as text, so that none is coerced into another."""
    kinds = set(map(type, values)) - {type(None)}
    if any(issubclass(kind, Mapping) for kind in kinds):
        rows = [value if isinstance(value, Mapping) else {} for value in values]
        keys = common_keys(rows, "A column of dicts", None)
        fields = [_from_objects([row.get(key) for row in rows]) for key in keys]
        return pa.StructArray.from_arrays(fields, list(map(str, keys))) if keys else pa.nulls(len(values))
    if any(issubclass(kind, _LISTS) for kind in kinds):
        lists: list[Collection[Any]] = [value if isinstance(value, _LISTS) else [value] for value in values]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _from_objects([item for items in lists for item in items]))
    if kinds <= {int, float} or (len(kinds) == 1 and issubclass(kinds.pop(), _TYPED)):
        with contextlib.suppress(pa.ArrowException, OverflowError):  # such as an integer that a float would round
            return pa.array(values, from_pandas=True)
    return pa.array([bytes_to_text(x) if isinstance(x, bytes) else str(x) for x in values], pa.large_string())
