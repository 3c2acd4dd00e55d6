"""Inlines a traced rule into a kernel."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from embedrock import dtypes
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel
from embedrock.backends.cpu.llvm.lowering import lower
from embedrock.backends.cpu.sparse.prefetch import UPDATE_LINES, rows_ahead
from embedrock.backends.cpu.sparse.records import Layout, TableRecord
from embedrock.backends.rule import Rule
from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape

Reader = Callable[[Columns], Expr]
Known = dict[Value, Expr]
_SINGLE = Columns(0, 1)


class RuleEmitter:
    """Emits the code of a rule. Make it before the loop over rows, where it hoists what is the same for all rows.

    Wide values (one number a column) are computed one tile at a time. So a reduction over a row of several tiles is a
    separate pass, and the wide values that it needs are computed again in the pass that writes the row.
    """

    def __init__(self, k: Kernel, rule: Rule, uniform: Known) -> None:
        self._k, self._rule, self._uniform = k, rule, dict(uniform)
        for value, op in rule.graph.nodes:
            if value.size == 1 and all(operand in self._uniform for operand in value.operands):
                self._uniform[value] = self._emit(value, op, self._uniform, _SINGLE)

    def apply(self, row: Expr, arrays: Sequence[Array], gradient: Reader) -> None:
        """Read a row's `arrays`, and write their new values."""
        k, graph, inputs = self._k, self._rule.graph, self._rule.inputs
        readers: dict[Value, Reader] = {
            inputs.row: lambda _: row,
            inputs.column: lambda columns: k.iota(columns.lanes) + columns.start,
            inputs.gradient: gradient,
            **{value: array.load for value, array in zip(inputs.arrays, arrays, strict=True)},
        }
        known = self._uniform | {value: read(_SINGLE) for value, read in readers.items() if value.size == 1}

        def tile(columns: Columns, wanted: Sequence[Value]) -> list[Expr]:
            scope = known if columns.lanes == self._rule.dim else dict(known)  # with one tile, values stay in registers
            return self._compute(wanted, scope, readers, columns)

        for value, op in graph.nodes:
            if value.size == 1 and value not in known:
                if isinstance(op, Reduce) and value.operands[0].size > 1:
                    known[value] = self._reduce(op, value.operands[0], tile)
                else:
                    known[value] = self._emit(value, op, known, _SINGLE)

        changed = [
            (array, old, new)
            for array, old, new in zip(arrays, inputs.arrays, graph.outputs, strict=True)
            if new is not old
        ]
        if wide := [(array, new) for array, old, new in changed if old.size > 1]:
            for columns in self._tiles():
                for (array, _), result in zip(wide, tile(columns, [new for _, new in wide]), strict=True):
                    array[columns] = result
        for array, old, new in changed:
            if old.size == 1:
                array[0] = known[new]

    def transform(self, parameters: Expr, columns: Columns) -> Expr:
        """Apply a rule that is an elementwise function of the parameters alone, and return its result."""
        known = self._uniform | {self._rule.inputs.arrays[0]: parameters}
        return self._compute(self._rule.graph.outputs, known, {}, columns)[0]

    def _tiles(self) -> Iterable[Columns]:
        return self._k.tiles(self._rule.dim, self._rule.inputs.gradient.dtype)

    def _compute(
        self, wanted: Sequence[Value], known: Known, readers: dict[Value, Reader], columns: Columns
    ) -> list[Expr]:
        nodes = Graph((*known, *readers), tuple(wanted)).nodes
        for value in (*(operand for node, _ in nodes for operand in node.operands), *wanted):
            if value in readers and value not in known:
                known[value] = readers[value](columns)
        for value, op in nodes:
            known[value] = self._emit(value, op, known, columns)
        return [known[value] for value in wanted]

    def _reduce(self, op: Reduce, operand: Value, tile: Callable[[Columns, list[Value]], list[Expr]]) -> Expr:
        k = self._k
        combine: Callable[[Expr, Expr], Expr] = {"sum": operator.add, "max": k.max, "min": k.min}[op.kind]
        total = k.variable(k.constant(0, dtypes.computed_in(operand.dtype)))
        for columns in self._tiles():
            part = tile(columns, [operand])[0].splat(columns.lanes).reduce(combine)
            total.value = (k.word(columns.start) == 0).where(part, combine(total.value, part))
        return total.value

    def _emit(self, value: Value, op: Op, known: Known, columns: Columns) -> Expr:
        operands = [known[operand] for operand in value.operands]
        if isinstance(op, Constant):
            if value.size > 1:
                return Array.constant(self._k, op.array)[columns]
            return self._k.constant(op.array.item(), dtypes.computed_in(value.dtype))
        if isinstance(op, Broadcast | Reshape | Reduce):
            return operands[0]  # only the shape changes: a scalar is repeated where it is used
        return lower(self._k, value, op, *operands)


class Stepper:
    """Applies a table's rule to rows, at the table's learning rate and step count."""

    def __init__(self, k: Kernel, table: TableRecord, layout: Layout, rule: Rule, rates: Expr, counts: Expr) -> None:
        self._k, self._layout, self._arrays = k, layout, layout.rows(k, table.arrays)
        uniform = {
            rule.inputs.learning_rate: Array(k, rates, dtypes.float32)[table.number],
            rule.inputs.count: Array(k, counts)[table.number].astype(dtypes.float32),
            rule.inputs.key: table.key,
        }
        self._emitter = RuleEmitter(k, rule, uniform)

    def step(self, row: Expr, gradient: Reader) -> None:
        self._emitter.apply(row, [array[row] for array in self._arrays], gradient)

    @contextmanager
    def prefetching(self, count: Expr, row_at: Callable[[Expr], Expr]) -> Iterator[Expr]:
        """Emit a loop up to `count` that prefetches the rows of later iterations.

        `row_at(i)` is the row of iteration i.
        """
        k, distance = self._k, rows_ahead(self._layout.row_bytes, UPDATE_LINES)
        with k.loop(0, k.min(distance, count)) as i:
            self._layout.prefetch(k, self._arrays, row_at(i))
        with k.loop(0, count) as i:
            self._layout.prefetch(k, self._arrays, row_at(k.min(i + distance, count - 1)))
            yield i
