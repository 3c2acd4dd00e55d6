"""Defines a `Column` and its `ColumnKind`, whose `Fitter` learns from training rows and whose `Codec` encodes them."""

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from embedrock.data.columns.vocabulary import FIRST_VALUE
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn


class Role(enum.StrEnum):
    """Says what the model does with a column that is not a label."""

    FEATURE = "feature"
    IGNORED = "ignored"


@dataclass(frozen=True)
class Column:
    """Describes one column of the training data: how its values are read, and what they are used for."""

    name: str
    kind: "ColumnKind"
    reason: str  # why it has that kind or role, as the report shows it
    separator: str | None = None  # between the items of a list
    role: Role = Role.FEATURE

    @property
    def table(self) -> str:
        """The name of the table that the column's ids refer to. Each column has its own."""
        return self.name

    def to_stored(self) -> dict[str, Any]:
        """Describe the column for JSON. A column that is not a feature is stored with its role as its kind."""
        kind = self.kind.name if self.role is Role.FEATURE else self.role.value
        return {"name": self.name, "kind": kind, "reason": self.reason, "separator": self.separator}


class Encoded(NamedTuple):
    """Holds the int32 ids of one column of a chunk: one for each row, or else each row's list, end to end."""

    ids: np.ndarray
    lengths: np.ndarray | None = None  # of each row's list
    strays: np.ndarray | None = None  # a mask of the rows whose value is unreadable, and so counts as missing


@dataclass(frozen=True, eq=False)
class Codec(ABC):
    """Turns one column's values into rows of its table."""

    column: Column
    lookup: np.ndarray  # the array that is saved with the model: bucket edges, or sorted hashes

    @property
    def table_size(self) -> int:
        return FIRST_VALUE + len(self.lookup)

    @abstractmethod
    def encode(self, chunk: Chunk) -> Encoded:
        """Return the ids of the column's values. Several threads may call this at once."""


class Fitted(NamedTuple):
    """Holds what a `Fitter` has learned."""

    codec: Codec
    rare: float = 0.0  # the share of values that have no row of their own
    is_identifier: bool = False  # nearly every row has a value of its own, so the model could learn nothing from it


class Fitter(Protocol):
    """Learns one column's codec in one pass over the training rows."""

    def count(self, chunk: Chunk, sample: Chunk) -> Any:
        """Reduce a chunk, or the `sample` of its rows, to what `add` needs. Several threads may call this at once."""

    def add(self, counted: Any) -> None:
        """Accumulate one result of `count`."""

    def finish(self, rows: int, min_count: int) -> Fitted:
        """Build the codec after all `rows` rows. A value that occurs `min_count` times gets a row of its own."""


class ColumnKind(Protocol):
    """Defines one way to turn a column's values into rows of a table."""

    name: str  # as it is stored and shown
    is_list: bool  # whether a row has any number of ids, rather than exactly one

    def fitter(self, column: Column, sample: TextColumn) -> Fitter:
        """Start to learn a column. `sample` is drawn evenly from its training rows."""

    def restore(self, column: Column, lookup: np.ndarray) -> Codec:
        """Rebuild a codec from its saved `lookup`."""
