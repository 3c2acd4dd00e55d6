"""Converts series, arrays and Python's values to Arrow, so that no value is coerced by those in other rows."""

import contextlib
import datetime
import decimal
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.data.messages import quote
from embedrock.data.sources.chunks import Request
from embedrock.data.sources.names import common_keys, fold
from embedrock.data.sources.text import ITEM_END, bytes_to_text
from embedrock.errors import InvalidArgumentError

_TYPED = (int, float, str, bytes, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, np.generic)
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_MOST_SPELLINGS = 10
_NAMED_KEYS = 100  # up to this many keys become empty columns if they are not read, so that messages can name them

Columns = Iterator[tuple[str, pa.Array | pa.ChunkedArray]]


class Converter:
    """Converts the columns that will be read, and leaves the others empty. Dicts become columns, named with dots."""

    def __init__(self, request: Request) -> None:
        self._request, self._names = request, request.selection.names
        stems = (stem for name in self._names or () for stem in itertools.accumulate(name.split("."), "{}.{}".format))
        self._stems = set(map(fold, stems))

    def rows(self, rows: Sequence[Mapping[Any, Any]], prefix: str = "") -> Columns:
        where = self._request.path + (f", column {quote(prefix[:-1])}" if prefix else "")
        keys = common_keys(rows, where, self._request.warn if self._names is None else None)
        if self._names is not None and len(keys) > _NAMED_KEYS:  # each spelling of a name would become a column
            spellings = Counter(fold(name) for key in keys if self._is_wanted(name := f"{prefix}{key}"))
            for name, count in spellings.items():
                if count > _MOST_SPELLINGS:
                    raise InvalidArgumentError(f"{where}: {count:,} keys could be the column {quote(name)}.")
        for index, key in enumerate(keys):
            if self._is_wanted(name := f"{prefix}{key}"):
                yield from self.column(name, [row.get(key) for row in rows])
            elif index < _NAMED_KEYS or self._names is None:
                yield name, pa.nulls(len(rows))

    def column(self, name: str, values: Any) -> Columns:
        try:
            array = _as_typed(values) if self._is_wanted(name) else pa.nulls(len(values))
            yield from self._objects(name, list(values)) if array is None else [(name, array)]
        except (UnicodeError, RecursionError, TypeError) as error:
            raise InvalidArgumentError(
                f"{self._request.path}: column {quote(name)} cannot be read: {error}."
            ) from error

    def _objects(self, name: str, values: list[Any]) -> Columns:
        inner: dict[str, pa.Array] = {}
        if has_dicts := any(issubclass(kind, Mapping) for kind in set(map(type, values))):
            inner = dict(self.rows([x if isinstance(x, Mapping) else {} for x in values], f"{name}."))
            values = [None if isinstance(x, Mapping) else x for x in values]
        array = _from_objects(values)
        if array.null_count == len(array):  # so any key that these rows lack is a missing value
            known = set(map(fold, inner))
            absent = (x for x in self._names or () if fold(x).startswith(f"{fold(name)}.") and fold(x) not in known)
            inner |= dict.fromkeys(absent, pa.nulls(len(array)))
        if array.null_count < len(array) or not (has_dicts and inner):
            yield name, array
        yield from inner.items()

    def _is_wanted(self, name: str) -> bool:
        return name not in self._request.selection.skipped if self._names is None else fold(name) in self._stems


def _as_typed(values: Any) -> pa.Array | pa.ChunkedArray | None:
    """Convert a series or an array that knows its type, without a copy if possible. Return None for others."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    with contextlib.suppress(pa.ArrowException, TypeError):  # such as a matrix, or a categorical of mixed types
        if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "index"):  # pandas would coerce its objects
            return None if str(getattr(values, "dtype", "")) == "Object" else pa.chunked_array(values)
        if getattr(values, "dtype", object) != np.dtype(object):
            array = pa.array(values, from_pandas=True)
            dtype = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
            return None if isinstance(dtype, pa.ExtensionType) else array  # pandas' periods and intervals are text
    return None


def _from_objects(values: list[Any]) -> pa.Array:
    """Keep one type if the values share it. Otherwise write them as text, as they would be in JSON."""
    if len(kinds := set(map(type, values)) - {type(None)}) > 1 or any(map(_means_missing, kinds)):
        values = [None if _means_missing(type(x)) or (isinstance(x, float) and x != x) else x for x in values]
        kinds = set(map(type, values)) - {type(None)}
    if kinds and all(issubclass(kind, _LISTS) for kind in kinds):
        lists = [() if value is None else value for value in values]
        offsets = np.cumsum([0, *map(len, lists)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _from_objects([item for items in lists for item in items]))
    if kinds and all(issubclass(kind, Mapping) for kind in kinds):
        return pa.nulls(len(values), pa.struct([]))  # inside lists, which makes those unusable
    if kinds <= {int, float} or (len(kinds) == 1 and issubclass(kinds.pop(), _TYPED)):
        with contextlib.suppress(pa.ArrowException, OverflowError, TypeError):  # as for an int that a float would round
            return pa.array(values, from_pandas=True)
    return pa.array([None if value is None else _text(value) for value in values], pa.large_string())


def _means_missing(kind: type) -> bool:
    return kind.__name__ in ("NAType", "NaTType")


def _text(value: Any) -> str:
    if isinstance(value, _LISTS):
        return "".join(_text(item) + ITEM_END for item in value)
    return bytes_to_text(value) if isinstance(value, bytes) else str(value)
