"""Updates: list a term for each id, sort all terms by row, then one launch for all tables that share a rule."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from embedrock import dtypes
from embedrock.backends.cuda import tiling
from embedrock.backends.cuda.gpu import Gpu, Grid, Kernel, torch_type, triton_type
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.kernels.finite import check_finite
from embedrock.backends.cuda.kernels.terms import arrange_terms, list_terms
from embedrock.backends.cuda.kernels.update import rewrite_rows, step_rows
from embedrock.backends.cuda.ledger import CudaLedger
from embedrock.backends.cuda.plan import WORD, ArgumentBlock, Call, CudaPlan, Kernels, without_verdicts
from embedrock.backends.cuda.printing import print_rule
from embedrock.backends.cuda.tiling import Tiling, vector_of
from embedrock.backends.protocol import Bags, Buffer, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType, float64, int32, int64
from embedrock.errors import InvalidArgumentError

MAX_WHOLE_ROW = 16_384  # columns that one program can hold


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
        self.rows = max(table.rows for table in tables)
        self.records = np.array(
            [
                [table.rows, table.dim, first_key, table.number, table.key, constants]
                + [word for array in table.arrays for word in (array.tensor.data_ptr(), array.tensor.stride(0))]
                for table, first_key in zip(tables, first_keys, strict=True)
            ],
            np.int64,
        )
        self.vector = vector_of(array for table in tables for array in table.arrays if array.shape[1] == rule.dim)

    def tiling(self, count: int) -> Tiling:
        return Tiling.of(count, self.rule.dim, whole_rows=self.printed.whole_rows)


def _stored(table: TableBuffers) -> tuple[DType, ...]:
    return tuple(array.dtype for array in table.arrays)


def rewrite(gpu: Gpu, table: TableBuffers, rule: Rule, rows: range, learning_rate: float, count: int) -> None:
    group, total = Group(gpu, rule, [table], [0]), triton_type(dtypes.computed_in(rule.inputs.gradient.dtype))
    cut, kernels = group.tiling(len(rows)), Kernels(gpu, rewrite_rows, RULE=group.printed.function, TOTAL=total)
    sections: dict[str, np.ndarray] = {
        "table": group.records,
        "rate": np.array([learning_rate], np.float32),
        "count": np.full(1, count),
    }
    with gpu.current():
        block = ArgumentBlock(gpu, sections)
        words = gpu.send(block.staging)
        addresses = (words.data_ptr() + start for start in block.starts.values())
        gpu.launch(kernels[cut, group.vector], cut.grid(len(rows), 1), *addresses, rows.start, rows.step, len(rows))


class UpdatePlan(CudaPlan):
    def __init__(self, gpu: Gpu, routes: Sequence[Route], dtype: DType, ledger: CudaLedger | None) -> None:
        alike: dict[tuple[Rule, tuple[DType, ...]], list[TableBuffers]] = defaultdict(list)
        for table in dict.fromkeys(route.table for route in routes):
            if table.rule is not None:
                alike[table.rule, _stored(table)].append(table)
        tables = [table for members in alike.values() for table in members]
        edges = np.cumsum([0, *(table.rows for table in tables)])
        first_keys = dict(zip(tables, edges.tolist(), strict=False))
        super().__init__(gpu, routes, dtype, ledger, range(len(routes)), [first_keys.get(r.table, -1) for r in routes])
        self._groups = [Group(gpu, rule, own, [first_keys[t] for t in own]) for (rule, _), own in alike.items()]
        self._table_count, self._unused_key = len(tables), int(edges[-1])
        self._width = max((group.tiling(1).width for group in self._groups), default=1)
        key = int32 if self._unused_key < 2**31 else int64  # a radix sort is faster on narrow keys
        self._key = torch_type(key)
        self._vector = min(vector_of((), (route.column for route in routes)), *(g.vector for g in self._groups), 4)
        self._divides = any(
            route.combiner != "sum" and (route.format.offsets is not None or route.format.weighted) for route in routes
        )
        self._finite_only = False

        numbers = 1 + max((table.number for table in tables), default=-1) if ledger is None else len(ledger.counts)
        self.sections |= {
            "rates": np.zeros(numbers, np.float32),
            "counts": np.zeros(numbers, np.int64),
            "edges": edges,
            "dims": np.array([table.dim for table in tables], np.int64),
            **{f"group {number}": group.records for number, group in enumerate(self._groups)},
        }
        self._constants = self.types | {
            "KEY": triton_type(key),
            "GRADIENT": triton_type(dtype),
            "DIVIDES": self._divides,
            "UNROLL": tiling.UNROLL,
            "WIDTH": self._width,
        }
        self._list, self._arrange = (Kernels(gpu, each, **self._constants) for each in (list_terms, arrange_terms))
        self._scan = Kernels(gpu, check_finite)
        self._sums: dict[float | None, list[Kernels]] = {}
        """For the order of a norm, or None for the update, each group's kernels."""

    def finite_only(self) -> "UpdatePlan":
        plan = copy.copy(self)
        plan._finite_only = True  # noqa: SLF001
        return plan

    def update(self, parts: Sequence[Bags], gradients: Sequence[Buffer], rates: np.ndarray, counts: np.ndarray) -> None:
        with self.gpu.current():
            call = Call(self, parts, gradients, rates=rates, counts=counts)
            self._sum_rows(call, None)
            call.finish()

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[Buffer], order: float) -> torch.Tensor:
        with self.gpu.current(), without_verdicts():
            call = Call(self, parts, gradients)
            shares = self._sum_rows(call, order)
            call.finish()
            if order == math.inf:
                return torch.stack([own.max() for own in shares]).max()
            return torch.stack([own.sum() for own in shares]).sum().pow(1 / order)

    def _sum_rows(self, call: Call, order: float | None) -> list[torch.Tensor]:
        """Sum each row's gradient. Then apply the rules, or return the rows' shares of the norm of this `order`."""
        gpu, size, total = self.gpu, max(call.id_count, CHUNK.value), self.total.itemsize
        vector = min(self._vector, vector_of(call.matrices))
        listed_sources, owners, sources, begins, ends, weights, scales, divisors, subtotals, bounds = call.scratch(
            *[size * WORD] * 5,
            size * 4,  # weights
            size * total,  # scales
            self.count * call.size * total if self._divides else 0,  # divisors
            size // CHUNK.value * self._width * total,  # subtotals
            (self._table_count + 1) * WORD,  # bounds
        )
        listed = listed_sources, weights, owners, divisors
        keys, sorting = torch.sort(self._list_terms(call, size, listed), stable=True)

        # With a ledger, the block's counts are what this step adds to those on the device.
        steps = counts = call.address("counts")
        counted = 0
        if self.ledger is not None and order is None:
            counts, counted = self.ledger.counts.data_ptr(), len(self.sections["counts"])
        terms, cut = (sources, scales, begins, ends, subtotals), Tiling.of_chunks(size // CHUNK.value, self._width)
        tables = self._table_count, call.address("edges"), call.address("dims"), bounds, counts, steps, counted
        arguments = call.status, size, keys.data_ptr(), sorting.data_ptr(), *listed, *terms, *tables

        # Compile every kernel before launching any, so that an error or a Ctrl-C while compiling updates no table.
        launches: list[tuple[Kernel, Grid, tuple[int, ...]]] = [
            (self._arrange[cut, vector], (math.ceil(size / CHUNK.value / cut.lanes), 1), arguments)
        ]
        common, shares = (call.status, call.address("rates"), counts, keys.data_ptr(), *terms), []
        for number, (group, kernels) in enumerate(zip(self._groups, self._kernels(order), strict=True)):
            lanes = group.rows if order is None and group.rule.every_row else call.id_count
            cut, members = group.tiling(lanes), len(group.records)
            if order is not None:
                shares.append(gpu.empty(size, cut.tiles, dtype=float64).zero_())
            own = call.address(f"group {number}"), bounds, shares[-1].data_ptr() if shares else 0
            launches.append((kernels[cut, vector], cut.looping_grid(lanes, members), own + common))
            bounds += members * WORD
        self.updates += order is None
        for kernel, grid, given in launches:
            gpu.launch(kernel, grid, *given)
        return shares

    def _list_terms(self, call: Call, size: int, listed: Sequence[int]) -> torch.Tensor:
        """Check the batch, and return the key of each id. One that gets no gradient has a key past all rows."""
        gpu, cut = self.gpu, Tiling.of(work := max(call.size, call.largest_part))
        keys = torch.full((size,), self._unused_key, dtype=self._key, device=gpu.device)
        arguments = call.routes, call.status, call.tallies, keys.data_ptr(), *listed
        gpu.launch(self._list[cut, 1], cut.looping_grid(work, self.count), *arguments)
        if self._finite_only:
            scanned = [(*x.shape, *place) for x, place in zip(call.matrices, call.places, strict=True)]
            scanned += [(1, count, weights, count) for _, _, weights, count, *_ in call.parts if weights]
            work = max(rows * dim for rows, dim, *_ in scanned)
            records, cut = gpu.tensor(np.array(scanned, np.int64)), Tiling.of(work)
            gpu.launch(self._scan[cut, 1], cut.looping_grid(work, len(scanned)), records.data_ptr(), call.status)
        call.checked()
        return keys

    def _kernels(self, order: float | None) -> list[Kernels]:
        if order not in self._sums:
            self._sums[order] = [
                Kernels(
                    self.gpu,
                    step_rows,
                    **self._constants,
                    ORDER=order,
                    RULE=group.printed.function if order is None else None,
                    EVERY_ROW=order is None and group.rule.every_row,
                    TABLE_WORDS=group.records.shape[1],
                )
                for group in self._groups
            ]
        return self._sums[order]
