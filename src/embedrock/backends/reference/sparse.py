"""Lookups and updates, stated as directly as NumPy allows."""

from collections.abc import Iterator, Sequence

import numpy as np

from embedrock import dtypes
from embedrock.backends.protocol import Bags, Route, TableBuffers
from embedrock.backends.reference.occurrences import Occurrences, count_dropped
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


class ReferencePlan:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes, self.updates = routes, 0

    def check(self, parts: Sequence[Bags]) -> None:
        self._occurrences(parts)

    @np.errstate(all="ignore")
    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray]) -> np.ndarray | None:
        everything = self._occurrences(parts)
        for route, found in everything:
            rows, out = _rows(route.table, found.ids), outs[route.matrix][:, route.columns]
            totals = np.zeros((len(out), max(route.sequence_length, 1), route.table.dim), rows.dtype)
            np.add.at(totals, (found.bags, np.asarray(found.places)), _weighted(rows, found))
            out[:] = _divided(totals.reshape(out.shape), found, slice(None))
        return count_dropped([found for _, found in everything])

    @np.errstate(all="ignore")
    def update(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        found, self.updates = [*self._row_gradients(parts, gradients)], self.updates + 1
        for table, rows, totals in found:
            assert table.rule is not None
            apply_rule(table, table.rule, rows, totals, rates[table.number], counts[table.number])

    @np.errstate(all="ignore")
    def gradient_norm(self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], order: float) -> float:
        totals = [totals.ravel() for _, _, totals in self._row_gradients(parts, gradients)]
        return float(np.linalg.norm(np.concatenate([[0.0], *totals]), order))

    @np.errstate(all="ignore")
    def weight_gradients(self, parts: Sequence[Bags], gradient: np.ndarray) -> list[np.ndarray | None]:
        results = [None if part.weights is None else np.zeros_like(part.weights) for part in parts]
        for route, found in self._occurrences(parts):
            if (result := results[route.part]) is not None and found.weights is not None:
                slopes = (gradient[found.bags, route.columns] * _rows(route.table, found.ids)).sum(1)
                if found.divisors is not None:
                    divisors = found.divisors[found.bags]
                    combined = np.bincount(found.bags, slopes * found.weights)[found.bags] / divisors
                    slopes = slopes - combined * (1 if route.combiner == "mean" else found.weights / divisors)
                result[found.positions] = _divided(slopes[:, None], found, found.bags)[:, 0]
        return results

    def _row_gradients(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray]
    ) -> Iterator[tuple[TableBuffers, np.ndarray, np.ndarray]]:
        """Yield each table that trains, with the rows to update and their gradients."""
        by_table: dict[TableBuffers, list[tuple[np.ndarray, np.ndarray]]] = {}
        for route, found in self._occurrences(parts):
            if route.table.rule is not None:
                gradient = gradients[route.matrix][:, route.columns].astype(_sum_dtype(route.table))
                gradient = gradient.reshape(len(gradient), max(route.sequence_length, 1), route.table.dim)
                terms = _divided(_weighted(gradient[found.bags, found.places], found), found, found.bags)
                by_table.setdefault(route.table, []).append((found.ids, terms))
        for table, pairs in by_table.items():
            ids, terms = map(np.concatenate, zip(*pairs, strict=True))
            rows = np.arange(table.rows) if table.rule and table.rule.every_row else np.unique(ids)
            totals = np.zeros((len(rows), table.dim), terms.dtype)
            np.add.at(totals, np.searchsorted(rows, ids), terms)
            yield table, rows, totals

    def _occurrences(self, parts: Sequence[Bags]) -> list[tuple[Route, Occurrences]]:
        return [(r, Occurrences.of(r, parts[r.part], r.table.rows, _sum_dtype(r.table))) for r in self._routes]


def _sum_dtype(table: TableBuffers) -> dtypes.DType:
    return dtypes.float32 if table.quantized else dtypes.computed_in(table.arrays[0].dtype)


def _rows(table: TableBuffers, ids: np.ndarray) -> np.ndarray:
    rows = table.arrays[0][ids]
    rows = table.quantized.decode(rows) if table.quantized else rows.astype(_sum_dtype(table))
    return rows if table.transform is None else _evaluate(table.transform, table, ids, rows, 0, 0, (rows,))[0]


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
