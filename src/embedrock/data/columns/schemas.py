"""Decides how each column is read: as the user's flags say, or else as a sample of its values shows."""

from dataclasses import replace

import pyarrow as pa

from embedrock.data.columns import flags
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.inference import infer_column
from embedrock.data.columns.kinds.base import Column, Role
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.sampling import TextSample
from embedrock.data.messages import Warn, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.errors import InvalidArgumentError


class SchemaFinder:
    """Checks the flags against the `first` chunk, and infers the rest from the chunks that are added to `sample`."""

    def __init__(self, choices: ColumnChoices, first: Chunk, earlier: Schema | None) -> None:
        self._choices, self._path, self._date_order = choices, first.path, first.date_order
        self.flagged, self._label = flags.flagged_columns(choices, first), flags.label_name(choices, first)
        self.names = list(first.columns)
        for name, column in first.columns.items():
            if pa.types.is_duration(column.type):  # whose sample would show only whole numbers, as ids have
                self.flagged.setdefault(name, Column(name, NUMBER, "has a unit"))
        self.sample = TextSample(len(self.names))
        names = {column.name for column in earlier.columns} | {earlier.labels[0].name} if earlier else None
        self._earlier = earlier if names == set(self.names) else None
        self.commonest: dict[str, list[str]] = {}
        """Each column's most frequent values, as of the last `infer`."""

    def infer(self, warn: Warn) -> Schema:
        sample_of, flagged = self.sample.columns(), self.flagged
        if self._earlier:
            self.commonest = {name: sample_of(name).commonest(3) for name in self.names}
            return self._earlier

        def infer(name: str) -> tuple[Column, list[str]]:
            sample, warnings = sample_of(name), list[str]()
            self.commonest[name] = sample.commonest(3)
            if name in flagged:
                return flags.refine(flagged[name], sample, self._date_order, warnings.append), warnings
            return infer_column(name, sample, self.sample.rows, self._date_order, warnings.append), warnings

        label = flags.choose_label(
            self._label, sample_of(self._label), flagged.get(self._label), self._choices.positive
        )
        columns = []
        for column, warnings in map_ahead(infer, [name for name in self.names if name != self._label]):
            columns.append(column)
            for warning in warnings:
                warn(warning)
        check_some_are_used(columns, self._path)
        return Schema([label], columns)


def check_some_are_used(columns: list[Column], path: str) -> None:
    if all(column.role is not Role.FEATURE for column in columns):
        reasons = "".join(f"; {quote(column.name)} is ignored ({column.reason})" for column in columns[:10])
        raise InvalidArgumentError(f"{path} has no column to learn from, other than the label{reasons}.")


def read_alike(one: Schema, other: Schema) -> bool:
    """Tell whether two schemas give the same tokens."""

    def essentials(schema: Schema) -> list[Column]:
        return [replace(c, reason="", kind=CATEGORY if c.kind is INTEGER_ID else c.kind) for c in schema.used]

    return one.labels == other.labels and essentials(one) == essentials(other)
