"""Defines the `Encoder`, which is the preprocessing that is saved with a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from embedrock.data.columns.kinds.base import Codec, Column, ColumnKind, Role
from embedrock.data.columns.kinds.category import CATEGORY
from embedrock.data.columns.kinds.integer_id import INTEGER_ID
from embedrock.data.columns.kinds.lists import LIST
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.labels import LABELS, Label

KINDS: dict[str, ColumnKind] = {kind.name: kind for kind in (CATEGORY, INTEGER_ID, NUMBER, LIST)}


@dataclass(frozen=True, eq=False)
class Encoder:
    """Holds all that was learned about the columns, so that later data is encoded as the training data was."""

    labels: Sequence[Label]
    columns: Sequence[Column]  # in the data's order, ignored ones too
    lookups: Mapping[str, np.ndarray]  # by table: the edges of its buckets, or the sorted hashes of its values
    decimal: str | None = None  # for files that do not show their decimal mark

    @functools.cached_property
    def features(self) -> list[Codec]:
        """The codecs of the columns in use, in the order of `Examples`: those with one id, and then the lists."""
        used = [column for column in self.columns if column.role is Role.FEATURE]
        used.sort(key=lambda column: column.kind.is_list)
        return [column.kind.restore(column, self.lookups[column.table]) for column in used]

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description for JSON, and arrays by name."""
        (label,) = self.labels
        columns = [column.to_stored() for column in self.columns]
        return {"label": asdict(label), "columns": columns, "decimal": self.decimal}, dict(self.lookups)

    @staticmethod
    def from_stored(description: Mapping[str, Any], read: Callable[[str], np.ndarray]) -> "Encoder":
        """Invert `to_stored`. `read` returns an array by name. A bad description raises `KeyError` or `TypeError`."""
        label = LABELS[description["label"]["task"]](**description["label"])
        columns = [_restore_column(**column) for column in description["columns"]]
        lookups = {column.table: read(column.table) for column in columns if column.role is Role.FEATURE}
        return Encoder([label], columns, lookups, description.get("decimal"))


def _restore_column(name: str, kind: str, reason: str, separator: str | None = None) -> Column:
    if kind == Role.IGNORED:
        return Column(name, CATEGORY, reason, role=Role.IGNORED)
    return Column(name, KINDS[kind], reason, separator)
