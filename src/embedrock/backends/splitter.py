"""The `Splitter` of the host back ends, in NumPy.

A *cell* is `dim` columns of one example's activations: a bag, or one place in a sequence. A *band* is all routes of
one dim. Side by side, a band's activations are a matrix with a row for each cell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from embedrock.backends.occurrences import Occurrences, count_dropped
from embedrock.backends.protocol import Backend, Bags, Partition, Route, Shares, split
from embedrock.dtypes import float32, int64

_NONE = np.empty(0, float32)


class _Band:
    def __init__(self, dim: int, routes: Sequence[Route]) -> None:
        self.dim, self.width = dim, 0
        self.columns: dict[int, slice] = {}
        """For each of its routes, by number, the columns within the band."""
        for number, route in enumerate(routes):
            if route.table.dim == dim:
                self.columns[number] = slice(self.width, self.width + route.columns.stop - route.column)
                self.width = self.columns[number].stop


class _Entries(NamedTuple):
    """The ids of one route, ready to be sorted by destination."""

    destinations: np.ndarray
    """The rank that holds the row, times the number of tables, plus the table's position."""
    rows: np.ndarray
    cells: np.ndarray
    weights: np.ndarray | None


class _Origins(NamedTuple):
    size: int
    cells: np.ndarray
    """The cell of each share, within its band."""
    scales: dict[int, np.ndarray]
    """By dim, the factor that completes the combiner for each cell."""


