"""Defines a `Column` and its `ColumnKind`, which reads `Tokens`. A `Fitter` learns those, and a `Codec` encodes them.

A method that takes `tasks` may leave its work to them, so its results are there only once they have run.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.rules import LATEST, Rules
from embedrock.data.columns.vocabulary import FIRST_VALUE, Finder
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.dtypes import DType
from embedrock.exchange import Exchange

_ALL = slice(None)


class Role(enum.StrEnum):
    """Says what the model does with a column that is not a label."""

    FEATURE = "feature"
    IGNORED = "ignored"
    TIME = "time"
    WEIGHT = "weight"


@dataclass(frozen=True)
class Column:
    """Describes one column of the training data: how its values are read, and what they are used for."""

    name: str
    kind: "ColumnKind"
    reason: str  # why it has that kind or role, as the report shows it
    separator: str | None = None  # between the items of a list
    role: Role = Role.FEATURE
    date_order: str | None = None  # that the training rows showed
    rules: Rules = LATEST
    derived_from: str | None = None
    shares: str | None = None  # the column whose values a sequence lists
    length: int | None = None  # of a vector, or the most of a sequence
    of_item: bool = False  # whether it goes to the item's tower

    @property
    def source(self) -> str:
        """The name of the column in the data."""
        return self.derived_from or self.name

    @property
    def table(self) -> str:
        """The name of the table that the column's ids refer to."""
        return self.shares or self.name

    def to_stored(self) -> dict[str, Any]:
        """Describe the column for JSON. A column that is not a feature is stored with its role as its kind."""
        kind = self.kind.name if self.role is Role.FEATURE else self.role.value
        more = {
            name: value
            for name in ("date_order", "derived_from", "shares", "length", "of_item")
            if (value := getattr(self, name))
        }
        return {"name": self.name, "kind": kind, "reason": self.reason, "separator": self.separator, **more}


@dataclass
class Tokens:
    """Holds one column of a chunk with its text gone: each value is a uint64 key, or a float64 number."""

    values: np.ndarray  # one for each row, or else each row's list, end to end
    lengths: np.ndarray | None = None  # of each row's list
    strays: int = 0  # values that are unreadable, and so count as missing
    first_stray: str | None = None  # its place and its text
    warning: str | None = None
    cells: pa.Array | None = None  # the values that the keys were made of
    floats: np.ndarray | None = None  # of a vector: float32 [rows, length]

    def by_row(self, rows: np.ndarray | slice = _ALL) -> np.ndarray:
        """Return a uint64 for each of `rows`, which is equal where the values are: a token's bits, or a list's hash."""
        if self.lengths is None:
            return self.values[rows].astype(f"{self.values.dtype.kind}8", copy=False).view(np.uint64)
        sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hash_rows(self.values, seed=0))])
        return np.asarray(np.diff(sums[np.r_[0, np.cumsum(self.lengths)]])[rows])


class Codec(ABC):
    """Turns one column's tokens into rows of its table."""

    def __init__(self, column: Column, lookup: np.ndarray) -> None:
        self.column = column
        self.lookup = (
            lookup  # the array that is saved with the model: bucket edges, or the keys in the order of their rows
        )

    @property
    def table_size(self) -> int:
        return FIRST_VALUE + len(self.lookup)

    @abstractmethod
    def finder(self, dtype: DType) -> Finder:
        """Return the kernel that encodes tokens of this type."""

    def encode(self, tokens: np.ndarray, ids: np.ndarray, tasks: Tasks) -> None:
        """Write an int32 for each token to `ids`. Several threads may call this at once."""
        tasks.add(*self.finder(tokens.dtype), tokens, ids, len(tokens))


Encode = Callable[[np.ndarray, np.ndarray, Tasks], None]
"""Works as `Codec.encode` does."""


class Past(NamedTuple):
    """Holds what an earlier model has learned of a column."""

    lookup: np.ndarray
    waiting: np.ndarray | None = None  # as in `Fitted`


class Fitted(NamedTuple):
    """Holds what a `Fitter` has learned."""

    lookup: np.ndarray
    encode: Encode  # for the tokens that the fitter has kept
    missing: float  # the share of the training rows that have no value
    rare: float = 0.0  # the share of values that have no row of their own
    unseen: float = 0.0  # the share of later values that will have none, if they are like these
    is_identifier: bool = False  # nearly every row has a value of its own, so the model could learn nothing from it
    waiting: np.ndarray | None = None  # uint64 [values, 2]: the key and the count of each that is still too rare
    numbers: np.ndarray | None = None  # for each token that this rank has kept, the one that a single process would


class Fitter(Protocol):
    """Learns one column's lookup in one pass."""

    def add(self, tokens: Tokens, weights: np.ndarray, tasks: Tasks) -> Tokens:
        """Take in some rows, and return them in a smaller form. A uint8 weight is 1, or 0 if the row is held out."""

    def merge(self, exchange: Exchange) -> None:
        """Take in what the other ranks' fitters have. All call this once, before they `finish`."""

    def finish(self, sample: np.ndarray, rows: int, min_count: int) -> Fitted:
        """Finish after `rows` training rows, given a sample of their `Tokens.by_row`. See `--min-count`."""


class ColumnKind(Protocol):
    """Defines one way to turn a column's values into rows of a table."""

    name: str  # as it is stored and shown
    is_list: bool  # whether a row has any number of ids, rather than exactly one
    form: Form  # which of Python's values need no `read`

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        """Read the column's values. Several threads may call this at once."""

    def fitter(self, column: Column, past: Past | None) -> Fitter: ...

    def codec(self, column: Column, lookup: np.ndarray) -> Codec: ...
