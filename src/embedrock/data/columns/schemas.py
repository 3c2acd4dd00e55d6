"""Decides how each column is read: as the user's flags say, or else as a sample of its values shows."""

from dataclasses import replace

import pyarrow as pa

from embedrock.data.columns import flags
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.inference import as_sequence, infer_column
from embedrock.data.columns.kinds.base import Column, Role
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.labels import ItemLabel
from embedrock.data.columns.sampling import TextSample
from embedrock.data.columns.time_inference import as_the_time
from embedrock.data.messages import Warn, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.names import check_distinct
from embedrock.errors import InvalidArgumentError


class SchemaFinder:
    """Checks the flags against the `first` chunk, and infers the rest from the chunks that are added to `sample`."""

    def __init__(
        self, choices: ColumnChoices, first: Chunk, earlier: Schema | None, *, is_fixed: bool, start: int
    ) -> None:
        """Keep the `earlier` schema if it `is_fixed` or the data has its columns. See `Sample` for `start`."""
        self._choices, self._path, self._date_order = choices, first.path, first.date_order
        self.names, self.sample = list(first.columns), TextSample(len(first.columns), start)
        self.commonest: dict[str, list[str]] = {}
        """Each column's most frequent values, as of the last `infer`."""
        if earlier and is_fixed:
            self.flagged = {column.name: column for column in earlier.columns}
            self._earlier: Schema | None = earlier
            return
        self.flagged, self._labels = flags.flagged_columns(choices, first), flags.label_names(choices, first)
        self._asides = flags.asides(choices.asides, self._labels, self.names, first.path)
        for name, column in first.columns.items():
            if pa.types.is_duration(column.type):  # whose sample would show only whole numbers, as ids have
                self.flagged.setdefault(name, Column(name, NUMBER, "has a unit"))
        names = {column.name for column in earlier.columns} | {earlier.labels[0].name} if earlier else None
        self._earlier = earlier if names == set(self.names) else None

    def infer(self, warn: Warn) -> Schema:
        sample_of, flagged = self.sample.columns(), self.flagged
        if self._earlier:
            self.commonest = {name: sample_of(name).commonest(3) for name in self.names}
            return self._earlier

        def infer(name: str) -> tuple[list[Column], list[str]]:
            sample, warnings = sample_of(name), list[str]()
            self.commonest[name] = sample.commonest(3)
            if name == self._asides.time:
                return as_the_time(flagged[name], sample, self._date_order, warnings.append), warnings
            if (column := flagged.get(name)) and column.shares:
                return [as_sequence(column, sample, sample_of(column.shares), warnings.append)], warnings
            if column:
                is_id = any(name == other.shares for other in flagged.values()) or (
                    choices.item and name in self._labels
                )
                return [
                    flags.refine(column, sample, self._date_order, warnings.append, may_be_dates=not is_id)
                ], warnings
            return [infer_column(name, sample, self.sample.rows, self._date_order, warnings.append)], warnings

        apart, choices = [] if self._choices.item else self._labels, self._choices  # an item is a feature too
        labels = [flags.choose_label(x, sample_of(x), flagged.get(x), choices.positive) for x in apart]
        columns = []
        for found, warnings in map_ahead(infer, [name for name in self.names if name not in apart]):
            columns += found
            for warning in warnings:
                warn(warning)
        if choices.item:
            labels, columns = [ItemLabel(self._labels[0])], flags.with_items(columns, choices, self._path)
        check_some_are_used(columns, self._path)
        check_distinct([*apart, *(column.name for column in columns)], f"{self._path}, with --time")
        return Schema([replace(x, optional=bool(self._choices.labels)) for x in labels], columns, asides=self._asides)


def check_some_are_used(columns: list[Column], path: str) -> None:
    if all(column.role is not Role.FEATURE or column.of_item for column in columns):
        reasons = "".join(
            f"; {quote(column.name)} is ignored ({column.reason})" for column in columns[:10] if not column.of_item
        )
        target = "item" if any(column.of_item for column in columns) else "label"
        raise InvalidArgumentError(f"{path} has no column to learn from, other than the {target}{reasons}.")


def read_alike(one: Schema, other: Schema) -> bool:
    """Tell whether two schemas give the same tokens."""

    def essentials(schema: Schema) -> list[Column]:
        read = [*schema.used, *(column for column in schema.columns if column.role is Role.TIME)]
        return [replace(c, reason="", kind=CATEGORY if c.kind is INTEGER_ID else c.kind) for c in read]

    return one.labels == other.labels and essentials(one) == essentials(other)
