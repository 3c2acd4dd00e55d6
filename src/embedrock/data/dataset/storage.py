"""Keeps rows on disk between passes, so that no data set is ever in memory whole."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from embedrock import lazy
from embedrock.data.columns.hashing import hash_rows
from embedrock.data.dataset.examples import Examples, in_batches, share_of
from embedrock.data.parallel import map_ahead
from embedrock.errors import Error
from embedrock.exchange import Exchange, gather, in_turn, trade
from embedrock.locks import Lock

PILE_BYTES = 16 << 20
"""About how much is shuffled in memory at once."""

T = TypeVar("T")
Dealt = tuple[Examples, np.ndarray]
"""Examples in the order of their piles, and how many each pile gets."""


class Spool(Generic[T]):
    """An append-only list in a temporary file. The file has no name, so even a killed process leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets, self._lock = [0], Lock()
        self.close = weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, items: Iterable[T]) -> "Spool[T]":
        spool = cls()
        for item in items:
            spool.append(item)
        return spool

    def append(self, item: T) -> int:
        try:
            self._file.seek(0, os.SEEK_END)
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise Error(
                f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a disk with room."
            ) from error
        self._offsets.append(self._file.tell())
        return len(self) - 1

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> T:
        """Read an item back. Several threads may call this at once."""
        with self._lock:
            self._file.seek(self._offsets[index])
            item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


class HeldOut:
    """Rows to measure a model on. Each rank keeps its own on disk, and all ranks iterate over all of them together."""

    def __init__(self, own: Spool[Examples], exchange: Exchange) -> None:
        self._own, self._exchange = own, exchange

    def __iter__(self) -> Iterator[Examples]:
        return in_turn(self._exchange, self._own)

    @lazy.attribute
    def rows(self) -> int:
        return sum(gather(self._exchange, sum(map(len, self._own))))


class ShuffledStore:
    """Deals examples at random onto piles on disk. An epoch takes the piles in a new order, and shuffles each.

    Every pile is a uniform sample of the whole, so it does not matter how the file was sorted. Each rank keeps its
    own rows of every pile, and the order of an epoch does not depend on the number of ranks.
    """

    def __init__(self, expected_bytes: int, seed: int, exchange: Exchange) -> None:
        self._spool = Spool[Examples]()
        self._piles: list[list[int]] = [[] for _ in range(expected_bytes // PILE_BYTES + 1)]
        self._sizes = np.zeros((exchange.size, len(self._piles)), np.int64)
        self._waiting: list[Dealt] = []
        self._seed, self._exchange = seed, exchange

    def __len__(self) -> int:
        return int(self._sizes.sum())

    def deal(self, examples: Examples, start: int) -> Dealt:
        """Sort examples, which are the store's from number `start`, by pile. Several threads may call this at once."""
        count = len(self._piles)
        piles = (hash_rows(start + np.arange(len(examples)), self._seed) % count).astype(np.min_scalar_type(count))
        return examples.take(np.argsort(piles, kind="stable")), np.bincount(piles, minlength=count)

    def add(self, dealt: Dealt) -> None:
        """Add what `deal` has returned, in order."""
        self._waiting.append(dealt)
        self._sizes[self._exchange.rank] += dealt[1]
        if sum(examples.nbytes for examples, _ in self._waiting) >= PILE_BYTES:
            self._flush()

    def finish(self) -> None:
        """Call this after the last `add`, on all ranks."""
        self._flush()
        self._sizes = sum(gather(self._exchange, self._sizes), np.zeros_like(self._sizes))

    def _flush(self) -> None:
        cuts, self._waiting = [examples.cut(np.r_[0, np.cumsum(sizes)]) for examples, sizes in self._waiting], []
        for pile, parts in zip(self._piles, zip(*cuts, strict=True), strict=False):
            if any(parts):
                pile.append(self._spool.append(Examples.join(parts)))

    def epoch(self, number: int) -> Iterator[Examples]:
        """Yield every example once, on every rank, in an order that the seed and the epoch's `number` decide."""

        def load(job: tuple[Iterable[Examples], np.ndarray]) -> Examples:
            return Examples.join([*job[0]]).take(job[1])

        def parts(pile: int) -> Iterable[Examples]:
            own = self._parts(pile)  # one process leaves even the reading to the other thread
            return own if self._exchange.size == 1 else itertools.chain(*gather(self._exchange, [*own]))

        return map_ahead(load, ((parts(pile), order) for pile, order in self._shuffles(number)), most_threads=1)

    def batches(self, number: int, size: int) -> Iterator[tuple[Examples, int]]:
        """Cut an epoch into batches of `size`. Yield this rank's `share_of` each, and the size of the whole batch."""
        exchange, done, first, waiting = self._exchange, 0, 0, list[Examples]()
        if exchange.size == 1:
            yield from ((batch, len(batch)) for batch in in_batches(self.epoch(number), size))
            return
        for pile, order in self._shuffles(number):
            batch, place = np.divmod(np.arange(done, done := done + len(order)), size)
            ranks = ((place + 1) * exchange.size - 1) // np.minimum(size, len(self) - batch * size)
            own = Examples.join([*waiting, self._fetch(pile, order, ranks)])
            starts = range(first, done if done == len(self) else done - size + 1, size)
            sizes, first = [min(size, len(self) - start) for start in starts], first + size * len(starts)
            *whole, rest = own.cut([*np.cumsum([0, *(len(share_of(x, exchange)) for x in sizes)]), len(own)])
            waiting = [rest]
            yield from zip(whole, sizes, strict=True)

    def _shuffles(self, number: int) -> Iterator[tuple[int, np.ndarray]]:
        random, sizes = np.random.default_rng([self._seed, number]), self._sizes.sum(axis=0)
        return ((pile, random.permutation(sizes[pile])) for pile in random.permutation(len(sizes)) if sizes[pile])

    def _parts(self, pile: int) -> Iterator[Examples]:
        return (self._spool[part] for part in self._piles[pile])

    def _fetch(self, pile: int, order: np.ndarray, ranks: np.ndarray) -> Examples:
        """Send row `order[i]` of a pile to `ranks[i]`, and return those that this rank gets, in that order."""
        exchange, ends = self._exchange, np.cumsum(self._sizes[:, pile])
        holders, sent = np.searchsorted(ends, order, "right"), list[Examples | None]([None] * exchange.size)
        if self._piles[pile]:
            own, is_own = Examples.join([*self._parts(pile)]), holders == exchange.rank
            rows, targets = order[is_own] - (ends[exchange.rank] - len(own)), ranks[is_own]
            sent = [own.take(rows[targets == rank]) for rank in range(exchange.size)]
        arrived = Examples.join([part for part in trade(exchange, sent) if part is not None])
        by_holder = np.argsort(holders[ranks == exchange.rank].astype(np.uint16), kind="stable")
        places = np.empty_like(by_holder)
        places[by_holder] = np.arange(len(places))
        return arrived.take(places)
