"""Owns the native map's memory, lays out a plan's records once, and calls the driver."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from embedrock import lazy
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.drivers import FULL, Scratch, drive
from embedrock.backends.cpu.keys import admission, driver, index, victims
from embedrock.backends.cpu.keys.records import Group, MapRecord, Span
from embedrock.backends.cpu.llvm import CACHE_LINE
from embedrock.backends.cpu.sparse.plan import CpuPlan
from embedrock.backends.cpu.sparse.records import JobRecord, Layout, addresses_of
from embedrock.backends.keys import MAX_USES, Keyed, KeyMap, KeyPolicy
from embedrock.backends.protocol import Bags, Buffer, Plan, Route, TableBuffers
from embedrock.dtypes import int32, int64, uint8


class NativeMap(KeyMap):
    def __init__(self, policy: KeyPolicy) -> None:
        # Allocate one spare entry, because a search reads row 0 even if the capacity is 0.
        super().__init__(policy, lambda rows, width, dtype: buffers.zeros((rows + 1, width), dtype)[:rows])
        self._buckets = buffers.zeros((_bucket_count(policy), CACHE_LINE), uint8)
        self._sizes = _level_sizes(policy)
        self._levels = list(map(victims.new_level, self._sizes))
        self._level_addresses = np.array(list(map(address_of, self._levels)), int64)
        words = MapRecord.pack(
            entries=address_of(self.entries),
            counters=address_of(self.counters),
            capacity=policy.capacity,
            offset=((policy.salt + 1) * index.SPLITMIX_STEP + 2**63) % 2**64 - 2**63,
            buckets=address_of(self._buckets),
            bucket_count=len(self._buckets),
            waiting=address_of(self.waiting),
            waiting_lines=len(self.waiting),
            min_count=policy.min_count,
            count_mask=policy.count_mask,
            max_uses=MAX_USES if policy.evict == "lfu" else 0,
            levels=address_of(self._level_addresses),
            depth=len(self._levels),
        )
        self.record = np.array(words, int64)
        self._restamp()

    @staticmethod
    def footprint(policy: KeyPolicy) -> int:
        return policy.state_bytes + CACHE_LINE * _bucket_count(policy) + int64.itemsize * sum(_level_sizes(policy))

    def reindex(self) -> None:
        self._buckets[:] = 0
        for level, size in zip(self._levels, self._sizes, strict=True):
            level[:size] = 0
        index.rebuild().call(address_of(self.record))
        self._restamp()

    def _restamp(self) -> None:
        self.record[MapRecord.index_of("stamp")] = secrets.randbits(64) - 2**63


def _bucket_count(policy: KeyPolicy) -> int:
    return policy.capacity // index.LOAD + 1


def _level_sizes(policy: KeyPolicy) -> list[int]:
    return victims.level_sizes(policy.capacity) if policy.evict and policy.capacity else []


class _Found(threading.local):
    """The rows that this thread found last, and their witnesses. The arrays grow with its largest batch."""

    def __init__(self) -> None:
        self.rows, self.witnesses = np.empty(0, int32), np.empty(0, int64)


_found = _Found()
_scratch = Scratch()  # the newcomers stay there while an update plans its work


class NativeTranslator:
    def __init__(self, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed]) -> None:
        by_table: dict[TableBuffers, list[Route]] = {}
        for route in routes:
            by_table.setdefault(route.table, []).append(route)
        self._maps = [keyed[table].map for table in by_table]
        self._held: list[object] = list(by_table)  # keeps alive everything that the records point to
        self._groups = np.zeros((len(by_table), Group.words), int64)
        for record, (table, own) in zip(self._groups, by_table.items(), strict=True):
            record[:] = self._group(address_of(record), table, keyed[table], own)
        self._translate = driver.translate()

    def find(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        return self._drive(parts, surveys=False)

    def survey(self, parts: Sequence[Bags]) -> list[np.ndarray]:
        return self._drive(parts, surveys=True)

    def admit_and_update(
        self, plan: Plan, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        cast(CpuPlan, plan).update(parts, gradients, rates, counts, first=address_of(self._admission))

    @lazy.attribute
    def _admission(self) -> np.ndarray:
        self._held.append(admit := admission.admit())
        return np.array(
            JobRecord.pack(function=admit.address, context=address_of(self._groups), count=len(self._groups))
        )

    def _drive(self, parts: Sequence[Bags], surveys: bool) -> list[np.ndarray]:
        if (total := sum([len(bags.ids) for bags in parts])) > len(_found.rows):
            _found.rows, _found.witnesses = buffers.zeros((2 * total,), int32), buffers.zeros((2 * total,), int64)
        rows, words, start = [], [address_of(self._groups), len(self._groups), surveys], 0
        all_rows, first_row, first_witness = _found.rows, address_of(_found.rows), address_of(_found.witnesses)
        for size, keys, offsets, _ in parts:
            words += size, len(keys), id(keys), id(offsets), first_row + 4 * start, first_witness + 8 * start
            rows.append(all_rows[start : (start := start + len(keys))])
        if drive(self._translate, words, scratch=_scratch) == FULL:
            raise self._overflow()
        return rows

    def _overflow(self) -> Exception:
        counts = self._groups[:, [Group.index_of("staying"), Group.index_of("new")]].tolist()
        pairs = zip(self._maps, counts, strict=True)
        return next(map.policy.overflow(*needed) for map, needed in pairs if sum(needed) > map.policy.capacity)

    def _group(self, address: int, table: TableBuffers, keyed: Keyed, routes: Sequence[Route]) -> list[int]:
        assert isinstance(keyed.map, NativeMap)
        spans = [
            Span.pack(
                group=address,
                part=route.part,
                position=route.position,
                offset_bytes=0 if route.format.offsets is None else route.format.offsets.itemsize,
            )
            for route in routes
        ]
        start = keyed.start and admission.start(layout=Layout.of(table), rule=keyed.start)
        span_records, arrays = np.array(spans, int64), np.array(addresses_of(table), int64)
        self._held += start, span_records, arrays
        return Group.pack(
            map=address_of(keyed.map.record),
            unknown=table.rows - 1,
            spans=address_of(span_records),
            span_count=len(spans),
            start=start.address if start else 0,
            arrays=address_of(arrays),
            key=table.key,
        )
