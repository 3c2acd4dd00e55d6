"""Updates: list a term for each id, sort all terms by row, then one launch for all tables that share a rule."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from embedrock import dtypes
from embedrock.backends.cuda import tiling
from embedrock.backends.cuda.gpu import Gpu, triton_type
from embedrock.backends.cuda.kernels import records as field
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.kernels.update import list_terms, rewrite_rows, step_rows
from embedrock.backends.cuda.plan import Call, CudaPlan, Routes, without_verdicts
from embedrock.backends.cuda.printing import print_rule
from embedrock.backends.cuda.tiling import Tiling, vector_of
from embedrock.backends.protocol import Bags, Buffer, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, float64, int32, int64
from embedrock.errors import InvalidArgumentError

MAX_WHOLE_ROW = 16_384  # columns that one program can hold


class Terms(NamedTuple):
    """The arguments of `step_rows` that describe the sorted terms. All memory is taken before any row changes."""

    keys: torch.Tensor
    order: torch.Tensor
    sources: torch.Tensor
    scales: torch.Tensor
    bounds: torch.Tensor
    run_of: torch.Tensor
    run_starts: torch.Tensor
    subtotals: torch.Tensor


class Group:
    """Tables that one kernel serves: they have the same rule, and so the same dim, and store the same dtypes."""

    def __init__(self, gpu: Gpu, rule: Rule, tables: Sequence[TableBuffers], first_keys: Sequence[int]) -> None:
        self.rule, self.printed = rule, print_rule(rule, _stored(tables[0]))
        if self.printed.whole_rows and rule.dim > MAX_WHOLE_ROW:
            raise InvalidArgumentError(
                f"On a GPU, an optimizer that sums over a row or keeps one value for it allows a dim of at most "
                f"{MAX_WHOLE_ROW}, but a table has {rule.dim}."
            )
        self._constants = gpu.tensor(self.printed.constants) if self.printed.constants.size else None
        constants = 0 if self._constants is None else self._constants.data_ptr()
        self._numbers, self.rows = [table.number for table in tables], max(table.rows for table in tables)
        self.records = np.array(
            [
                [table.rows, table.dim, first_key, 0, 0, table.key, constants]
                + [word for array in table.arrays for word in (array.tensor.data_ptr(), array.tensor.stride(0))]
                for table, first_key in zip(tables, first_keys, strict=True)
            ],
            np.int64,
        )
        self.vector = vector_of(array for table in tables for array in table.arrays if array.shape[1] == rule.dim)

    def records_at(self, rates: np.ndarray, counts: np.ndarray) -> np.ndarray:
        records = self.records.copy()
        records[:, field.RATE.value] = rates[self._numbers].view(np.int32)
        records[:, field.STEP_COUNT.value] = counts[self._numbers]
        return records

    def tiling(self, count: int) -> Tiling:
        return Tiling.of(count, self.rule.dim, whole_rows=self.printed.whole_rows)


def _stored(table: TableBuffers) -> tuple[DType, ...]:
    return tuple(array.dtype for array in table.arrays)


def rewrite(gpu: Gpu, table: TableBuffers, rule: Rule, rows: range, learning_rate: float, count: int) -> None:
    group, numbers = Group(gpu, rule, [table], [0]), table.number + 1
    record = group.records_at(np.full(numbers, learning_rate, np.float32), np.full(numbers, count))
    cut, total = group.tiling(len(rows)), triton_type(dtypes.computed_in(rule.inputs.gradient.dtype))
    constants = {"RULE": group.printed.function, "TOTAL": total, "VECTOR": group.vector, **cut.constants}
    with gpu.current():
        arguments = gpu.send(record, np.array([rows.start, rows.step, len(rows)]))
        gpu.launch(rewrite_rows, cut.grid(len(rows), 1), *arguments, **constants)


class _Work(NamedTuple):
    """A group's share of one call."""

    group: Group
    tables: torch.Tensor
    terms: Terms
    vector: int


