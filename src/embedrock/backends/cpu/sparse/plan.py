"""Compiles the kernels of a set of routes, lays out their records once, and calls the drivers."""

import array
import threading
from collections.abc import Sequence

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import CACHE_LINE, Function
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.cpu.sparse import bags, hashed, lookup, runs, update
from embedrock.backends.cpu.sparse.chunks import Call
from embedrock.backends.cpu.sparse.quantized import QuantizedLayout
from embedrock.backends.cpu.sparse.records import (
    DROPPED,
    REJECTED,
    Layout,
    MatrixRecord,
    PlanRecord,
    RouteRecord,
    TableRecord,
    addresses_of,
)
from embedrock.backends.cpu.sparse.terms import Source
from embedrock.backends.protocol import Bags, RejectedBags, Route, Table
from embedrock.dtypes import DType, int64
from embedrock.errors import InvalidArgumentError

LOOKUP_CHUNK_BYTES = 128 << 10  # tens of microseconds: long beside claiming a task, short beside a step
JOB_BYTES = 2 << 20
UPDATE_CHUNK_IDS = 8192
MAX_JOB_IDS = 4096
MIN_TASK_IDS = 64
MAX_UPDATE_IDS = 2**31 - 1  # the sort counts in 32 bits


class _Scratch(threading.local):
    """A calling thread's working memory, which grows with its largest batch and is shared by all plans."""

    def __init__(self) -> None:
        self.address = self.size = 0

    def grow(self, size: int) -> None:
        self.memory = buffers.zeros((2 * size // 8,), int64)
        self.address, self.size = address_of(self.memory), self.memory.nbytes


_scratch = _Scratch()


class CpuPlan:
    def __init__(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> None:
        self._routes, self._dtype, self._updates = routes, dtype, update
        self._held: list[object] = []  # all that the records point to
        self._no_matrices = [0] * MatrixRecord.words * (1 + max(route.matrix for route in routes))
        by_table: dict[Table, list[int]] = {}
        for number, route in enumerate(routes):
            by_table.setdefault(route.table, []).append(number)
        self._most_ids = min(MAX_UPDATE_IDS, *(1 << _term_bits(table) for table in by_table))
        self._drops = any(route.drop_invalid for route in routes)
        tables = [word for table, numbers in by_table.items() for word in self._table_record(table, numbers)]
        self._plan = self._store(PlanRecord.pack(tables=self._store(tables), table_count=len(by_table)))
        self._driver, *tasks = _update_functions() if update else (lookup.drive(), lookup.run_chunk(only_check=False))
        self._tasks = list(map(self._hold, tasks))

    def check(self, parts: Sequence[Bags]) -> None:
        task = lookup.run_chunk(only_check=True)
        self._drive(lookup.drive(), [task.address], parts, self._no_matrices)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray]) -> np.ndarray | None:
        dropped = np.zeros(len(self._routes), int64) if self._drops else None
        status = self._drive(self._driver, self._tasks, parts, _matrix_words(outs), _address(dropped))
        return dropped if status == DROPPED else None

    def update(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        if (count := sum([len(part.ids) for part in parts])) > self._most_ids:
            raise InvalidArgumentError(f"One update takes at most {self._most_ids:,} ids, but this one has {count:,}.")
        self._drive(
            self._driver, self._tasks, parts, _matrix_words(gradients), 0, address_of(rates), address_of(counts)
        )

    def _drive(
        self,
        driver: Function,
        tasks: list[int],
        parts: Sequence[Bags],
        matrices: list[int],
        dropped: int = 0,
        rates: int = 0,
        counts: int = 0,
    ) -> int:
        # Records are filled in the order of their fields here, because `pack` would cost more than a small lookup.
        words = matrices.copy()
        for size, ids, offsets, weights in parts:
            words += size, len(ids), address_of(ids), _address(offsets), _address(weights)
        arguments = array.array("q", words)
        start, pool = arguments.buffer_info()[0], current_pool()
        while True:
            given = [
                self._plan,
                start + 8 * len(matrices),
                start,
                pool.address,
                pool.threads,
                _scratch.address,
                _scratch.size,
                dropped,
                rates,
                counts,
            ]
            call = array.array("q", given + [0] * (Call.words - len(given)))
            status = driver.call(call.buffer_info()[0], *tasks)
            if status == REJECTED:
                raise RejectedBags
            if status <= 0:
                return status
            _scratch.grow(status)

    def _table_record(self, table: Table, numbers: list[int]) -> list[int]:
        layout = Layout.of(table, None if self._updates else 1)
        if table.quantized:
            layout = QuantizedLayout.of_codes(table, table.quantized)
        row_bytes = max(layout.row_bytes, CACHE_LINE)
        routes = [word for number in numbers for word in self._route_record(number, layout)]
        return TableRecord.pack(
            rows=table.rows,
            arrays=self._store(addresses_of(table)),
            row_bytes=row_bytes,
            routes=self._store(routes),
            route_count=len(numbers),
            chunk_ids=UPDATE_CHUNK_IDS if self._updates else max(LOOKUP_CHUNK_BYTES // row_bytes, MIN_TASK_IDS),
            **self._update_fields(table, layout) if self._updates else {},
        )

    def _update_fields(self, table: Table, layout: Layout) -> dict[str, int]:
        if table.rule is None:
            return {}
        statics = {"layout": layout, "rule": table.rule, "dtype": self._dtype}
        return {
            "number": table.number,
            "key": table.key,
            "job_ids": min(max(JOB_BYTES // layout.row_bytes, MIN_TASK_IDS), MAX_JOB_IDS),
            "apply_runs": self._hold(runs.apply(**statics)),
            "apply_sums": self._hold(hashed.apply(**statics)) if self._hashed_rows(table) else 0,
            "hashed_rows": self._hashed_rows(table),
            "gradient_bytes": table.dim * self._dtype.itemsize,
            "every_row": table.rule.every_row,
            "term_bits": _term_bits(table),
            "zeros": self._store([0] * table.dim),
        }

    def _route_record(self, number: int, layout: Layout) -> list[int]:
        route = self._routes[number]
        return RouteRecord.pack(
            number=number,
            part=route.part,
            position=route.position,
            matrix=route.matrix,
            column_bytes=route.column * self._dtype.itemsize,
            offset_bytes=0 if route.format.offsets is None else route.format.offsets.itemsize,
            drop_invalid=route.drop_invalid,
            check=self._hold(bags.check(format=route.format._replace(weighted=False))),
            **{name: self._hold(function) for name, function in self._kernels(route, layout).items()},
        )

    def _kernels(self, route: Route, layout: Layout) -> dict[str, Function]:
        table, length = route.table, route.sequence_length
        alone = route.format.offsets is None and not route.format.weighted  # the divisor of one id is 1
        combiner = "sum" if length or alone else route.combiner
        if not self._updates:
            statics = {"layout": layout, "format": route.format, "transform": table.transform, "dtype": self._dtype}
            return {
                "combine": lookup.line_up(length=length, **statics)
                if length
                else lookup.combine(combiner=combiner, **statics)
            }
        source = Source(route.format, combiner, length, table.dim, self._dtype)
        kernels = {"make_keys": runs.make_keys(source=source)} if table.rule else {}
        if self._hashed_rows(table):
            kernels["accumulate"] = hashed.accumulate(source=source)
        return kernels

    def _hashed_rows(self, table: Table) -> int:
        return 0 if table.rule is None or table.rule.every_row else hashed.capacity(table.dim, self._dtype)

    def _store(self, words: list[int]) -> int:
        self._held.append(memory := array.array("q", words))
        return memory.buffer_info()[0]

    def _hold(self, function: Function) -> int:
        self._held.append(function)
        return function.address


def _update_functions() -> tuple[Function, ...]:
    return update.drive(), update.prepare(), update.run_job()


def _term_bits(table: Table) -> int:
    return 63 - max(table.rows - 1, 1).bit_length()


def _address(array: np.ndarray | None) -> int:
    return 0 if array is None else address_of(array)


def _matrix_words(matrices: Sequence[np.ndarray]) -> list[int]:
    words: list[int] = []
    for matrix in matrices:
        words += address_of(matrix), matrix.strides[0]
    return words
