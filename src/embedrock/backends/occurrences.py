"""Bags unpacked in NumPy, for the reference back end, the host's splitter and the host's gradient norm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock.backends.protocol import Bags, RejectedBags, Route, TableBuffers
from embedrock.dtypes import DType, float32, float64


class Occurrences(NamedTuple):
    """The ids of one route that are used, each with its bag, its place in a sequence and its weight."""

    ids: np.ndarray
    bags: np.ndarray
    places: np.ndarray | int
    weights: np.ndarray | None
    divisors: np.ndarray | None
    """What the combiner divides each bag's sum by. None means 1."""
    dropped: int

    @staticmethod
    @np.errstate(all="ignore")
    def of(route: Route, part: Bags, rows: int | None, dtype: DType = float32) -> "Occurrences":
        """Unpack a route's bags, checking ids against `rows` unless that is None. Weights are summed in `dtype`."""
        begin, end, bags = route.position * part.size, (route.position + 1) * part.size, np.arange(part.size)
        if part.offsets is not None:
            offsets = part.offsets[begin : end + 1]
            begin, end, lengths = offsets[0], offsets[-1], offsets[1:] - offsets[:-1]
            if begin < 0 or end > len(part.ids) or (offsets[1:] < offsets[:-1]).any():
                raise RejectedBags
            bags = bags if (lengths == 1).all() else np.repeat(bags, lengths)
        ids, weights, dropped = part.ids[begin:end], None if part.weights is None else part.weights[begin:end], 0
        if rows is not None and len(ids) and not (ids.min() >= 0 and ids.max() < rows):
            if not route.drop_invalid:
                raise RejectedBags
            valid = (ids >= 0) & (ids < rows)
            dropped = len(ids) - int(valid.sum())
            ids, bags, weights = ids[valid], bags[valid], None if weights is None else weights[valid]

        if route.sequence_length:
            places = np.arange(len(ids)) - np.searchsorted(bags, bags)
            fits = places < route.sequence_length
            return Occurrences(ids[fits], bags[fits], places[fits], None, None, dropped)
        if route.combiner == "sum" or (part.offsets is None and weights is None):
            return Occurrences(ids, bags, 0, weights, None, dropped)
        totals = np.bincount(bags, minlength=part.size) if weights is None else np.zeros(part.size, dtype)
        if weights is not None:  # added as the kernels do, so that the same bags come to zero
            np.add.at(totals, bags, weights if route.combiner == "mean" else weights * weights)
        return Occurrences(ids, bags, 0, weights, totals if route.combiner == "mean" else np.sqrt(totals), dropped)

    @np.errstate(all="ignore")
    def normalized(self) -> tuple[np.ndarray | int, np.ndarray | None]:
        """Return a scale for each bag and a weight for each id that together apply the combiner.

        The scale is 0 where the divisor is. Weights are divided directly, since one over a tiny total overflows.
        """
        if self.divisors is None:
            return 1, self.weights
        if self.weights is None:
            return np.where(self.divisors == 0, 0, 1 / self.divisors), None
        return self.divisors != 0, self.weights / np.where(self.divisors == 0, 1, self.divisors).take(self.bags)


def count_dropped(routes: Sequence[Occurrences]) -> np.ndarray | None:
    return np.array([found.dropped for found in routes]) if any(found.dropped for found in routes) else None


@np.errstate(all="ignore")
def gradient_norm(
    routes: Sequence[Route], parts: Sequence[Bags], gradients: Sequence[np.ndarray], order: float
) -> float:
    """Implement `Plan.gradient_norm` on the host."""
    import scipy.sparse  # which is slow to import

    by_table: dict[TableBuffers, list[tuple[np.ndarray, ...]]] = {}
    for route in (route for route in routes if route.table.rule is not None):
        found = Occurrences.of(route, parts[route.part], route.table.rows if route.drop_invalid else None)
        (scales, weights), cells = found.normalized(), gradients[route.matrix][:, route.columns]
        if isinstance(scales, np.ndarray):
            cells = np.where(scales[:, None] == 0, 0, cells * scales[:, None].astype(float32))
        cells = cells.reshape(-1, route.table.dim)
        counts = np.bincount(found.bags * max(route.sequence_length, 1) + found.places, minlength=len(cells))
        weights = np.ones(len(found.ids), float32) if weights is None else weights
        by_table.setdefault(route.table, []).append((found.ids, weights, counts, cells))
    norms = [0.0]
    for terms in by_table.values():
        ids, weights, counts, cells = map(np.concatenate, zip(*terms, strict=True))
        rows, places = np.unique(ids, return_inverse=True)
        sums = scipy.sparse.csc_array((weights, places, np.r_[0, counts.cumsum()]), (len(rows), len(cells))) @ cells
        if order == 2:  # by rows and then in float64: a float32 sum of millions of squares drifts
            norms.append(np.sqrt(np.einsum("ij,ij->i", sums, sums).sum(dtype=float64)))
        elif len(rows):
            norms.append(float(np.linalg.norm(sums.ravel().astype(float64), order)))
    return float(np.linalg.norm(norms, order))
