"""The reference map from raw keys to rows: a dict, with a linear search for each row to evict."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embedrock.backends.keys import CLOCK_BITS, LINE, MAX_USES, Keyed, KeyMap, KeyPolicy
from embedrock.backends.protocol import Bags, Plan, RejectedBags, Route, TableBuffers
from embedrock.backends.reference.sparse import apply_rule
from embedrock.dtypes import int32, int64
from embedrock.risc.random import random_bits


class DictMap(KeyMap):
    def __init__(self, policy: KeyPolicy) -> None:
        super().__init__(policy, lambda rows, width, dtype: np.zeros((rows, width), dtype))
        self.rows: dict[int, int] = {}

    def reindex(self) -> None:
        self.rows = {key: row for row, key in enumerate(self.entries[: len(self), 0].tolist())}

    def survey(self, sightings: Counter[int]) -> dict[int, int]:
        """Return the sightings so far of each key that has no row. Raise if the keys that are due a row do not fit."""
        policy = self.policy
        hashes = random_bits(np.array(list(sightings), int64), np.int64(policy.salt))
        self._hashes = dict(zip(sightings, np.asarray(hashes).tolist(), strict=True))
        unknown = {key: count + self._waited(key) for key, count in sightings.items() if key not in self.rows}
        new = sum(count >= policy.min_count for count in unknown.values())
        staying = len(self) if policy.evict is None else len(sightings) - len(unknown)
        if staying + new > policy.capacity:
            raise policy.overflow(staying, new)
        return unknown

    def admit(self, sightings: Counter[int], unknown: Mapping[int, int]) -> list[int]:
        """Record the batch's sightings, give rows to the keys seen often enough, and return those rows."""
        now, held, admitted, evicted = self.counters.tolist()
        now, keys, usage, fresh = now + 1, self.entries[:, 0], self.entries[:, 1], []

        def used(times: int) -> int:
            return min(times, MAX_USES if self.policy.evict == "lfu" else 0) << CLOCK_BITS | now

        for key in sightings.keys() - unknown.keys():
            usage[self.rows[key]] = used((int(usage[self.rows[key]]) >> CLOCK_BITS) + sightings[key])
        for key, count in unknown.items():
            self._wait(key, count if count < self.policy.min_count else 0)
            if count >= self.policy.min_count:
                if held < self.policy.capacity:
                    row, held = held, held + 1
                else:
                    idle = np.flatnonzero(usage % (1 << CLOCK_BITS) != now)
                    row, evicted = int(idle[usage[idle].argmin()]), evicted + 1
                    del self.rows[int(keys[row])]
                self.rows[key], self.entries[row] = row, (key, used(count))
                fresh.append(row)
        self.counters[:] = now, held, admitted + len(fresh), evicted
        return fresh

    def _line(self, key: int) -> tuple[np.ndarray, int, list[int]]:
        """Return a key's line of the table of waiting keys, its fingerprint, and the line's words that match it."""
        hash, mask = self._hashes[key], self.policy.count_mask
        line, fingerprint = self.waiting[(hash >> 32) * len(self.waiting) >> 32], hash % 2**32 & ~mask
        return line, fingerprint, [word for word in line.tolist() if word and word & ~mask == fingerprint]

    def _waited(self, key: int) -> int:
        return sum(word & self.policy.count_mask for word in self._line(key)[2]) if len(self.waiting) else 0

    def _wait(self, key: int, count: int) -> None:
        """Store a waiting key's count at the front of its line. A count of 0 removes the key."""
        if len(self.waiting):
            line, fingerprint, own = self._line(key)
            words = [fingerprint | count] * (count > 0) + [word for word in line.tolist() if word not in own]
            line[:] = [*words, 0][:LINE]


class DictTranslator:
    def __init__(self, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed]) -> None:
        self._routes, self._keyed = routes, keyed

    def find(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        self._parts, self._rows = parts, [np.zeros(len(bags.ids), int32) for bags in parts]
        self._fill()
        return self._rows

    def survey(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        rows, sightings = self.find(parts), dict[TableBuffers, Counter[int]]()
        for route in self._routes:
            if self._keyed[route.table].start is not None:
                sightings.setdefault(route.table, Counter()).update(parts[route.part].ids[self._span(route)].tolist())
        self._surveyed = [(table, seen, self._map(table).survey(seen)) for table, seen in sightings.items()]
        return rows

    def admit_and_update(self, plan: Plan, *arguments: Any) -> None:
        for table, sightings, unknown in self._surveyed:
            keys, start = self._map(table), self._keyed[table].start
            rows = np.array(keys.admit(sightings, unknown), int64)
            assert start is not None
            apply_rule(table, start, rows, np.zeros((1, table.dim)), 0, 0, numbers=keys.entries[rows, 0])
        self._fill()
        plan.update(*arguments)

    def _fill(self) -> None:
        for route in self._routes:
            span, rows, unknown = self._span(route), self._map(route.table).rows, route.table.rows - 1
            self._rows[route.part][span] = [
                rows.get(key, unknown) for key in self._parts[route.part].ids[span].tolist()
            ]

    def _span(self, route: Route) -> slice:
        size, ids, offsets, _ = self._parts[route.part]
        offsets = np.arange(len(ids) + 1) if offsets is None else offsets
        if (offsets[1:] < offsets[:-1]).any():
            raise RejectedBags
        return slice(offsets[route.position * size], offsets[(route.position + 1) * size])

    def _map(self, table: TableBuffers) -> DictMap:
        keys = self._keyed[table].map
        assert isinstance(keys, DictMap)
        return keys
