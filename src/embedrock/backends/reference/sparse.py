"""Lookups and updates, stated as directly as NumPy allows."""

from collections.abc import Sequence

import numpy as np

from embedrock import dtypes
from embedrock.backends.occurrences import Occurrences, count_dropped, gradient_norm
from embedrock.backends.protocol import Bags, Route, TableBuffers
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


class ReferencePlan:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes

    def check(self, parts: Sequence[Bags]) -> None:
        self._occurrences(parts)

    @np.errstate(all="ignore")
    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray]) -> np.ndarray | None:
        everything = self._occurrences(parts)
        for route, found in everything:
            table, out = route.table, outs[route.matrix][:, route.columns]
            rows = table.arrays[0][found.ids]
            rows = table.quantized.decode(rows) if table.quantized else rows.astype(_sum_dtype(table))
            if table.transform is not None:
                (rows,) = _evaluate(table.transform, table, found.ids, rows, 0, 0, (rows,))
            totals = np.zeros((len(out), max(route.sequence_length, 1), table.dim), rows.dtype)
            np.add.at(totals, (found.bags, np.asarray(found.places)), _weighted(rows, found))
            out[:] = _divided(totals.reshape(out.shape), found, slice(None))
        return count_dropped([found for _, found in everything])

    @np.errstate(all="ignore")
    def update(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        by_table: dict[TableBuffers, list[tuple[np.ndarray, np.ndarray]]] = {}
        for route, found in self._occurrences(parts):
            if route.table.rule is not None:
                gradient = gradients[route.matrix][:, route.columns].astype(_sum_dtype(route.table))
                gradient = gradient.reshape(len(gradient), max(route.sequence_length, 1), route.table.dim)
                terms = _divided(_weighted(gradient[found.bags, found.places], found), found, found.bags)
                by_table.setdefault(route.table, []).append((found.ids, terms))
        for table, pairs in by_table.items():
            assert table.rule is not None
            ids, terms = map(np.concatenate, zip(*pairs, strict=True))
            rows = np.arange(table.rows) if table.rule.every_row else np.unique(ids)
            totals = np.zeros((len(rows), table.dim), terms.dtype)
            np.add.at(totals, np.searchsorted(rows, ids), terms)
            apply_rule(table, table.rule, rows, totals, rates[table.number], counts[table.number])

    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], order: float) -> float:
        return gradient_norm(self._routes, parts, gradients, order)

    def _occurrences(self, parts: Sequence[Bags]) -> list[tuple[Route, Occurrences]]:
        return [(r, Occurrences.of(r, parts[r.part], r.table.rows, _sum_dtype(r.table))) for r in self._routes]


def _sum_dtype(table: TableBuffers) -> dtypes.DType:
    return dtypes.float32 if table.quantized else dtypes.computed_in(table.arrays[0].dtype)


def _weighted(rows: np.ndarray, found: Occurrences) -> np.ndarray:
    return rows if found.weights is None else rows * found.weights[:, None]


def _divided(x: np.ndarray, found: Occurrences, bags: np.ndarray | slice) -> np.ndarray:
    """Divide each row of `x` by its bag's divisor. Where that is 0, the row becomes zeros."""
    if found.divisors is None:
        return x
    divisors = found.divisors[bags, None].astype(x.dtype)
    return np.where(divisors == 0, 0, x / divisors)


def apply_rule(
    table: TableBuffers,
    rule: Rule,
    rows: np.ndarray,
    gradients: np.ndarray,
    rate: float,
    count: int,
    *,
    numbers: np.ndarray | None = None,
) -> None:
    """Apply `rule` to `rows` in place. The rule sees `numbers` as their row numbers, by default `rows` itself."""
    old, numbers = tuple(array[rows] for array in table.arrays), rows if numbers is None else numbers
    for array, new in zip(table.arrays, _evaluate(rule, table, numbers, gradients, rate, count, old), strict=True):
        array[rows] = new


def _evaluate(
    rule: Rule,
    table: TableBuffers,
    rows: np.ndarray,
    gradients: np.ndarray,
    rate: float,
    count: int,
    arrays: tuple[np.ndarray, ...],
) -> list[np.ndarray]:
    """Run `rule` on many rows at once, holding each value as a matrix that broadcasts to `[rows, its size]`."""
    given = RuleInputs[object](rate, count, table.key, rows[:, None], np.arange(table.dim), gradients, arrays)
    pairs = zip(rule.graph.inputs, given.flatten(), strict=True)
    results = {value: np.atleast_2d(np.asarray(x).astype(value.dtype)) for value, x in pairs}
    for value, op in rule.graph.nodes:
        operands = [results[operand] for operand in value.operands]
        if isinstance(op, Reduce):
            whole = np.broadcast_to(operands[0], (len(operands[0]), value.operands[0].size))
            results[value] = Reduce(op.kind, (1,))(whole)[:, None] if op.axes else whole
        else:
            results[value] = operands[0] if isinstance(op, Broadcast | Reshape) else np.atleast_2d(op(*operands))
    return [results[value] for value in rule.graph.outputs]
