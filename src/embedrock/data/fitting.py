"""Learns an `Encoder` from the training rows: types from an even sample of them, vocabularies from all."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from embedrock import arguments
from embedrock.data.chunks import ITEM_END, Cells, Chunk, Warn, match_names, quote, quote_all
from embedrock.data.columns import Column, split_lists
from embedrock.data.encoder import Encoder, keys_of
from embedrock.data.hashing import hash_rows
from embedrock.data.inference import infer_column, is_row_number
from embedrock.data.labels import Label, guess_label_name, infer_label
from embedrock.data.numbers import guess_numbers, read_numbers
from embedrock.data.parallel import map_ahead
from embedrock.data.vocabulary import Counter, bucket_edges
from embedrock.errors import InvalidArgumentError

_SAMPLE_ROWS = 50_000
_SAMPLE_CELLS = 4_000_000
_ONE_PER_ROW = 0.98  # a column with this many distinct values a row is an identifier, and teaches nothing
_FLAGGED = "set by a flag"


@dataclass(frozen=True, kw_only=True)
class ColumnChoices:
    """What the user has said about columns. Whatever is left open is inferred."""

    label: str | None = None
    positive: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    multi: Mapping[str, str] = field(default_factory=dict)  # column to separator
    min_count: int = 2

    def __post_init__(self) -> None:
        arguments.instance("--label", self.label, str | None, "the name of a column")
        arguments.instance("--positive", self.positive, str | None, "a value of the label, as text")
        arguments.instance("--multi", self.multi, Mapping, "a dict from column to separator")
        object.__setattr__(self, "min_count", arguments.integer("--min-count", self.min_count, at_least=1))
        for option in ("numeric", "categorical", "ignore"):
            names = getattr(self, option)
            arguments.instance(f"--{option}", names, str | list | tuple, "a list of names")
            object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))
        for text in (*self.numeric, *self.categorical, *self.ignore, *self.multi, *self.multi.values()):
            arguments.instance("Each column's name or separator", text, str, "text")
        for text in (self.positive or "", *self.multi.values()):
            if text.encode(errors="replace").decode() != text:
                raise InvalidArgumentError(f"--positive and --multi take UTF-8 text, which {quote(text)} is not.")


@dataclass(frozen=True, kw_only=True)
class ColumnSummary:
    """What the training rows held in one column."""

    missing: float  # the share of rows without a value
    rare: float  # the share of values that have no row of their own
    distinct: int | None  # not counted for numbers
    examples: list[str]


def fit_encoder(
    chunks: Callable[[], Iterable[Chunk]], rows: int, choices: ColumnChoices, warn: Warn
) -> tuple[Encoder, dict[str, ColumnSummary]]:
    """`chunks()` yields the same `rows` rows each time that it is called, which is twice."""
    first = next(iter(chunks()))
    flagged = _flagged_columns(choices, first)
    label_name = _resolve(choices.label, first, "--label") if choices.label is not None else None
    if label_name is None:
        label_name = guess_label_name(list(first.columns), first.path)
    share = min(_SAMPLE_ROWS, max(1000, _SAMPLE_CELLS // len(first.columns))) / rows

    samples = _draw_samples(chunks(), share)
    label = _choose_label(label_name, samples.pop(label_name), flagged, choices.positive)
    tallies = [_Tally(_choose(name, sample, flagged.get(name), rows, warn)) for name, sample in samples.items()]

    def count(part: tuple[Chunk, np.ndarray]) -> list[_Counted]:
        label.read(part[0])  # fail on a bad label before any more work is done
        return [_count(tally.column, *part) for tally in tallies]

    for counted in map_ahead(count, _with_sampled_rows(chunks(), share)):
        for tally, addition in zip(tallies, counted, strict=True):
            tally.add(addition)

    columns, lookups, summaries = [], {}, {}
    for tally in tallies:
        column, lookup, summaries[tally.column.name] = tally.finish(rows, samples[tally.column.name], choices.min_count)
        columns.append(column)
        if column.kind != "ignored":
            lookups[column.name] = lookup
    if not lookups:
        reasons = "".join(f"; {quote(column.name)} is ignored ({column.reason})" for column in columns[:10])
        raise InvalidArgumentError(f"{first.path} has no column to learn from, other than the label{reasons}.")
    return Encoder(label, columns, lookups), summaries


def _resolve(name: str, chunk: Chunk, flag: str) -> str:
    names = list(chunk.columns)
    if not (found := match_names([name], names, chunk.path)):
        raise InvalidArgumentError(f"{flag}: {chunk.path} has no column {quote(name)}. It has {quote_all(names)}.")
    return names[found[name]]


def _flagged_columns(choices: ColumnChoices, chunk: Chunk) -> dict[str, Column]:
    wishes = [
        *(("--numeric", Column(name=name, kind="number", reason=_FLAGGED)) for name in choices.numeric),
        *(("--categorical", Column(name=name, kind="category", reason=_FLAGGED)) for name in choices.categorical),
        *(("--ignore", Column(name=name, kind="ignored", reason=_FLAGGED)) for name in choices.ignore),
        *(("--multi", Column(name=n, kind="list", reason=_FLAGGED, separator=s)) for n, s in choices.multi.items()),
    ]
    columns: dict[str, Column] = {}
    for flag, column in wishes:
        name = _resolve(column.name, chunk, flag)
        if name in columns and columns[name].kind != column.kind:
            raise InvalidArgumentError(f"{flag}: another flag has already made {quote(name)} {columns[name].kind}.")
        if column.separator == "":
            raise InvalidArgumentError(f"--multi: give {quote(name)} a separator, as in --multi 'genres=|'.")
        columns[name] = dataclasses.replace(column, name=name)
    return columns


def _choose_label(name: str, sample: Cells, flagged: Mapping[str, Column], positive: str | None) -> Label:
    if name in flagged and flagged[name].kind != "number":
        raise InvalidArgumentError(f"{quote(name)} is the label, so the only other flag that may name it is --numeric.")
    return infer_label(name, sample, numeric=name in flagged, positive=positive)


def _choose(name: str, sample: Cells, flagged: Column | None, rows: int, warn: Warn) -> Column:
    if flagged:
        numbers = guess_numbers(sample.values.drop_null())
        is_id = flagged.kind == "category" and np.all(numbers == np.rint(numbers))
        return dataclasses.replace(flagged, kind="integer id") if is_id else flagged
    column = infer_column(name, sample, warn)
    if column.kind != "list" and not column.reason.endswith("measurement") and is_row_number(sample, rows):
        return Column(name=name, kind="ignored", reason="one value per row")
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

    def __init__(self, column: Column) -> None:
        self.column = column
        self._missing = 0
        self._counter = Counter()
        self._numbers: list[np.ndarray] = []

    def add(self, counted: _Counted) -> None:
        self._missing += counted.missing
        if counted.numbers is not None:
            self._numbers.append(counted.numbers)
        if counted.keys is not None:
            self._counter.add(*counted.keys)

    def finish(self, rows: int, sample: Cells, min_count: int) -> tuple[Column, np.ndarray, ColumnSummary]:
        column = self.column
        keys, counts = self._counter.totals()
        lookup = keys[counts >= min_count]
        if column.kind == "number":
            numbers = np.concatenate(self._numbers)
            lookup = bucket_edges(numbers[~np.isnan(numbers)])
            if np.isnan(numbers).all() and not sample.missing.all():
                raise InvalidArgumentError(f"--numeric: column {quote(column.name)} holds words, not numbers.")
        elif column.reason != _FLAGGED and self._missing == rows:
            column = Column(name=column.name, kind="ignored", reason="empty")
        elif column.reason != _FLAGGED and column.kind != "list" and len(keys) >= _ONE_PER_ROW * rows:
            column = Column(name=column.name, kind="ignored", reason="one value per row")

        commonest = sample.values.take(np.argsort(-sample.counts(), kind="stable")[:4]).drop_null().to_pylist()
        summary = ColumnSummary(
            missing=self._missing / rows,
            rare=float(counts[counts < min_count].sum() / max(1, counts.sum())),
            distinct=len(keys) or None,
            examples=[text.strip(ITEM_END).replace(ITEM_END, "|")[:60] for text in commonest[:3]],
        )
        return column, lookup, summary
