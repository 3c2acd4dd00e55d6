"""Defines the `Schema`, which says how columns are read, and the `Encoder`, which is saved with a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from embedrock.data.columns.kinds.base import Codec, Column, ColumnKind, Role, Tokens
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.lists import LIST
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.labels import LABELS, Label
from embedrock.data.columns.rules import Rules
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk, Selection

KINDS: dict[str, ColumnKind] = {kind.name: kind for kind in (CATEGORY, INTEGER_ID, NUMBER, LIST, DATE)}


@dataclass(frozen=True)
class Rows:
    """Holds a chunk as tokens."""

    path: str
    labels: np.ndarray  # [rows, labels]
    negatives: set[str]  # the label's values other than `--positive`
    columns: dict[str, Tokens]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Schema:
    labels: Sequence[Label]
    columns: Sequence[Column]  # in the data's order, ignored ones too

    @property
    def rules(self) -> Rules:
        return self.columns[0].rules

    @property
    def used(self) -> list[Column]:
        """The columns in use, in the order of `Examples`: those with one id, and then the lists."""
        return sorted((c for c in self.columns if c.role is Role.FEATURE), key=lambda column: column.kind.is_list)

    def read(self, chunk: Chunk, *, labelled: bool = True) -> Rows:
        """Read the columns in use. Unless `labelled`, the labels are zeros. Several threads may call this at once."""
        labels = [label.read(chunk) if labelled else np.zeros(len(chunk), np.float32) for label in self.labels]
        with Tasks() as tasks:
            columns = {column.name: column.kind.read(chunk, column, tasks) for column in self.used}
        negatives = self.labels[0].negatives(chunk) if labelled else set()
        return Rows(chunk.path, np.stack(labels, axis=1), negatives, columns)

    @staticmethod
    def from_stored(description: Mapping[str, Any]) -> "Schema":
        """Read what `Encoder.to_stored` describes. A bad description raises `KeyError` or `TypeError`."""
        label, rules = description["label"], Rules(description.get("rules", Rules.FIRST))
        return Schema([LABELS[label["task"]](**label)], [_column(rules, **column) for column in description["columns"]])


def _column(rules: Rules, kind: str, **rest: Any) -> Column:
    if kind == Role.IGNORED:
        return Column(kind=CATEGORY, role=Role.IGNORED, rules=rules, **rest)
    return Column(kind=KINDS[kind], rules=rules, **rest)


class Usual(NamedTuple):
    """Holds what to expect of a column in data that is like the training rows."""

    missing: float  # the share of rows
    unseen: float  # the share of values


@dataclass(frozen=True, eq=False)
class Encoder(Schema):
    """Holds all that was learned about the columns, so that later data is encoded as the training data was."""

    lookups: Mapping[str, np.ndarray]  # by table: the edges of its buckets, or the sorted keys of its values
    decimal: str | None = None  # for files that do not show their decimal mark
    order: Sequence[str] = ()  # of the labels and the columns in the training data
    usual: Mapping[str, Usual] = field(default_factory=dict)  # by column
    negatives: Sequence[str] | None = None  # the label's values other than `--positive`, unless they are many
    features: list[Codec] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", [c.kind.codec(c, self.lookups[c.table]) for c in self.used])

    def selection(self, *more: str, labelled: bool) -> Selection:
        """Select the columns in use, and `more`."""
        labels = [label.name for label in self.labels]
        return Selection(
            names=list(dict.fromkeys([*(column.name for column in self.used), *labels * labelled])),
            copied=more,
            label=labels[0],
            trained=labels + [column.name for column in self.columns],
            order=self.order,
            decimal=self.decimal,
        )

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description for JSON, and arrays by name."""
        (label,) = self.labels
        description = {"label": asdict(label), "columns": [column.to_stored() for column in self.columns]}
        learned = {"decimal": self.decimal, "order": self.order, "negatives": self.negatives}
        usual = {name: list(shares) for name, shares in self.usual.items()}
        return {**description, "rules": int(self.rules), **learned, "usual": usual}, dict(self.lookups)

    @staticmethod
    def restore(description: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> "Encoder":
        """Invert `to_stored`. `read` returns an array by name."""
        schema = Schema.from_stored(description)
        lookups = {column.table: read(column.table) for column in schema.used}
        learned = {key: description[key] for key in ("decimal", "order", "negatives") if key in description}
        usual = {name: Usual(*shares) for name, shares in description.get("usual", {}).items()}
        return Encoder(schema.labels, schema.columns, lookups, usual=usual, **learned)
