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
from embedrock.errors import Error

PILE_BYTES = 16 << 20
"""About how much is shuffled in memory at once."""

T = TypeVar("T")


class Spool(Generic[T]):
    """An append-only list in a temporary file. The file has no name, so even a killed process leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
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
        self._waiting: list[Examples] = []
        self._seed = seed
        self._dealt = 0

    def __len__(self) -> int:
        return self._dealt + sum(map(len, self._waiting))

    def add(self, examples: Examples) -> None:
        self._waiting.append(examples)
        if sum(part.nbytes for part in self._waiting) >= PILE_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        examples, self._waiting = Examples.join(self._waiting), []
        rows = self._dealt + np.arange(len(examples))
        piles = (hash_rows(rows, self._seed) % np.uint64(len(self._piles))).astype(np.min_scalar_type(len(self._piles)))
        bounds = np.concatenate([[0], np.cumsum(np.bincount(piles, minlength=len(self._piles)))])
        for pile, part in zip(self._piles, examples.take(np.argsort(piles, kind="stable")).cut(bounds), strict=True):
            if len(part):
                pile.append(self._spool.append(part))
        self._dealt += len(examples)

    def epoch(self, number: int) -> Iterator[Examples]:
        """Yield every example once, in an order that the seed and the epoch's `number` decide."""
        self.flush()
        random = np.random.default_rng([self._seed, number])
        for index in random.permutation(len(self._piles)):
            if self._piles[index]:
                pile = Examples.join([self._spool[part] for part in self._piles[index]])
                pile = pile.take(random.permutation(len(pile)))
                yield pile
