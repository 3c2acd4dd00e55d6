"""Keeps rows on disk between passes, so that no data set is ever in memory whole."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.dataset.examples import Examples
from embedrock.data.parallel import map_ahead
from embedrock.errors import Error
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


class ShuffledStore:
    """Deals examples at random onto piles on disk. An epoch takes the piles in a new order, and shuffles each.

    Every pile is a uniform sample of the whole, so it does not matter how the file was sorted.
    """

    def __init__(self, expected_bytes: int, seed: int) -> None:
        self._spool = Spool[Examples]()
        self._piles: list[list[int]] = [[] for _ in range(expected_bytes // PILE_BYTES + 1)]
        self._sizes = np.zeros(len(self._piles), np.int64)
        self._waiting: list[Dealt] = []
        self._seed = seed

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
        self._sizes += dealt[1]
        if sum(examples.nbytes for examples, _ in self._waiting) >= PILE_BYTES:
            self.flush()

    def flush(self) -> None:
        cuts, self._waiting = [examples.cut(np.r_[0, np.cumsum(sizes)]) for examples, sizes in self._waiting], []
        for pile, parts in zip(self._piles, zip(*cuts, strict=True), strict=False):
            if any(parts):
                pile.append(self._spool.append(Examples.join(parts)))

    def epoch(self, number: int) -> Iterator[Examples]:
        """Yield every example once, in an order that the seed and the epoch's `number` decide."""

        def load(job: tuple[list[int], np.ndarray]) -> Examples:
            return Examples.join([self._spool[part] for part in job[0]]).take(job[1])

        self.flush()
        random = np.random.default_rng([self._seed, number])
        order = (index for index in random.permutation(len(self._piles)) if self._sizes[index])
        return map_ahead(load, ((self._piles[i], random.permutation(self._sizes[i])) for i in order), most_threads=1)
