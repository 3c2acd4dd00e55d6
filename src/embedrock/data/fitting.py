"""Learns an `Encoder` from the training rows: types from an even sample of them, vocabularies from all."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedrock.data.choices import ColumnChoices
from embedrock.data.chunks import ITEM_END, Cells, Chunk
from embedrock.data.columns import Column, split_lists
from embedrock.data.encoder import Encoder, keys_of
from embedrock.data.hashing import hash_rows
from embedrock.data.inference import ONE_PER_ROW, infer_column
from embedrock.data.labels import Label, infer_label
from embedrock.data.messages import Warn, quote
from embedrock.data.numbers import guess_numbers, read_numbers
from embedrock.data.parallel import map_ahead
from embedrock.data.vocabulary import KeyCounter, bucket_edges
from embedrock.errors import InvalidArgumentError

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 4_000_000
_NEARLY_ALL = 0.98  # a column with this many distinct values a row is an identifier, and teaches nothing


@dataclass(frozen=True, kw_only=True)
class ColumnSummary:
    """What the training rows held in one column."""

    missing: float  # the share of rows without a value
    rare: float  # the share of values that have no row of their own
    commonest: list[str]


def fit_encoder(
    chunks: Callable[[], Iterable[Chunk]], rows: int, choices: ColumnChoices, warn: Warn
) -> tuple[Encoder, dict[str, ColumnSummary]]:
    """`chunks()` yields the same `rows` rows each time that it is called."""
    first = next(iter(chunks()))
    names = list(first.columns)
    flagged, label_name = choices.flagged_columns(names, first.path), choices.label_name(names, first.path)
    share = min(_SAMPLE_ROWS, max(1000, _SAMPLE_CELLS // len(names))) / rows

    samples = _draw_samples(chunks(), share)
    label = _choose_label(label_name, samples.pop(label_name), flagged.get(label_name), choices.positive)
    tallies = [
        _Tally(_follow_flag(flagged[name], sample, warn), sample, flagged=True)
        if name in flagged
        else _Tally(infer_column(name, sample, rows, warn), sample, flagged=False)
        for name, sample in samples.items()
    ]

    def count(part: tuple[Chunk, np.ndarray]) -> list[_Counted]:
        label.read(part[0])  # fail on a bad label before any more work is done
        return [_count(tally.column, *part) for tally in tallies]

    for counted in map_ahead(count, _with_sampled_rows(chunks(), share)):
        for tally, addition in zip(tallies, counted, strict=True):
            tally.add(addition)

    columns, lookups, summaries = [], {}, {}
    for tally in tallies:
        column, lookup, summaries[tally.column.name] = tally.finish(rows, choices.min_count)
        columns.append(column)
        if column.kind != "ignored":
            lookups[column.name] = lookup
    if not lookups:
        reasons = "".join(f"; {quote(column.name)} is ignored ({column.reason})" for column in columns[:10])
        raise InvalidArgumentError(f"{first.path} has no column to learn from, other than the label{reasons}.")
    return Encoder(label, columns, lookups), summaries


def _choose_label(name: str, sample: Cells, flagged: Column | None, positive: str | None) -> Label:
    if flagged and flagged.kind != "number":
        raise InvalidArgumentError(f"{quote(name)} is the label, so the only other flag that may name it is --numeric.")
    return infer_label(name, sample, numeric=flagged is not None, positive=positive)


def _follow_flag(column: Column, sample: Cells, warn: Warn) -> Column:
    if column.kind == "category":
        numbers = guess_numbers(sample.values.drop_null())
        if np.all(numbers == np.rint(numbers)):
            return dataclasses.replace(column, kind="integer id")
    if column.separator and split_lists(sample.values, column.separator)[1].max(initial=0) == 1:
        warn(
            f"--multi: {quote(column.separator)} does not split the values of {quote(column.name)}, "
            f"such as {quote(sample.commonest(1)[0])}. Each is read as a list of one item."
        )
    return column


def _with_sampled_rows(chunks: Iterable[Chunk], share: float) -> Iterable[tuple[Chunk, np.ndarray]]:
    """Mark a share of the rows throughout: the first rows of a sorted file say little about the rest."""
    start = 0
    for chunk in chunks:
        yield chunk, np.flatnonzero(hash_rows(start + np.arange(len(chunk)), seed=0) / 2.0**64 <= share)
        start += len(chunk)


def _draw_samples(chunks: Iterable[Chunk], share: float) -> dict[str, Cells]:
    parts: dict[str, list[pa.StringArray]] = {}
    for chunk, sampled in _with_sampled_rows(chunks, share):
        for name, cells in chunk.columns.items():
            parts.setdefault(name, []).append(cells.take(sampled).texts())
    return {name: Cells.of(pa.concat_arrays(texts)) for name, texts in parts.items()}


@dataclass(frozen=True)
class _Counted:
    """One column of one chunk."""

    missing: int
    numbers: np.ndarray | None = None  # of the sampled rows
    keys: tuple[np.ndarray, np.ndarray] | None = None  # and the count of each


def _count(column: Column, chunk: Chunk, sampled: np.ndarray) -> _Counted:
    cells = chunk.columns[column.name]
    counts = cells.counts()
    missing = int(counts[cells.missing].sum())
    if column.kind == "ignored":
        return _Counted(missing)
    if column.kind == "number":
        return _Counted(missing, numbers=read_numbers(chunk, column.name)[cells.codes[sampled]])
    if column.separator:
        cells, lengths = split_lists(cells.values, column.separator)
        counts = np.bincount(cells.codes, np.repeat(counts, lengths), len(cells.values)).astype(np.int64)
    present = (counts > 0) & ~cells.missing
    return _Counted(missing, keys=(keys_of(cells, column.kind)[present], counts[present]))


class _Tally:
    """Gathers what one column's lookup and summary are made from."""

    def __init__(self, column: Column, sample: Cells, *, flagged: bool) -> None:
        self.column, self._sample, self._flagged = column, sample, flagged
        self._missing = 0
        self._counter = KeyCounter()
        self._numbers: list[np.ndarray] = []

    def add(self, counted: _Counted) -> None:
        self._missing += counted.missing
        if counted.numbers is not None:
            self._numbers.append(counted.numbers)
        if counted.keys is not None:
            self._counter.add(*counted.keys)

    def finish(self, rows: int, min_count: int) -> tuple[Column, np.ndarray, ColumnSummary]:
        """The column, which all of its rows may show to be useless; its lookup; and its summary."""
        column = self.column
        keys, counts = self._counter.totals()
        lookup = keys[counts >= min_count]
        if column.kind == "number":
            numbers = np.concatenate(self._numbers)
            lookup = bucket_edges(numbers[~np.isnan(numbers)])
            if np.isnan(numbers).all() and not self._sample.missing.all():
                raise InvalidArgumentError(f"--numeric: column {quote(column.name)} holds words, not numbers.")
        elif not self._flagged and self._missing == rows:
            column = Column(name=column.name, kind="ignored", reason="empty")
        elif not self._flagged and column.kind != "list" and len(keys) >= _NEARLY_ALL * rows:
            column = Column(name=column.name, kind="ignored", reason=ONE_PER_ROW)

        summary = ColumnSummary(
            missing=self._missing / rows,
            rare=float(counts[counts < min_count].sum() / max(1, counts.sum())),
            commonest=[text.strip(ITEM_END).replace(ITEM_END, "|")[:60] for text in self._sample.commonest(3)],
        )
        return column, lookup, summary
