"""Compiles the kernels of a sharded step for a set of routes, lays out their records once, and calls them."""

import array
from collections.abc import Sequence

import numpy as np

from embedrock import lazy
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.drivers import DROPPED, drive
from embedrock.backends.cpu.llvm import kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.cpu.sharding import cutting, entries
from embedrock.backends.cpu.sharding.cutting import Cut, Cutting, Section
from embedrock.backends.cpu.sharding.entries import Task
from embedrock.backends.cpu.sparse.plan import MAX_UPDATE_IDS, NO_MATRIX, Holder, bits_of, call_words, source_of
from embedrock.backends.cpu.sparse.records import PlanRecord, TableRecord
from embedrock.backends.protocol import Bags, Route
from embedrock.backends.sharding import Entries, Form, Ownership, Partition, Shares, width_of
from embedrock.dtypes import float32, int32, int64
from embedrock.errors import InvalidArgumentError

_FORM, _FIRST = Cut.index_of("form"), Cut.index_of("first")


class NativeSplitter(Holder):
    def __init__(self, routes: Sequence[Route], partition: Partition) -> None:
        super().__init__()
        self._routes, self._partition, self._width = routes, partition, width_of(routes)
        owners = [partition.tables[route.table] for route in routes]
        tables = [word for number, own in enumerate(owners) for word in self._table_record(number, own)]
        self._plan = self.store(PlanRecord.pack(tables=self.store(tables), table_count=len(routes)))
        self._cuts = np.array(list(map(self._cut_record, routes, owners)), int64)
        self._is_weighted = any(route.format.weighted for route in routes)
        self._driver, self._run_task = cutting.drive(word=partition.word), entries.run_task()

    def split(self, parts: Sequence[Bags]) -> Shares:
        (ranks, _, word), routes = self._partition, len(self._routes)
        if (most := sum([len(part.ids) for part in parts]) + ranks * routes) > MAX_UPDATE_IDS:
            raise InvalidArgumentError(f"A batch for sharded tables takes fewer than {MAX_UPDATE_IDS:,} ids.")
        cuts, dropped = self._cuts.copy(), np.zeros(routes, int64)
        sections, edges = np.zeros((routes, ranks, Section.words), int64), np.zeros((ranks + 1, 3), int64)
        memory = buffers.empty((4, most), int64)  # one block, which the next batch will find free
        places, ids = memory[0], memory[1].view(word)
        cells, scales, offsets, weights = memory[2:].view(int32).reshape(4, most)
        if self._is_weighted:
            weights.fill(0)  # those of other routes are sent too
        arrays = cuts, sections, edges, ids, offsets, weights, cells, places, scales
        record = array.array("q", [ranks, *map(address_of, arrays), *[0] * (Cutting.words - 1 - len(arrays))])
        status = drive(self._driver, call_words(self._plan, parts, dropped, first=record.buffer_info()[0]) + NO_MATRIX)
        forms = cuts[:, _FORM]
        return Shares(
            forms,
            sections[:, :, :2].swapaxes(0, 1),
            edges,
            ids,
            offsets,
            weights.view(float32)[: None if self._is_weighted and Form.WEIGHTED_SUMS in forms else 0],
            dropped if status == DROPPED else None,
            Entries(parts[0].size, cuts[:, _FIRST : _FIRST + 2], cells, places, scales.view(float32)),
        )

    def combine(self, shares: Shares, answers: np.ndarray) -> np.ndarray:
        activations = buffers.empty((shares.entries.size, self._width), float32)
        self._run(self._combining, shares.entries, [activations], answers, 1.0)
        return activations

    def spread(self, shares: Shares, gradients: Sequence[np.ndarray | None], factor: float) -> np.ndarray:
        totals = buffers.empty((int(shares.edges[-1, 2]),), float32)
        totals.fill(0)
        self._run(self._spreading, shares.entries, gradients, totals, factor)
        return totals

    @lazy.attribute
    def _combining(self) -> np.ndarray:
        return self._tasks(entries.combine)

    @lazy.attribute
    def _spreading(self) -> np.ndarray:
        return self._tasks(entries.spread)

    def _tasks(self, source: kernel) -> np.ndarray:
        def task(route: Route) -> list[int]:
            function = source(dim=route.table.dim, length=max(route.sequence_length, 1))
            return Task.pack(function=self.hold(function), matrix=route.column * float32.itemsize)

        return np.array(list(map(task, self._routes)), int64)

    def _run(
        self, tasks: np.ndarray, own: Entries, matrices: Sequence[np.ndarray | None], floats: np.ndarray, factor: float
    ) -> None:
        tasks = tasks.copy()
        functions, starts, strides = tasks.T[:3]
        tasks[:, 3:] = own.bounds
        for number, matrix in enumerate(matrices):
            if matrix is None:
                functions[number] = 0
            elif len(matrices) == 1:
                starts[:], strides[:] = starts + address_of(matrix), matrix.strides[0]
            else:
                starts[number], strides[number] = address_of(matrix), matrix.strides[0]
        addresses = map(address_of, (own.cells, own.places, own.scales, floats))
        job = array.array("q", [address_of(tasks), own.size, *addresses, bits_of(factor)])  # a `Job`
        current_pool().run(self._run_task, job.buffer_info()[0], len(tasks))

    def _table_record(self, number: int, owners: Ownership) -> list[int]:
        """Describe a route as a table of its own, which the sparse driver then makes one chunk of."""
        route = self.store(self.route_record(self._routes[number], number, matrix=0, column_bytes=0))
        no_cell = cutting.NO_CELL * float32.itemsize
        return TableRecord.pack(rows=owners.rows or 0, routes=route, route_count=1, chunk_ids=2**62, zeros=no_cell)

    def _cut_record(self, route: Route, owners: Ownership) -> list[int]:
        source = source_of(route, dim=1, dtype=float32, raw=owners.rows is None)
        may_pool = route.format.offsets is not None and not source.places
        list_sums = cutting.list_sums if owners.holders > 1 else cutting.list_bags
        return Cut.pack(
            dim=route.table.dim,
            first_rank=owners.first_rank,
            holders=owners.holders,
            run=owners.run,
            list_rows=self.hold(cutting.list_rows(source=source, merges=not owners.counts_ids)),
            list_sums=self.hold(list_sums(source=source)) if may_pool else 0,
            pooled_form=Form.WEIGHTED_SUMS if route.format.weighted else Form.SUMS,
        )
