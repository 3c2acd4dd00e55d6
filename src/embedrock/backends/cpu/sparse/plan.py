"""Compiles the kernels of a set of routes, lays out their records once, and calls the drivers."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock import lazy
from embedrock.backends.cpu.drivers import DROPPED, drive
from embedrock.backends.cpu.llvm import CACHE_LINE, Function
from embedrock.backends.cpu.pool import Pool, current_pool
from embedrock.backends.cpu.sparse import bags, hashed, lookup, runs, weights
from embedrock.backends.cpu.sparse.norms import BINS, Norm
from embedrock.backends.cpu.sparse.quantized import QuantizedLayout
from embedrock.backends.cpu.sparse.records import Layout, PlanRecord, RouteRecord, TableRecord, addresses_of
from embedrock.backends.cpu.sparse.terms import Source
from embedrock.backends.cpu.sparse.update import drive as update_driver
from embedrock.backends.protocol import Bags, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, int64
from embedrock.errors import InvalidArgumentError

LOOKUP_CHUNK_BYTES = 512 << 10  # tens of microseconds: long beside the start of its prefetching, short beside a step
JOB_BYTES = 2 << 20
UPDATE_CHUNK_IDS = 8192
MAX_JOB_IDS = 4096
MIN_TASK_IDS = 64
MAX_UPDATE_IDS = 2**31 - 1  # the sort counts in 32 bits
_ONE = 1023 << 52  # the bits of 1.0
_UPDATES = PlanRecord.index_of("updates")
NO_MATRIX = [id(None), 0, _ONE]


class Scaled(NamedTuple):
    """A gradient with a factor, which the kernels apply as they read it."""

    matrix: np.ndarray
    factor: float


class Holder:
    """Keeps alive all that its records point to."""

    def __init__(self) -> None:
        self._held: list[object] = []

    def store(self, words: list[int]) -> int:
        self._held.append(memory := array.array("q", words))
        return memory.buffer_info()[0]

    def hold(self, function: Function) -> int:
        self._held.append(function)
        return function.address

    def route_record(self, route: Route, number: int, **more: int) -> list[int]:
        return RouteRecord.pack(
            number=number,
            part=route.part,
            position=route.position,
            id_bytes=route.format.ids.itemsize,
            offset_bytes=0 if route.format.offsets is None else route.format.offsets.itemsize,
            drop_invalid=route.invalid_ids != "raise",
            padding=route.padding,
            check=self.hold(bags.check(format=route.format._replace(weighted=False))),
            **more,
        )


class CpuPlan(Holder):
    """`update` says which kind of plan it is. The two methods that few callers need have plans of their own inside."""

    def __init__(
        self, routes: Sequence[Route], dtype: DType, *, update: bool, norm: Norm | None = None, weighs: bool = False
    ) -> None:
        self._routes, self._dtype, self._updates, self._norm, self._weighs = routes, dtype, update, norm, weighs
        super().__init__()
        self._no_matrices = NO_MATRIX * (1 + max(route.matrix for route in routes))
        by_table: dict[TableBuffers, list[int]] = {}
        for number, route in enumerate(routes):
            by_table.setdefault(route.table, []).append(number)
        self._most_ids = min(MAX_UPDATE_IDS, *(1 << _term_bits(table) for table in by_table))
        self._drops = any(route.invalid_ids != "raise" for route in routes)
        tables = [word for table, numbers in by_table.items() for word in self._table_record(table, numbers)]
        thread_bytes = BINS * int64.itemsize if norm else 0
        words = PlanRecord.pack(tables=self.store(tables), table_count=len(by_table), thread_bytes=thread_bytes)
        self._record = array.array("q", words)
        self._plan = self._record.buffer_info()[0]
        self._driver = update_driver() if update else weights.drive() if weighs else lookup.drive(only_check=False)
        self._norm_plans: dict[float, CpuPlan] = {}

    @property
    def updates(self) -> int:
        return self._record[_UPDATES]

    def check(self, parts: Sequence[Bags]) -> None:
        drive(lookup.drive(only_check=True), call_words(self._plan, parts, None) + self._no_matrices)

    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray], then: Sequence[int] = ()) -> np.ndarray | None:
        dropped = np.zeros(len(self._routes), int64) if self._drops else None
        status = drive(self._driver, call_words(self._plan, parts, dropped) + _matrix_words(outs), None, then)
        return dropped if status == DROPPED else None

    def update(
        self,
        parts: Sequence[Bags],
        gradients: Sequence[np.ndarray | Scaled],
        rates: np.ndarray | None,
        counts: np.ndarray,
        pool: Pool | None = None,
        first: int = 0,
    ) -> None:
        if (count := sum([len(part.ids) for part in parts])) > self._most_ids:
            raise InvalidArgumentError(f"One update takes at most {self._most_ids:,} ids, but this one has {count:,}.")
        drive(self._driver, call_words(self._plan, parts, None, rates, counts, first) + _matrix_words(gradients), pool)

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[np.ndarray | Scaled], order: float) -> float:
        if order not in self._norm_plans:
            self._norm_plans[order] = CpuPlan(self._routes, self._dtype, update=True, norm=Norm(order))
        pool = current_pool()
        self._norm_plans[order].update(parts, gradients, None, bins := np.zeros((pool.threads, BINS), int64), pool)
        return Norm(order).of(bins)

    def weight_gradients(self, parts: Sequence[Bags], gradient: np.ndarray) -> list[np.ndarray | None]:
        results = [np.zeros(0 if part.weights is None else len(part.ids), self._dtype) for part in parts]
        if self._weights_plan:
            self._weights_plan.lookup(parts, [gradient, *results])
        return [None if part.weights is None else result for part, result in zip(parts, results, strict=True)]

    @lazy.attribute
    def _weights_plan(self) -> "CpuPlan | None":
        weighted = [route for route in self._routes if route.format.weighted]
        return CpuPlan(weighted, self._dtype, update=False, weighs=True) if weighted else None

    def _table_record(self, table: TableBuffers, numbers: list[int]) -> list[int]:
        layout = Layout.of(table, None if self._updates else 1)
        if table.quantized:
            layout = QuantizedLayout.of_codes(table, table.quantized)
        row_bytes = max(layout.row_bytes, CACHE_LINE)
        routes = [word for number in numbers for word in self._route_record(number, layout)]
        return TableRecord.pack(
            rows=table.rows,
            arrays=self.store(addresses_of(table)),
            row_bytes=row_bytes,
            routes=self.store(routes),
            route_count=len(numbers),
            chunk_ids=UPDATE_CHUNK_IDS if self._updates else max(LOOKUP_CHUNK_BYTES // row_bytes, MIN_TASK_IDS),
            **self._update_fields(table, layout) if self._updates else {},
        )

    def _update_fields(self, table: TableBuffers, layout: Layout) -> dict[str, int]:
        if (rule := self._rule(table)) is None:
            return {}
        statics = {"layout": layout, "rule": rule, "dtype": self._dtype}
        return {
            "number": table.number,
            "key": table.key,
            "job_ids": min(max(JOB_BYTES // layout.row_bytes, MIN_TASK_IDS), MAX_JOB_IDS),
            "apply_runs": self.hold(runs.apply(**statics)),
            "apply_sums": self.hold(hashed.apply(**statics)) if self._may_hash(table) else 0,
            "hashed_rows": hashed.capacity(table.dim, self._dtype, long_bags=False),
            "hashed_rows_if_long": hashed.capacity(table.dim, self._dtype, long_bags=True),
            "gradient_bytes": table.dim * self._dtype.itemsize,
            "every_row": rule.every_row,
            "term_bits": _term_bits(table),
            "zeros": self.store([0] * table.dim),
        }

    def _route_record(self, number: int, layout: Layout) -> list[int]:
        route = self._routes[number]
        kernels = {name: self.hold(function) for name, function in self._kernels(route, layout).items()}
        return self.route_record(
            route, number, matrix=route.matrix, column_bytes=route.column * self._dtype.itemsize, **kernels
        )

    def _kernels(self, route: Route, layout: Layout) -> dict[str, Function]:
        table, source = route.table, source_of(route, route.table.dim, self._dtype)
        places, combiner = source.places, source.combiner
        if not self._updates:
            statics = {"layout": layout, "format": route.format, "transform": table.transform, "dtype": self._dtype}
            if places:
                return {"combine": lookup.line_up(places=places, **statics)}
            return {
                "combine": (weights.differentiate if self._weighs else lookup.combine)(combiner=combiner, **statics)
            }
        kernels = {"make_keys": runs.make_keys(source=source)} if table.rule else {}
        if self._may_hash(table):
            kernels["accumulate"] = hashed.accumulate(source=source)
        return kernels

    def _rule(self, table: TableBuffers) -> Rule | Norm | None:
        return table.rule and (self._norm or table.rule)

    def _may_hash(self, table: TableBuffers) -> bool:
        rule = self._rule(table)
        return rule is not None and not rule.every_row and hashed.capacity(table.dim, self._dtype, long_bags=False) > 0


def source_of(route: Route, dim: int, dtype: DType, raw: bool = False) -> Source:
    places = bags.Places(route.sequence_length, route.invalid_ids != "drop") if route.sequence_length else None
    alone = route.format.offsets is None and not route.format.weighted  # the divisor of one id is 1
    return Source(route.format, "sum" if places or alone else route.combiner, places, dim, dtype, raw)


def call_words(
    plan: int,
    parts: Sequence[Bags],
    dropped: np.ndarray | None,
    rates: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    first: int = 0,
) -> list[int]:
    """Pack a `Call` and its `PartRecord`s. The callers' frames keep every array alive whose `id` is here."""
    words = [plan, len(parts), id(dropped), id(rates), id(counts), first, 0, 0, 0, 0]
    for size, ids, offsets, per_id in parts:
        words += size, len(ids), id(ids), id(offsets), id(per_id)
    return words


def bits_of(factor: float) -> int:
    return int(np.float64(factor).view(int64))


def _term_bits(table: TableBuffers) -> int:
    """Return how many bits of a sort key are left beside the row number."""
    return 63 - max(table.rows - 1, 1).bit_length()


def _matrix_words(matrices: Sequence[np.ndarray | Scaled]) -> list[int]:
    words: list[int] = []
    for matrix in matrices:
        if isinstance(matrix, Scaled):
            words += id(matrix.matrix), matrix.matrix.strides[0], bits_of(matrix.factor)
        else:
            words += id(matrix), matrix.strides[0], _ONE
    return words
