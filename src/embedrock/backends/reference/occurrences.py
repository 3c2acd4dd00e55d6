"""Bags unpacked in NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock.backends.protocol import NO_PADDING, Bags, RejectedBags, Route
from embedrock.dtypes import DType, float32


class Occurrences(NamedTuple):
    """The ids of one route that are used, each with its bag, its place in a sequence and its weight."""

    ids: np.ndarray
    bags: np.ndarray
    places: np.ndarray | int
    weights: np.ndarray | None
    divisors: np.ndarray | None
    """What the combiner divides each bag's sum by. None means 1."""
    dropped: int
    positions: np.ndarray | slice
    """Where the ids are in their part."""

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
        ids, dropped, used = part.ids[begin:end], 0, None
        if rows is not None and len(ids) and not (ids.min() >= 0 and ids.max() < rows):
            if route.invalid_ids == "raise":
                raise RejectedBags
            used = (ids >= 0) & (ids < rows)
            dropped = len(ids) - int(used.sum())
        if route.sequence_length:
            takes_place = used if used is not None and route.invalid_ids == "drop" else np.ones(len(ids), bool)
            earlier = np.cumsum(takes_place) - takes_place
            places = earlier - earlier[np.searchsorted(bags, bags)]
            used = (places < route.sequence_length) & (True if used is None else used)
        if route.padding != NO_PADDING:
            used = (ids != route.padding) & (True if used is None else used)
        positions = slice(begin, end) if used is None else begin + np.flatnonzero(used)
        ids, bags = part.ids[positions], bags if used is None else bags[used]
        weights = None if part.weights is None else part.weights[positions]

        if route.sequence_length:
            return Occurrences(ids, bags, places[used], None, None, dropped, positions)
        if route.combiner == "sum" or (part.offsets is None and weights is None):
            return Occurrences(ids, bags, 0, weights, None, dropped, positions)
        totals = np.bincount(bags, minlength=part.size) if weights is None else np.zeros(part.size, dtype)
        if weights is not None:  # added as the kernels do, so that the same bags come to zero
            np.add.at(totals, bags, weights if route.combiner == "mean" else weights * weights)
        divisors = totals if route.combiner == "mean" else np.sqrt(totals)
        return Occurrences(ids, bags, 0, weights, divisors, dropped, positions)


def count_dropped(routes: Sequence[Occurrences]) -> np.ndarray | None:
    return np.array([found.dropped for found in routes]) if any(found.dropped for found in routes) else None
