"""Lookups and updates, stated as directly as NumPy allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedrock import dtypes
from embedrock.backends.protocol import Bags, RejectedBags, Route, Table
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


@dataclass(frozen=True)
class Occurrences:
    """The ids of one route that count, each with its bag, its place in a sequence and its weight."""

    ids: np.ndarray
    bags: np.ndarray
    places: np.ndarray
    weights: np.ndarray
    divisors: np.ndarray
    """One for each bag."""
    dropped: int

    @staticmethod
    def of(route: Route, part: Bags) -> "Occurrences":
        first = route.position * part.size
        offsets = np.arange(len(part.ids) + 1) if part.offsets is None else part.offsets
        if (offsets[1:] < offsets[:-1]).any():
            raise RejectedBags
        offsets = offsets[first : first + part.size + 1]
        positions = np.arange(offsets[0], offsets[-1])
        bags = np.repeat(np.arange(part.size), np.diff(offsets))
        valid = (part.ids[positions] >= 0) & (part.ids[positions] < route.table.rows)
        if not (route.drop_invalid or valid.all()):
            raise RejectedBags
        positions, bags, places = positions[valid], bags[valid], np.zeros(valid.sum(), int)
        if route.sequence_length:
            places = np.arange(len(bags)) - np.searchsorted(bags, bags)
            positions, bags, places = (x[places < route.sequence_length] for x in (positions, bags, places))

        dtype = dtypes.float32 if route.table.quantized else dtypes.computed_in(route.table.arrays[0].dtype)
        weights = np.ones(len(bags), dtype) if part.weights is None else part.weights[positions]
        divisors = np.ones(part.size, dtype)
        if route.combiner != "sum" and not route.sequence_length:
            divisors[:] = 0
            np.add.at(divisors, bags, weights if route.combiner == "mean" else weights * weights)
            divisors = divisors if route.combiner == "mean" else np.sqrt(divisors)
        return Occurrences(part.ids[positions], bags, places, weights, divisors, int((~valid).sum()))

    def divide(self, x: np.ndarray, bags: np.ndarray | slice) -> np.ndarray:
        """Each row of `x` over its bag's divisor, or zeros where that is 0."""
        divisors = self.divisors[bags, None]
        return x if (divisors == 1).all() else np.where(divisors == 0, 0, x / divisors)


class ReferencePlan:
    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes

    def check(self, parts: Sequence[Bags]) -> None:
        self._occurrences(parts)

    @np.errstate(all="ignore")
    def lookup(self, parts: Sequence[Bags], outs: Sequence[np.ndarray]) -> np.ndarray | None:
        everything = self._occurrences(parts)
        for route, found in everything:
            table, out = route.table, _columns(route, outs)
            rows = table.arrays[0][found.ids]
            rows = table.quantized.decode(rows) if table.quantized else rows.astype(found.divisors.dtype)
            if table.transform is not None:
                (rows,) = _evaluate(table.transform, table, found.ids, rows, 0, 0, (rows,))
            totals = np.zeros((len(out), max(route.sequence_length, 1), table.dim), rows.dtype)
            np.add.at(totals, (found.bags, found.places), rows * found.weights[:, None])
            out[:] = found.divide(totals.reshape(out.shape), slice(None))
        dropped = np.array([found.dropped for _, found in everything])
        return dropped if dropped.any() else None

    @np.errstate(all="ignore")
    def update(
        self, parts: Sequence[Bags], gradients: Sequence[np.ndarray], rates: np.ndarray, counts: np.ndarray
    ) -> None:
        by_table: dict[Table, list[tuple[np.ndarray, np.ndarray]]] = {}
        for route, found in self._occurrences(parts):
            if route.table.rule is not None:
                gradient = _columns(route, gradients).astype(found.divisors.dtype)
                gradient = gradient.reshape(len(gradient), max(route.sequence_length, 1), route.table.dim)
                terms = found.divide(gradient[found.bags, found.places] * found.weights[:, None], found.bags)
                by_table.setdefault(route.table, []).append((found.ids, terms))
        for table, pairs in by_table.items():
            assert table.rule is not None
            ids, terms = map(np.concatenate, zip(*pairs, strict=True))
            rows = np.arange(table.rows) if table.rule.every_row else np.unique(ids)
            totals = np.zeros((len(rows), table.dim), terms.dtype)
            np.add.at(totals, np.searchsorted(rows, ids), terms)
            apply_rule(table, table.rule, rows, totals, rates[table.number], counts[table.number])

    @np.errstate(all="ignore")
    def _occurrences(self, parts: Sequence[Bags]) -> list[tuple[Route, Occurrences]]:
        return [(route, Occurrences.of(route, parts[route.part])) for route in self._routes]


def _columns(route: Route, matrices: Sequence[np.ndarray]) -> np.ndarray:
    return matrices[route.matrix][:, route.column : route.column + max(route.sequence_length, 1) * route.table.dim]


def apply_rule(
    table: Table,
    rule: Rule,
    rows: np.ndarray,
    gradients: np.ndarray,
    rate: float,
    count: int,
    *,
    numbers: np.ndarray | None = None,
) -> None:
    """The rule takes each row for the one of that number, by default its own."""
    old, numbers = tuple(array[rows] for array in table.arrays), rows if numbers is None else numbers
    for array, new in zip(table.arrays, _evaluate(rule, table, numbers, gradients, rate, count, old), strict=True):
        array[rows] = new


def _evaluate(
    rule: Rule,
    table: Table,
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
