"""Compiles the kernels of a set of routes, lays out their records once, and calls the drivers."""

import array
from collections.abc import Sequence

import numpy as np

from embedrock.backends.cpu.drivers import DROPPED, drive
from embedrock.backends.cpu.llvm import CACHE_LINE, Function
from embedrock.backends.cpu.sparse import bags, hashed, lookup, runs, update
from embedrock.backends.cpu.sparse.quantized import QuantizedLayout
from embedrock.backends.cpu.sparse.records import Layout, PlanRecord, RouteRecord, TableRecord, addresses_of
from embedrock.backends.cpu.sparse.terms import Source
from embedrock.backends.occurrences import gradient_norm
from embedrock.backends.protocol import Bags, Route, TableBuffers
from embedrock.dtypes import DType, int64
from embedrock.errors import InvalidArgumentError

LOOKUP_CHUNK_BYTES = 128 << 10  # tens of microseconds: long beside claiming a task, short beside a step
JOB_BYTES = 2 << 20
UPDATE_CHUNK_IDS = 8192
MAX_JOB_IDS = 4096
MIN_TASK_IDS = 64
MAX_UPDATE_IDS = 2**31 - 1  # the sort counts in 32 bits


class CpuPlan:
    def __init__(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> None:
        self._routes, self._dtype, self._updates = routes, dtype, update
        self._held: list[object] = []  # all that the records point to
        self._no_matrices = [id(None), 0] * (1 + max(route.matrix for route in routes))
        by_table: dict[TableBuffers, list[int]] = {}
        for number, route in enumerate(routes):
            by_table.setdefault(route.table, []).append(number)
        self._most_ids = min(MAX_UPDATE_IDS, *(1 << _term_bits(table) for table in by_table))
        self._drops = any(route.drop_invalid for route in routes)
        tables = [word for table, numbers in by_table.items() for word in self._table_record(table, numbers)]
        self._plan = self._store(PlanRecord.pack(tables=self._store(tables), table_count=len(by_table)))
        self._driver = _driver(update)

    def check(self, parts: Sequence[Bags]) -> None:
        self._drive(lookup.drive(only_check=True), parts, self._no_matrices)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray]) -> np.ndarray | None:
        dropped = np.zeros(len(self._routes), int64) if self._drops else None
        return dropped if self._drive(self._driver, parts, _matrix_words(outs), dropped) == DROPPED else None

    def update(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        if (count := sum([len(part.ids) for part in parts])) > self._most_ids:
            raise InvalidArgumentError(f"One update takes at most {self._most_ids:,} ids, but this one has {count:,}.")
        self._drive(self._driver, parts, _matrix_words(gradients), None, rates, counts)

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], order: float) -> float:
        return gradient_norm(self._routes, parts, gradients, order)

    def _drive(
        self,
        driver: Function,
        parts: Sequence[Bags],
        matrices: list[int],
        dropped: np.ndarray | None = None,
        rates: np.ndarray | None = None,
        counts: np.ndarray | None = None,
    ) -> int:
        # A `Call`, then the `PartRecord`s. The callers' frames keep every array alive whose `id` is here.
        words = [self._plan, len(parts), id(dropped), id(rates), id(counts), 0, 0, 0, 0]
        for size, ids, offsets, weights in parts:
            words += size, len(ids), id(ids), id(offsets), id(weights)
        return drive(driver, words + matrices)

    def _table_record(self, table: TableBuffers, numbers: list[int]) -> list[int]:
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

    def _update_fields(self, table: TableBuffers, layout: Layout) -> dict[str, int]:
        if table.rule is None:
            return {}
        statics = {"layout": layout, "rule": table.rule, "dtype": self._dtype}
        return {
            "number": table.number,
            "key": table.key,
            "job_ids": min(max(JOB_BYTES // layout.row_bytes, MIN_TASK_IDS), MAX_JOB_IDS),
            "apply_runs": self._hold(runs.apply(**statics)),
            "apply_sums": self._hold(hashed.apply(**statics)) if self._may_hash(table) else 0,
            "hashed_rows": hashed.capacity(table.dim, self._dtype, long_bags=False),
            "hashed_rows_if_long": hashed.capacity(table.dim, self._dtype, long_bags=True),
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
            id_bytes=route.format.ids.itemsize,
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
        if self._may_hash(table):
            kernels["accumulate"] = hashed.accumulate(source=source)
        return kernels

    def _may_hash(self, table: TableBuffers) -> bool:
        rule = table.rule
        return rule is not None and not rule.every_row and hashed.capacity(table.dim, self._dtype, long_bags=False) > 0

    def _store(self, words: list[int]) -> int:
        self._held.append(memory := array.array("q", words))
        return memory.buffer_info()[0]

    def _hold(self, function: Function) -> int:
        self._held.append(function)
        return function.address


def _driver(updates: bool) -> Function:
    return update.drive() if updates else lookup.drive(only_check=False)


def _term_bits(table: TableBuffers) -> int:
    """Return how many bits of a sort key are left beside the row number."""
    return 63 - max(table.rows - 1, 1).bit_length()


def _matrix_words(matrices: Sequence[np.ndarray]) -> list[int]:
    words: list[int] = []
    for matrix in matrices:
        words += id(matrix), matrix.strides[0]
    return words
