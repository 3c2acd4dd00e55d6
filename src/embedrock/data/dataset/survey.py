"""Makes the one pass over the training data: it keeps the tokens on disk, and counts and samples them on the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock.data.columns.encoder import Rows, Schema
from embedrock.data.columns.hashing import hash_columns, hash_rows
from embedrock.data.columns.kinds.base import Fitted, Past, Tokens
from embedrock.data.columns.kinds.category import Sharer
from embedrock.data.columns.sampling import Sample, sample_size
from embedrock.data.dataset.findings import Findings
from embedrock.data.dataset.splits import Split
from embedrock.data.dataset.storage import Spool
from embedrock.data.parallel import Tasks, map_ahead
from embedrock.data.runs import gather_rows
from embedrock.data.sources.chunks import Chunk
from embedrock.dtypes import uint64
from embedrock.errors import InvalidArgumentError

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
    """Reads chunks as `schema` says. That may be a wrong guess, so a value that it cannot read only sets `error`."""

    def __init__(
        self,
        chunks: Iterable[Chunk],
        schema: Schema,
        split: Split,
        seed: int,
        past: Mapping[str, Past],
        *,
        counts_held: bool = False,
    ) -> None:
        self.schema = schema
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
        self._sample = Sample[Any](sample_size(len(schema.labels) + len(schema.columns), _TOKEN_CELLS), _take)
        for rows, held in split(self._read(chunks), seed):
            self._add(rows, held)

    @property
    def train_rows(self) -> int:
        return self._sample.rows

    def fit(self, min_count: int) -> dict[str, Fitted]:
        _, sample = self.sample()

        def finish(name: str) -> Fitted:
            least = 1 if name == self.schema.item else min_count  # every item can be recommended
            return self._fitters[name].finish(sample[name], self.train_rows, least)

        self.fitted = dict(zip(self._fitters, map_ahead(finish, self._fitters), strict=True))
        for column in (column for column in self.schema.used if column.shares):
            self.fitted[column.name] = self.sharers[column.name].finish(self.fitted[column.table], self.train_rows)
        return self.fitted

    def sample(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the first label and each column's `Tokens.by_row`, for an even sample of the training rows."""
        labels, *columns = np.concatenate(self._sample.parts()).T.copy()
        return labels.view(np.float64), dict(zip((column.name for column in self.schema.used), columns, strict=True))

    def times(self) -> np.ndarray:
        """Return the times of the rows, or of an even part of them if there are very many."""
        return np.concatenate([kept.labels[:: self.train_rows // _TIMES + 1, -1].copy() for kept in self.spool])

    def hashes(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield a hash of these columns for each row, a chunk at a time."""
        return (hash_columns([kept.columns[x].by_row() for x in names], len(kept.labels)) for kept in self.spool)

    def sample_by_content(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the first label and the `hashes` of some rows with all their copies, and the share of those."""
        telling = sorted(names, key=lambda name: -len(self.fitted[name].lookup))[:_TELLING_COLUMNS]
        share = min(1.0, _COPY_SAMPLE / self.train_rows)

        def sample(index: int) -> tuple[np.ndarray, np.ndarray]:
            labels, columns, *_ = self.spool[index]
            hashes = hash_rows(hash_columns([columns[name].by_row() for name in telling], len(labels)), seed=0)
            rows = np.flatnonzero(hashes / 2.0**64 <= share)
            return labels[rows, 0], hash_columns([columns[name].by_row(rows) for name in names], len(rows))

        labels, hashes = map(np.concatenate, zip(*map_ahead(sample, range(len(self.spool))), strict=True))
        return labels, hashes, share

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
