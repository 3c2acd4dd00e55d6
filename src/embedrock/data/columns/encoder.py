"""Defines the `Schema`, which says how columns are read, and the `Encoder`, which is saved with a model."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from embedrock import lazy
from embedrock.data.columns import flags
from embedrock.data.columns.asides import Asides
from embedrock.data.columns.kinds.base import Codec, Column, ColumnKind, Role, Tokens
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.clock import CYCLES
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.lists import LIST
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.kinds.sequence import SEQUENCE
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.columns.labels import LABELS, ItemLabel, Label
from embedrock.data.columns.rules import Rules
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk, Selection
from embedrock.data.sources.names import match_names
from embedrock.errors import InvalidArgumentError

KINDS: dict[str, ColumnKind] = {
    kind.name: kind for kind in (CATEGORY, INTEGER_ID, NUMBER, LIST, DATE, SEQUENCE, VECTOR, *CYCLES)
}


@dataclass(frozen=True)
class Rows:
    """Holds a chunk as tokens."""

    path: str
    labels: np.ndarray  # [rows, labels and asides]
    negatives: set[str]  # the label's values other than `--positive`
    columns: dict[str, Tokens]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Schema:
    labels: Sequence[Label]
    columns: Sequence[Column]  # in the data's order, ignored ones too
    asides: Asides = field(default=Asides(), kw_only=True)

    @property
    def rules(self) -> Rules:
        return self.columns[0].rules

    @property
    def used(self) -> list[Column]:
        """The columns in use, in the order of `Examples`: those with one id, the lists, and then the sequences."""
        features = (column for column in self.columns if column.role is Role.FEATURE)
        return sorted(features, key=lambda column: (column.kind.is_list, bool(column.shares)))

    @property
    def inputs(self) -> dict[str, Column]:
        """The data's columns that the model reads, each with one of its features."""
        return {column.source: column for column in self.used}

    @property
    def float_widths(self) -> list[int]:
        """How many columns of `Examples.floats` each column in use has."""
        return [(column.length or 0) if column.kind is VECTOR else 0 for column in self.used]

    @property
    def item(self) -> str | None:
        """The column that a two-tower model retrieves."""
        return self.labels[0].name if isinstance(self.labels[0], ItemLabel) else None

    @property
    def item_place(self) -> int:
        return [column.name for column in self.used].index(self.labels[0].name)

    @property
    def has_several_labels(self) -> bool:
        """Whether `--labels` named them, even if it named one."""
        return self.labels[0].optional

    def unpack(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Split a matrix of labels into the labels, the weights and the groups. One label is a vector."""
        rest = iter(matrix.T[len(self.labels) :])
        weights, groups = (next(rest) if name else None for name in (self.asides.weight, self.asides.group))
        return matrix[:, : len(self.labels)] if self.has_several_labels else matrix[:, 0], weights, groups

    def read(self, chunk: Chunk, *, labelled: bool = True) -> Rows:
        """Read the columns in use. Unless `labelled`, the labels are zeros. Several threads may call this at once."""
        labels = [label.read(chunk) if labelled else np.zeros(len(chunk), np.float32) for label in self.labels]
        if len(unlabelled := np.flatnonzero(np.isnan(labels).all(axis=0))):
            raise InvalidArgumentError(
                f"{chunk.where(unlabelled[0])} has none of the labels. Give it one, or remove it."
            )
        labels += self.asides.read(chunk, self.columns) if labelled else ()
        with Tasks() as tasks:
            columns = {column.name: column.kind.read(chunk, column, tasks) for column in self.used}
        negatives = self.labels[0].negatives(chunk) if labelled else set()
        return Rows(chunk.path, np.stack(labels, axis=1), negatives, columns)

    @staticmethod
    def from_stored(description: Mapping[str, Any]) -> "Schema":
        """Read what `Encoder.to_stored` describes. A bad description raises `KeyError` or `TypeError`."""
        label, rules = description["label"], Rules(description.get("rules", Rules.FIRST))
        labels = [LABELS[x["task"]](**x, optional="labels" in description) for x in description.get("labels", [label])]
        columns = [_column(rules, **column) for column in description["columns"]]
        return Schema(labels, columns, asides=Asides(**description.get("asides", {})))


def _column(rules: Rules, kind: str, **rest: Any) -> Column:
    if kind in list(Role):
        return Column(kind=CATEGORY, role=Role(kind), rules=rules, **rest)
    return Column(kind=KINDS[kind], rules=rules, **rest)


class Usual(NamedTuple):
    """Holds what to expect of a column in data that is like the training rows."""

    missing: float  # the share of rows
    unseen: float  # the share of values


@dataclass(frozen=True, eq=False)
class Encoder(Schema):
    """Holds all that was learned about the columns, so that later data is encoded as the training data was."""

    lookups: Mapping[str, np.ndarray]  # by table: the edges of its buckets, or the keys of its values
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
        targets = [*labels, *filter(None, self.asides)] if labelled else []
        return Selection(
            names=list(dict.fromkeys([*self.inputs, *targets])),
            copied=more,
            label=labels[0],
            trained={*labels, *(column.name for column in self.columns if not column.derived_from)},
            order=self.order,
            decimal=self.decimal,
        )

    @property
    def for_queries(self) -> "Encoder":
        """The encoder of what a prediction needs: all columns but an item's."""
        return self._without_items if self.item else self

    @lazy.attribute
    def _without_items(self) -> "Encoder":
        return self.only([column.name for column in self.used if not column.of_item])

    @lazy.attribute
    def for_items(self) -> "Encoder":
        return self.only([column.name for column in self.used if column.of_item])

    def only(self, names: Collection[str]) -> "Encoder":
        return replace(self, columns=[c if c.name in names else replace(c, role=Role.IGNORED) for c in self.columns])

    def with_asides(self, named: Mapping[str, str | None]) -> "Encoder":
        """Return a copy with the asides that flags name, which may be columns that training did not have."""
        labels = [label.name for label in self.labels]
        twin = copy.copy(self)  # unlike `replace`, this shares the codecs' indexes
        known = [*labels, *(column.name for column in self.columns)]
        known += [name for name in named.values() if name and not match_names([name], known, "The model")]
        object.__setattr__(twin, "asides", flags.asides(named, labels, known, "The model"))
        return twin

    def describe_labels(self) -> dict[str, Any]:
        labels = [label.to_stored() for label in self.labels]
        return {"label": labels[0]} | ({"labels": labels} if self.has_several_labels else {})

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description for JSON, and arrays by name."""
        description = self.describe_labels() | {"columns": [column.to_stored() for column in self.columns]}
        description["asides"] = {role: name for role, name in self.asides._asdict().items() if name}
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
        return Encoder(schema.labels, schema.columns, lookups, usual=usual, asides=schema.asides, **learned)
