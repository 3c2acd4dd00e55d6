"""Makes the one pass over the training data: it keeps the tokens on disk, and counts and samples them on the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from embedrock.data.columns.encoder import Rows, Schema
from embedrock.data.columns.hashing import hash_columns, hash_rows
from embedrock.data.columns.kinds.base import Fitted, Past, Tokens
from embedrock.data.columns.kinds.category import Sharer
from embedrock.data.columns.sampling import Sample, sample_size
from embedrock.data.dataset.findings import Findings
from embedrock.data.dataset.passes import Passes
from embedrock.data.dataset.splits import TENTH, Split, hold_where, last_training_moment
from embedrock.data.dataset.storage import Spool
from embedrock.data.messages import Warn
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.runs import gather_rows
from embedrock.data.sources.chunks import Chunk
from embedrock.dtypes import uint64
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import add_up, gather, keeping_touch

T = TypeVar("T")

_TOKEN_CELLS = 4_000_000  # it decides the edges of buckets, so a run that is resumed needs the same
_TIMES = 10_000_000
_COPY_SAMPLE = 50_000  # rows
_TELLING_COLUMNS = 8  # those with the most values, which are enough to choose rows at random


class Kept(NamedTuple):
    """Holds some consecutive rows, as they wait on disk."""

    labels: np.ndarray
    columns: dict[str, Tokens]  # as the fitters keep them
    held: np.ndarray  # the mask of the validation rows
    start: int  # how many training rows come before them


class Survey:
    """Reads chunks as `schema` says. That may be a wrong guess, so a value that it cannot read only sets `error`.

    With several ranks, each keeps its own rows, and all end with the counts and the samples of all.
    """

    def __init__(
        self,
        chunks: Iterable[Chunk],
        schema: Schema,
        split: Split,
        passes: Passes,
        seed: int,
        past: Mapping[str, Past],
        *,
        counts_held: bool = False,
    ) -> None:
        self.schema, self._seed, self._exchange = schema, seed, passes.source.exchange
        self.error: InvalidArgumentError | None = None
        self.spool, self.findings = Spool[Kept](), Findings()
        self._counts_held, self.digest = counts_held, 0 if past else None  # of the values, whatever their ids
        self.items = 0  # in all lists
        self.fitted: dict[str, Fitted] = {}
        self._fitters = {
            column.name: column.kind.fitter(column, past.get(column.table))
            for column in schema.used
            if not column.shares
        }
        self.sharers = {column.name: Sharer(self._fitters[column.table]) for column in schema.used if column.shares}
        size = sample_size(len(schema.labels) + len(schema.columns), _TOKEN_CELLS)
        self._sample = Sample[Any](size, _take, passes.start - (0 if counts_held else split.held_before))
        for rows, held in split.masks(self._read(chunks)):
            self._add(rows, held)
        if self._exchange.size > 1:
            self._merge()

    @property
    def train_rows(self) -> int:
        return self._sample.rows

    def fit(self, min_count: int) -> dict[str, Fitted]:
        _, sample = self.sample()

        def finish(name: str) -> Fitted:
            least = 1 if name == self.schema.item else min_count  # every item can be recommended
            return self._fitters[name].finish(sample[name], self.train_rows, least)

        for fitter in self._fitters.values():
            fitter.merge(self._exchange)
        for sharer in self.sharers.values():
            sharer.merge(self._exchange)
        self.fitted = dict(zip(self._fitters, map_ahead(finish, self._fitters), strict=True))
        for column in (column for column in self.schema.used if column.shares):
            self.fitted[column.name] = self.sharers[column.name].finish(self.fitted[column.table], self.train_rows)
        return self.fitted

    def sample(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the first label and each column's `Tokens.by_row`, for an even sample of the training rows."""
        labels, *columns = np.concatenate(self._sample.parts()).T.copy()
        return labels.view(np.float64), dict(zip((column.name for column in self.schema.used), columns, strict=True))

    def hold_latest(self, warn: Warn) -> Split:
        """Hold out the latest moments, judging by an even part of the rows if there are very many."""
        step = self.train_rows // _TIMES + 1
        times = self._of_all(kept.labels[-kept.start % step :: step, -1].copy() for kept in self.spool)
        moment = last_training_moment(np.concatenate(times), warn)
        return hold_where(lambda: (kept.labels[:, -1] > moment for kept in self.spool), self._exchange)

    def hold_by_content(self, names: Sequence[str], sample: np.ndarray) -> Split:
        """Hold out a tenth of the rows, each with all its copies, given the hashes from `sample_by_content`."""
        ranks = np.sort(hash_rows(sample, self._seed))
        limit = max(ranks[len(ranks) // TENTH], ranks[0] + 1)
        return hold_where(
            lambda: (hash_rows(self._hashes(kept, names), self._seed) < limit for kept in self.spool), self._exchange
        )

    def sample_by_content(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, float]:
        """Sample rows with all their copies. Return their first labels, hashes of these columns, and their share."""
        telling = sorted(names, key=lambda name: -len(self.fitted[name].lookup))[:_TELLING_COLUMNS]
        share = min(1.0, _COPY_SAMPLE / self.train_rows)

        def sample(index: int) -> tuple[np.ndarray, np.ndarray]:
            kept = self.spool[index]
            rows = np.flatnonzero(hash_rows(self._hashes(kept, telling), seed=0) / 2.0**64 <= share)
            return kept.labels[rows, 0], self._hashes(kept, names, rows)

        labels, hashes = map(np.concatenate, zip(*self._of_all(map_ahead(sample, range(len(self.spool)))), strict=True))
        return labels, hashes, share

    def _hashes(self, kept: Kept, names: Sequence[str], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        def tokens(name: str) -> Tokens:
            own, numbers = kept.columns[name], self.fitted[name].numbers
            return own if numbers is None else replace(own, values=numbers[own.values])

        return hash_columns([tokens(name).by_row(rows) for name in names], len(kept.labels[rows]))

    def _of_all(self, own: Iterable[T]) -> list[T]:
        return [item for items in gather(self._exchange, [*keeping_touch(self._exchange, own)]) for item in items]

    def _merge(self) -> None:
        if self.error:  # several ranks make no guess
            raise self.error
        self._sample.merge(self._exchange)
        self.findings.merge(self._exchange)
        self.items, digest = add_up(self._exchange, self.items, self.digest or 0)
        self.digest = None if self.digest is None else digest % 2**64

    def _read(self, chunks: Iterable[Chunk]) -> Iterator[Rows]:
        def read(chunk: Chunk) -> Rows | InvalidArgumentError:
            try:
                return self.schema.read(chunk)
            except InvalidArgumentError as error:
                return error

        for rows in map_ahead(read, chunks):
            if isinstance(rows, InvalidArgumentError):
                self.error = rows
                return
            yield rows

    def _add(self, rows: Rows, held: np.ndarray) -> None:
        weights, labels = (~held | self._counts_held).view(np.uint8), rows.labels[:, 0]
        with Tasks() as tasks:
            kept = {name: fitter.add(rows.columns[name], weights, tasks) for name, fitter in self._fitters.items()}
        for name, owner in ((column.name, column.shares) for column in self.schema.used if column.shares):
            with Tasks() as tasks:
                kept[name] = self.sharers[name].add(rows.columns[name], rows.columns[owner], weights, tasks)
        self.spool.append(Kept(rows.labels, kept, held, self.train_rows))
        self.findings.add_rows(rows)
        self.items += sum(int((x.lengths * weights).sum()) for x in rows.columns.values() if x.lengths is not None)
        training = np.flatnonzero(weights)
        columns = [labels.astype(np.float64), *(tokens.by_row() for tokens in rows.columns.values())]
        if self.digest is not None:
            self.digest += int(hash_columns(columns, len(rows)).sum())
            self.digest %= 2**64
        self._sample.add(columns, self._sample.next_hashes(len(training)), training)


def _take(part: list[np.ndarray] | np.ndarray, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Take rows as a matrix, from a chunk's columns or from an earlier such matrix."""
    return gather_rows(part, rows, uint64) if isinstance(part, list) else part.take(rows, axis=0)
