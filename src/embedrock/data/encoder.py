"""The preprocessing that is saved with a model: from chunks of text to labels and ids."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedrock.data.chunks import Cells, Chunk
from embedrock.data.columns import Column, Kind, canonical, split_lists
from embedrock.data.examples import Examples, take_runs, transpose_runs
from embedrock.data.files import Files
from embedrock.data.hashing import hash_text
from embedrock.data.labels import Label
from embedrock.data.messages import Warn, plural, quote
from embedrock.data.numbers import read_numbers
from embedrock.data.parallel import map_ahead
from embedrock.data.vocabulary import FIRST_VALUE, MISSING, RARE, find_buckets, find_keys

_MOST_NAMED = 5  # columns in one warning


@dataclass
class Surprises:
    """What encoding met, by column: values with no row of their own, and words among numbers."""

    unseen: collections.Counter[str] = field(default_factory=collections.Counter)
    strays: collections.Counter[str] = field(default_factory=collections.Counter)
    first_stray: dict[str, str] = field(default_factory=dict)

    def merge(self, later: "Surprises") -> None:
        self.unseen += later.unseen
        self.strays += later.strays
        self.first_stray = later.first_stray | self.first_stray

    def warn_of_strays(self, warn: Warn) -> None:
        for name, count in self.strays.items():
            warn(f"{self.first_stray[name]}, which is not a number. It counts as missing ({count:,} such in all).")

    def warn_of_unseen(self, warn: Warn) -> None:
        if self.unseen:
            columns = ", ".join(f"{count:,} in {quote(name)}" for name, count in self.unseen.most_common(_MOST_NAMED))
            end = ", ..." if len(self.unseen) > _MOST_NAMED else "."
            warn(f"{plural(self.unseen.total(), 'value')} unseen or rare in training: {columns}{end}")


@dataclass(frozen=True, eq=False)
class Encoder:
    label: Label
    columns: Sequence[Column]  # in the file's order, ignored ones too
    lookups: Mapping[str, np.ndarray]  # by column: the edges of its buckets, or the sorted hashes of its values
    decimal: str | None = None  # for files that do not show their decimal mark

    @property
    def features(self) -> list[Column]:
        """The columns in use, in the order of `Examples`."""
        used = (column for column in self.columns if column.kind != "ignored")
        return sorted(used, key=lambda column: column.kind == "list")

    def table_size(self, column: Column) -> int:
        return FIRST_VALUE + len(self.lookups[column.name]) + (column.kind == "number")

    def read(self, files: Files, surprises: Surprises, *, labelled: bool) -> Iterator[Examples]:
        """Encode files as they are read. Without `labelled`, the labels are not needed and come back as zeros."""
        names = [column.name for column in self.features] + [self.label.name] * labelled
        trained = [self.label.name, *(column.name for column in self.columns)]
        return self.encode(files.read(names, self.label.name, trained, self.decimal), surprises)

    def encode(self, chunks: Iterable[Chunk], surprises: Surprises) -> Iterator[Examples]:
        for examples, met in map_ahead(self._encode_chunk, chunks):
            surprises.merge(met)
            yield examples

    def _encode_chunk(self, chunk: Chunk) -> tuple[Examples, Surprises]:
        surprises = Surprises()
        labels = self.label.read(chunk) if self.label.name in chunk.columns else np.zeros(len(chunk), np.float32)
        singles = [column for column in self.features if column.kind != "list"]
        lists = [column for column in self.features if column.kind == "list"]
        ids = np.empty((len(singles), len(chunk)), np.int32)
        for row, column in zip(ids, singles, strict=True):
            encode = self._encode_numbers if column.kind == "number" else self._encode_text
            row[:] = encode(chunk, column, surprises)

        lengths, items = np.empty((len(lists), len(chunk)), np.int32), [np.empty(0, np.int32)]
        for row, column in zip(lengths, lists, strict=True):
            row[:], listed = self._encode_lists(chunk, column, surprises)
            items.append(listed)
        by_example = transpose_runs(np.concatenate(items), lengths)
        return Examples(labels, ids.T.copy(), lengths.T.copy(), by_example), surprises

    def _encode_numbers(self, chunk: Chunk, column: Column, surprises: Surprises) -> np.ndarray:
        cells, numbers = chunk.columns[column.name], read_numbers(chunk, column.name)
        strays = np.isnan(numbers) & ~cells.missing
        if found := chunk.find(column.name, strays):
            surprises.strays[column.name] += int(cells.counts()[strays].sum())
            surprises.first_stray.setdefault(column.name, found)
        return find_buckets(self.lookups[column.name], numbers).take(cells.codes)

    def _encode_text(self, chunk: Chunk, column: Column, surprises: Surprises) -> np.ndarray:
        return _count_unseen(self._find(chunk.columns[column.name], column), column, surprises)

    def _encode_lists(self, chunk: Chunk, column: Column, surprises: Surprises) -> tuple[np.ndarray, np.ndarray]:
        cells = chunk.columns[column.name]
        items, lengths = split_lists(cells.values, column.separator or "|")
        ids = take_runs(self._find(items, column), lengths, cells.codes)
        return lengths[cells.codes], _count_unseen(ids, column, surprises)

    def _find(self, cells: Cells, column: Column) -> np.ndarray:
        rows = find_keys(self.lookups[column.name], keys_of(cells, column.kind))
        rows[cells.missing] = MISSING
        return rows.take(cells.codes)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description for JSON, and arrays by name."""
        columns = [dataclasses.asdict(column) for column in self.columns]
        description = {"label": dataclasses.asdict(self.label), "columns": columns, "decimal": self.decimal}
        return description, dict(self.lookups)

    @classmethod
    def from_stored(cls, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Encoder":
        columns = [Column(**column) for column in description["columns"]]
        return cls(Label(**description["label"]), columns, arrays, description.get("decimal"))


def keys_of(cells: Cells, kind: Kind) -> np.ndarray:
    """The key under which a vocabulary holds each of the column's `values`."""
    return hash_text(canonical(cells.values, kind))


def _count_unseen(ids: np.ndarray, column: Column, surprises: Surprises) -> np.ndarray:
    if count := int(np.count_nonzero(ids == RARE)):
        surprises.unseen[column.name] += count
    return ids
