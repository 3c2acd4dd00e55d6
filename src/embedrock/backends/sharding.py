"""What a back end does for a sharded step, on the rank that has the batch.

That rank asks the owners of the rows for *shares*. Where bags are short, a share is one row, asked for once however
often the batch has its id. Where they are long, a share is the weighted sum of all that one rank holds of a bag. Either
way, a *cell* of the activations, which is a bag or one place of a sequence, is a sum of shares times scales.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from embedrock.backends.protocol import Backend, Bags, Buffer, Route, Scalar, TableBuffers
from embedrock.dtypes import DType

LONG_SHARE = 2  # bags are pooled by their owners if that leaves a share this many ids on average
LINE_FLOATS = 16  # each rank's answer is padded to whole cache lines


class Form(enum.IntEnum):
    """What the shares of one feature of one batch are."""

    ROWS = 0
    SUMS = 1
    WEIGHTED_SUMS = 2


class Ownership(NamedTuple):
    """Says which of the `holders` ranks from `first_rank` on has each row of a table."""

    first_rank: int
    holders: int
    rows: int | None
    """The size of the whole table. None means that its ids are raw keys, which go by `keys.holder_of`."""
    run: int
    """How many consecutive rows each rank holds. For raw keys, the salt of their hash."""
    counts_ids: bool = False
    """Whether the owner must see a repeated id each time, as it must to admit or evict keys by their frequency."""


class Partition(NamedTuple):
    """How tables are spread over ranks."""

    ranks: int
    tables: Mapping[TableBuffers, Ownership]
    word: DType
    """The integer dtype in which ids travel."""


class Entries(NamedTuple):
    """The terms of a batch's activations: each adds a share, times a scale, to a cell. A route's cells ascend."""

    size: int
    """The number of examples."""
    bounds: np.ndarray
    """For each route, where its entries start and stop."""
    cells: np.ndarray
    places: np.ndarray
    """Where the share starts among all the answers' floats."""
    scales: np.ndarray


class Shares(NamedTuple):
    """A batch cut up for sending. It is on the host. The vectors are ordered by rank, and then by route."""

    forms: np.ndarray
    """The `Form` of each route."""
    counts: np.ndarray
    """The number of shares and of ids, as `[ranks, routes, 2]`."""
    edges: np.ndarray
    """Where each rank's ids, offsets and answers start, and where the last one's end, as `[ranks + 1, 3]`."""
    ids: np.ndarray
    """Counted from the first row that the receiving rank holds."""
    offsets: np.ndarray
    """For each rank and each route of sums, where the shares' ids start, from 0, and where the last one's end."""
    weights: np.ndarray
    """One for each id, or none if no route has weighted sums."""
    dropped: np.ndarray | None
    """How many invalid ids each route left out, if any did."""
    entries: Entries


class Splitter(Protocol):
    """Does the arithmetic of a sharded step for one set of lookup routes."""

    def split(self, parts: Sequence[Bags]) -> Shares:
        """Copy a batch into shares. Raises `RejectedBags` for a bad id or offset."""

    def combine(self, shares: Shares, answers: Buffer) -> Buffer:
        """Compute the activations from the vector of all shares' values."""

    def spread(self, shares: Shares, gradients: Sequence[Buffer | None], factor: Scalar) -> Buffer:
        """Compute the gradient of `combine`'s answers, scaled by `factor`.

        `gradients` has one matrix for all routes, or one for each. None stands for zeros.
        """


class ShardedBackend(Backend, Protocol):
    def splitter(self, routes: Sequence[Route], partition: Partition) -> Splitter: ...


def width_of(routes: Sequence[Route]) -> int:
    return int(max(route.columns.stop for route in routes))


def by_dim(routes: Sequence[Route], entries: Entries) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each dim with its entries: where their cells start in the flat activations, their places and scales."""
    found: dict[int, list[tuple[np.ndarray, ...]]] = {}
    width = width_of(routes)
    for route, (start, stop) in zip(routes, entries.bounds.tolist(), strict=True):
        bags, places = np.divmod(entries.cells[start:stop].astype(np.int64), max(route.sequence_length, 1))
        cells = bags * width + route.column + places * route.table.dim
        found.setdefault(route.table.dim, []).append((cells, entries.places[start:stop], entries.scales[start:stop]))
    for dim, own in found.items():
        cells, places, scales = map(np.concatenate, zip(*own, strict=True))
        yield dim, cells, places, scales
