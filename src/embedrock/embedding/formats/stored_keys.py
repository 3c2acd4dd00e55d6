"""Reads a table's raw keys from a checkpoint, for any number of ranks, and never all of them at once."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from embedrock import checkpoint
from embedrock.backends.keys import COUNTERS, KeyPolicy, holder_of, key_hashes
from embedrock.embedding.keys import COUNTS, KEYS, USAGE, WAITING, regrouped_history

CAPACITIES = "keys.capacities"
"""Of each rank, if the table was split. Their counters and waiting keys then follow one another."""

_BLOCK_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class StoredKeys:
    reader: checkpoint.Reader
    name: Callable[[str], str]
    """Gives the full name of one of the table's arrays."""

    @property
    def capacities(self) -> list[int] | None:
        return self.reader.read(name).tolist() if (name := self.name(CAPACITIES)) in self.reader.arrays else None

    def capacities_for(self, usual: list[int], salt: int) -> list[int]:
        """Share out the table's capacity. If the `usual` shares are too small for a rank's keys, follow those."""
        if (stored := self.capacities) and len(stored) == len(usual) and sum(stored) == sum(usual):
            return stored
        holders = (holder_of(key_hashes(keys, salt), len(usual)) for _, keys in self._blocks(KEYS))
        counts = sum((np.bincount(x, minlength=len(usual)) for x in holders), np.zeros(len(usual), np.int64))
        if (counts <= usual).all() or (free := sum(usual) - counts.sum()) < 0:
            return usual
        return list((counts + np.diff(free * np.arange(len(usual) + 1) // len(usual))).tolist())

    def own(self, policy: KeyPolicy, *, history: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return where this process's keys are among all, and the arrays of its key map."""
        found = (start + np.flatnonzero(policy.owns(keys)) for start, keys in self._blocks(KEYS))
        rows = np.concatenate([np.empty(0, np.int64), *found])
        arrays = {KEYS: self.take(KEYS, rows)}
        if not history:
            return rows, arrays
        capacities, usage = self.capacities or [], self.take(USAGE, rows)
        lines = [dataclasses.replace(policy, capacity=capacity).waiting_lines for capacity in capacities]
        edges = np.cumsum([0, *(lines or [len(self.reader.array(self.name(WAITING)).rows)])]).tolist()
        counters = self.reader.read(self.name(COUNTS)).reshape(-1, len(COUNTERS))

        def waiting(holder: int) -> np.ndarray:
            return self.reader.read(self.name(WAITING), *edges[holder : holder + 2])

        if len(counters) == policy.holders:
            return rows, arrays | {USAGE: usage, WAITING: waiting(policy.holder), COUNTS: counters[policy.holder]}
        return rows, arrays | regrouped_history(policy, usage, map(waiting, range(len(counters))), counters)

    def take(self, array: str, rows: np.ndarray) -> np.ndarray:
        """Read these rows of an array. They ascend."""
        parts = [self.reader.read(self.name(array), 0, 0)]
        for start, block in self._blocks(array, rows[0], rows[-1] + 1) if len(rows) else ():
            parts.append(block[rows[slice(*np.searchsorted(rows, [start, start + len(block)]))] - start])
        return np.concatenate(parts)

    def _blocks(self, array: str, first: int = 0, stop: int | None = None) -> Iterator[tuple[int, np.ndarray]]:
        stored = self.reader.array(self.name(array))
        stop, step = len(stored.rows) if stop is None else stop, _BLOCK_BYTES // stored.row_bytes + 1
        return ((at, self.reader.read(self.name(array), at, min(at + step, stop))) for at in range(first, stop, step))
