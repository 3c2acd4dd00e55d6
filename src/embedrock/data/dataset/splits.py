"""Chooses the rows of the training data that are held out for validation."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from embedrock.data.columns.hashing import hash_rows

Part = TypeVar("Part", bound=Sized)

TENTH = 10


@dataclass(frozen=True)
class Split:
    """Holds out one row, chosen by the seed, from each of the first `held_rows` groups of ten consecutive rows."""

    held_rows: int
    seed: int

    def mark(self, parts: Iterable[Part]) -> Iterator[tuple[Part, np.ndarray]]:
        """Yield each consecutive part of the data with the mask of its validation rows."""
        start = 0
        for part in parts:
            groups, places = np.divmod(start + np.arange(len(part)), TENTH)
            yield part, (hash_rows(groups, self.seed) % np.uint64(TENTH) == places) & (groups < self.held_rows)
            start += len(part)