class UpdatePlan(CudaPlan):
    def __init__(self, gpu: Gpu, routes: Sequence[Route], dtype: DType) -> None:
        alike: dict[tuple[Rule, tuple[DType, ...]], list[TableBuffers]] = defaultdict(list)
        for table in dict.fromkeys(route.table for route in routes):
            if table.rule is not None:
                alike[table.rule, _stored(table)].append(table)
        tables = [table for members in alike.values() for table in members]
        self._edges = np.cumsum([0, *(table.rows for table in tables)])
        first_keys = dict(zip(tables, self._edges.tolist(), strict=False))
        self._groups = [Group(gpu, rule, own, [first_keys[t] for t in own]) for (rule, _), own in alike.items()]
        self._width = max((group.tiling(1).width for group in self._groups), default=1)
        self._key = int32 if self._edges[-1] < 2**31 else int64  # a radix sort takes time by the bit
        self._vector = vector_of((), (route.column for route in routes))
        self._divides = any(
            route.combiner != "sum" and (route.format.offsets is not None or route.format.weighted) for route in routes
        )
        self._compiled: set[tuple[int, ...]] = set()
        """The vector widths for which every group's kernels have run."""
        self._finite_only = False
        super().__init__(gpu, Routes(routes, dtype, [first_keys.get(route.table, -1) for route in routes]))

    def finite_only(self) -> "UpdatePlan":
        plan = copy.copy(self)
        plan._finite_only = True  # noqa: SLF001
        return plan

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        gpu, records = self._gpu, [group.records_at(rates, counts) for group in self._groups]
        with gpu.current():
            call = Call(gpu, self._routes, parts, gradients, self._edges, *records, finite_only=self._finite_only)
            works = list(self._share_out(call))
            vectors = tuple(work.vector for work in works)
            if len(works) > 1 and vectors not in self._compiled:
                # A first launch compiles, for seconds. An error or a Ctrl-C then must not find some tables updated.
                for work in works:
                    self._sum_rows(call, work, torch.ones_like(call.status))
                self._compiled.add(vectors)
            for work in works:
                self._sum_rows(call, work, call.status)
            call.finish()

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> torch.Tensor:
        gpu, shares = self._gpu, []
        with gpu.current(), without_verdicts():
            call = Call(gpu, self._routes, parts, gradients, self._edges, *(group.records for group in self._groups))
            for work in self._share_out(call):
                shares.append(gpu.empty(len(work.terms.run_starts), work.group.tiling(1).tiles, dtype=float64).zero_())
                self._sum_rows(call, work, call.status, shares[-1], order)
            if order == math.inf:
                return torch.stack([own.max() for own in shares]).max()
            return torch.stack([own.sum() for own in shares]).sum().pow(1 / order)

    def _share_out(self, call: Call) -> Iterator[_Work]:
        edges, *sent = call.others
        terms, vector = self._sorted_terms(call, edges[: len(self._edges)]), vector_of(call.matrices)
        for group, tables in zip(self._groups, sent, strict=True):
            yield _Work(group, tables, terms, min(self._vector, vector, group.vector))
            terms = terms._replace(bounds=terms.bounds[len(group.records) :])

    def _sorted_terms(self, call: Call, edges: torch.Tensor) -> Terms:
        gpu, routes, count = self._gpu, self._routes, len(self._routes.records)
        gradient, divisors = triton_type(routes.dtype), None
        if self._divides:
            divisors = gpu.empty(count * call.size + 1, dtype=routes.total)
            call.combine(range(count), 1, divisors, ROW=gradient, TRANSFORM=None, VECTOR=1)

        # An id that does not count keeps a key past all rows. So does one extra term, which ends the last run.
        size = call.id_count + 1
        keys = gpu.empty(size, dtype=self._key).fill_(int(self._edges[-1]))
        sources, scales = gpu.empty(size, dtype=int64), gpu.empty(size, dtype=routes.total)
        cut = Tiling.of(call.largest_part)
        arguments = call.records, call.status, divisors, keys, sources, scales
        grid = cut.looping_grid(call.largest_part, count)
        gpu.launch(list_terms, grid, *arguments, **routes.types, GRADIENT=gradient, LANES=cut.lanes)

        keys, order = torch.sort(keys, stable=True)
        run_of = torch.cumsum(keys != keys.roll(1), 0)
        run_starts = torch.searchsorted(run_of, torch.arange(size + 1, device=gpu.device))
        bounds = torch.searchsorted(keys, edges.to(keys.dtype))
        subtotals = gpu.empty(size // CHUNK.value + 1, self._width, dtype=routes.total)
        return Terms(keys, order, sources, scales, bounds, run_of, run_starts, subtotals)

    def _sum_rows(
        self, call: Call, work: _Work, status: torch.Tensor, shares: torch.Tensor | None = None, order: float = 0
    ) -> None:
        """Sum each row's gradient. Then apply the rule, or write the row's `shares` of the norm of this `order`."""
        group, (tables, words) = work.group, work.group.records.shape
        fixed = {"TABLE_WORDS": words, "GRADIENT": triton_type(self._routes.dtype), "VECTOR": work.vector}
        fixed |= {"UNROLL": tiling.UNROLL, "CHUNKS": False, "RULE": None, "EVERY_ROW": False, "ORDER": None}

        def launch(count: int, shares: torch.Tensor | None = None, **constants: Any) -> None:
            cut, arguments = group.tiling(count), (work.tables, status, *work.terms, shares)
            self._gpu.launch(
                step_rows, cut.looping_grid(count, tables), *arguments, **fixed | constants | cut.constants
            )

        launch(call.id_count // CHUNK.value, CHUNKS=True)
        touched, every_row = min(group.rows, call.id_count), group.rule.every_row
        if shares is None:
            launch(group.rows if every_row else touched, RULE=group.printed.function, EVERY_ROW=every_row)
        else:
            launch(touched, shares, ORDER=order)