class NumPySplitter:
    def __init__(self, backend: Backend, routes: Sequence[Route], partition: Partition) -> None:
        self._backend, self._routes, self._partition = backend, routes, partition
        self._bands = {dim: _Band(dim, routes) for dim in sorted({route.table.dim for route in routes})}
        self._positions = {table: position for position, table in enumerate(partition.tables)}
        self._dims = np.array([table.dim for table in partition.tables])
        self._destination = np.min_scalar_type(partition.ranks * len(self._dims))  # NumPy radix-sorts up to 16 bits

    def split(self, parts: Sequence[Bags]) -> Shares:
        size, (ranks, tables, word) = parts[0].size, self._partition
        found = [Occurrences.of(route, parts[route.part], tables[route.table].rows) for route in self._routes]
        scales = {dim: np.ones(size * band.width // dim, float32) for dim, band in self._bands.items()}
        entries = [self._entries(number, own, scales) for number, own in enumerate(found)]
        entries.sort(key=lambda own: own.destinations[:1].tolist())
        destinations, weights = np.concatenate([own.destinations for own in entries]), _NONE
        rows = np.concatenate([own.rows for own in entries], dtype=word)
        cells = np.concatenate([own.cells for own in entries])
        if any(own.weights is not None for own in entries):
            weights = np.concatenate(
                [np.ones(len(e.rows), float32) if e.weights is None else e.weights for e in entries]
            )
        if (destinations[1:] < destinations[:-1]).any():  # whole tables are in order already
            order = np.argsort(destinations, kind="stable")  # which keeps the ids of a share next to each other
            destinations, rows, cells = destinations.take(order), rows.take(order), cells.take(order)
            weights = weights.take(order) if len(weights) else weights

        begins = np.ones(len(rows) + 1, bool)
        begins[1:-1] = (cells[1:] != cells[:-1]) | (destinations[1:] != destinations[:-1])
        starts = np.flatnonzero(begins)
        lengths = np.diff(starts).astype(word) if len(starts) <= len(rows) else _NONE
        bounds = np.searchsorted(destinations, np.arange(ranks * len(tables) + 1, dtype=destinations.dtype))
        counts = (np.diff(edges).reshape(ranks, -1) for edges in (np.searchsorted(starts, bounds), bounds))
        origins = _Origins(size, cells.take(starts[:-1]) if len(lengths) else cells, scales)
        return Shares(next(counts), next(counts), rows, lengths, weights, count_dropped(found), origins)

    def combine(self, shares: Shares, answers: np.ndarray) -> np.ndarray:
        size, bands = shares.origins.size, self._bands.values()
        if len(bands) == 1:
            (band,) = bands
            return self._add_up(shares, band, answers)
        lengths = np.stack([self._floats(shares, band) for band in bands], axis=1)
        pieces = split(answers, lengths.ravel().tolist())
        result: np.ndarray = self._backend.empty(size, sum(band.width for band in bands), float32)
        for index, band in enumerate(bands):
            sums = self._add_up(shares, band, np.concatenate(pieces[index :: len(bands)]))
            for number, columns in band.columns.items():
                result[:, self._routes[number].columns] = sums[:, columns]
        return result

    def spread(self, shares: Shares, gradients: Sequence[np.ndarray | None], factor: float) -> np.ndarray:
        by_band = []
        for band in self._bands.values():
            cells = self._cells(shares, band)
            matrix, scales = self._cell_gradients(band, gradients, shares.origins.size), shares.origins.scales[band.dim]
            vector = self._gather(matrix, cells, scales.take(cells), factor).ravel()
            if len(self._bands) == 1:
                return vector
            by_band.append(split(vector, self._floats(shares, band).tolist()))
        return np.concatenate([piece for pieces in zip(*by_band, strict=True) for piece in pieces])

    def _entries(self, number: int, found: Occurrences, scales: dict[int, np.ndarray]) -> _Entries:
        """Find the destination and the cell of each id of a route, and write its bags' factors into `scales`."""
        table, ids = self._routes[number].table, found.ids
        band, (first_rank, run, rows) = self._bands[table.dim], self._partition.tables[table]
        first_cell, cells_per_example = band.columns[number].start // band.dim, band.width // band.dim
        cells, weights = found.bags * cells_per_example + (first_cell + found.places), found.weights
        if found.divisors is not None:
            scales[band.dim][first_cell::cells_per_example], weights = found.normalized()
        destination = first_rank * len(self._dims) + self._positions[table]
        if rows is None or run >= rows:
            return _Entries(np.full(len(ids), destination, self._destination), ids, cells, weights)
        ranks = ids // int64.type(run)
        return _Entries(
            ranks.astype(self._destination) * len(self._dims) + destination, ids - ranks * run, cells, weights
        )

    def _floats(self, shares: Shares, band: _Band) -> np.ndarray:
        """Return how many floats of each rank's answer belong to a band."""
        return np.asarray(shares.share_counts @ (self._dims == band.dim) * band.dim)

    def _cells(self, shares: Shares, band: _Band) -> np.ndarray:
        """Return the cell of each of a band's shares."""
        cells: np.ndarray = shares.origins.cells
        if len(self._bands) == 1:
            return cells
        in_band = np.tile(self._dims == band.dim, self._partition.ranks)
        return cells.compress(np.repeat(in_band, shares.share_counts.ravel()))

    def _add_up(self, shares: Shares, band: _Band, answers: np.ndarray) -> np.ndarray:
        """Compute a band's activations: add each share's sum to its cell, and scale the cell."""
        sums, cells, scales = answers.reshape(-1, band.dim), self._cells(shares, band), shares.origins.scales[band.dim]
        share_of_cell = np.full(len(scales), -1)
        share_of_cell[cells] = np.arange(len(cells))
        if len(cells) == len(scales) and (share_of_cell >= 0).all():  # one share a cell takes a fifth of the time
            totals = self._gather(sums, share_of_cell, scales, 1.0)
        else:
            entries = scales.take(cells), cells, np.arange(len(cells) + 1)
            totals = scipy.sparse.csc_array(entries, shape=(len(scales), len(cells))) @ sums
            totals[np.flatnonzero(scales == 0)] = 0
        return totals.reshape(shares.origins.size, band.width)

    def _cell_gradients(self, band: _Band, gradients: Sequence[np.ndarray | None], size: int) -> np.ndarray:
        whole = gradients[0] if len(gradients) == 1 else None
        if whole is not None and len(self._bands) == 1:
            return whole.reshape(-1, band.dim)
        matrix: np.ndarray = self._backend.empty(size, band.width, float32)
        for number, columns in band.columns.items():
            own = gradients[number] if whole is None else whole[:, self._routes[number].columns]
            matrix[:, columns] = 0 if own is None else own
        return matrix.reshape(-1, band.dim)

    @np.errstate(all="ignore")
    def _gather(self, matrix: np.ndarray, rows: np.ndarray, scales: np.ndarray, factor: float) -> np.ndarray:
        """Take `rows` of a matrix, and multiply each by its scale and by `factor`."""
        result: np.ndarray = self._backend.empty(len(rows), matrix.shape[1], float32)
        matrix.take(rows, 0, result, "clip")  # the default mode copies twice
        if len(rows) and scales.min() != scales.max():
            result *= (scales * float32.type(factor))[:, None]
        elif len(rows) and (uniform := scales[0] * float32.type(factor)) != 1:
            result *= uniform
        result[np.flatnonzero(scales == 0)] = 0  # multiplying by 0 would let a NaN through
        return result
