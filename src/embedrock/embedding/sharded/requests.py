"""The asking side: cut a batch into shares by rank, add up the answers, and give each share its gradient."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from embedrock.backends import get_backend
from embedrock.backends.protocol import Bags, RejectedBags
from embedrock.dtypes import float32, int64
from embedrock.embedding.inputs import Inputs
from embedrock.embedding.routing import Arrangement, Gradients
from embedrock.embedding.sharded.exchange import split
from embedrock.embedding.sharded.messages import Layout, Message

_NONE = np.empty(0, float32)


class _Occurrences(NamedTuple):
    """Ids that count. A *cell* is `dim` columns of one example's activations: a bag, or a place in a sequence."""

    destinations: np.ndarray
    """The rank that holds the row, times the number of tables, plus the table's position."""
    rows: np.ndarray
    cells: np.ndarray
    weights: np.ndarray | None


class _Band:
    """The features of one dim. Side by side, their activations are a matrix with a row for each cell."""

    def __init__(self, dim: int, size: int, arrangement: Arrangement) -> None:
        self.dim, self.size = dim, size
        self.spans = {name: span for name, span in arrangement.spans.items() if span.shape[-1] == dim}
        self.first_cells, self.cells_per_example = {}, 0
        for name, span in self.spans.items():
            self.first_cells[name] = self.cells_per_example
            self.cells_per_example += (span.columns.stop - span.columns.start) // dim
        self.width = self.cells_per_example * dim
        self.scales = np.ones(size * self.cells_per_example, float32)
        """For each cell, one over the combiner's divisor unless the weights carry it, or 0 where that is 0."""

    def columns(self) -> Iterator[tuple[slice, slice]]:
        """Each feature's columns among all activations, and within the band."""
        for name, span in self.spans.items():
            first = self.first_cells[name] * self.dim
            yield span.columns, slice(first, first + span.columns.stop - span.columns.start)

    def add_up(self, sums: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Add each share's sum to its cell, and divide as the combiner says."""
        shares = np.full(len(self.scales), -1)
        shares[cells] = np.arange(len(cells))
        if len(cells) == len(shares) and (shares >= 0).all():  # one share a cell takes a fifth of the time
            return _cleared(_gather(sums, shares, self.scales), self.scales)
        entries = self.scales.take(cells), cells, np.arange(len(cells) + 1)
        return _cleared(scipy.sparse.csc_array(entries, shape=(len(shares), len(cells))) @ sums, self.scales)

    def hand_out(self, gradients: np.ndarray, cells: np.ndarray, factor: float) -> np.ndarray:
        scales = self.scales.take(cells)
        return _cleared(_gather(gradients, cells, scales * float32.type(factor)), scales)


def _cleared(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """With zeros in the rows whose scale is 0. Multiplying by it would let a NaN through."""
    matrix[np.flatnonzero(scales == 0)] = 0
    return matrix


@np.errstate(all="ignore")
def _gather(matrix: np.ndarray, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    result = matrix.take(rows, 0, _empty(len(rows), matrix.shape[1]), "clip")  # the default mode copies twice
    if len(rows) and scales.min() != scales.max():
        result *= scales[:, None]
    elif len(rows) and scales[0] != 1:
        result *= scales[0]
    return result


class Request:
    """One batch, ready to send. It holds copies of the ids and weights. Raises `RejectedBags` for a bad batch."""

    def __init__(self, layout: Layout, inputs: Inputs, arrangement: Arrangement) -> None:
        self._layout, self.arrangement, self.size = layout, arrangement, inputs.size
        self.dropped: dict[str, int] = {}
        self.tables = {layout.features[name].table.name for name in arrangement.spans}
        dims = {span.shape[-1] for span in arrangement.spans.values()}
        self._bands = {dim: _Band(dim, self.size, arrangement) for dim in sorted(dims)}
        sources = arrangement.sources.items()
        self._cut([self._occurrences(name, inputs.parts[part], position) for name, (part, position) in sources])

    def messages(self, tables: set[str], rates: np.ndarray = _NONE) -> Iterator[Message]:
        """One for each rank."""
        used = np.array([name in tables for name in self._layout.positions])
        ids, shares = self._id_counts.sum(1).tolist(), self._share_counts.sum(1).tolist()
        pieces = split(self._rows, ids), split(self._lengths, shares), split(self._weights, ids)
        for fields in zip(self._share_counts, self._id_counts, *pieces, strict=True):
            yield Message(used, rates, *fields)

    @property
    def floats(self) -> np.ndarray:
        """For each rank, the length of its answer, and of the gradients that go to it."""
        return np.asarray(self._share_counts @ self._layout.dims)

    def combine(self, answers: np.ndarray) -> np.ndarray:
        """The activations, from each rank's sum for each of its shares."""
        shape, bands = (self.size, self.arrangement.width), self._bands.values()
        if len(bands) == 1:
            (band,) = bands
            return band.add_up(answers.reshape(-1, band.dim), self._cells).reshape(shape)
        lengths = np.stack([self._shares_of(band) * band.dim for band in bands], axis=1)
        pieces, result = split(answers, lengths.ravel().tolist()), _empty(*shape)
        for number, band in enumerate(bands):
            sums = band.add_up(np.concatenate(pieces[number :: len(bands)]).reshape(-1, band.dim), self._cells_of(band))
            for span, columns in band.columns():
                result[:, span] = sums.reshape(self.size, band.width)[:, columns]
        return result

    def spread(self, gradients: Gradients, factor: float) -> list[np.ndarray]:
        """The transpose of `combine`, times `factor`: for each dim, the gradients of its shares, rank after rank."""
        return [
            band.hand_out(self._cell_gradients(band, gradients), self._cells_of(band), factor).ravel()
            for band in self._bands.values()
        ]

    def by_rank(self, spread: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Cut what `spread` returned into a piece for each rank."""
        for band, vector in zip(self._bands.values(), spread, strict=True):
            yield split(vector, (self._shares_of(band) * band.dim).tolist())

    def _occurrences(self, name: str, bags: Bags, position: int) -> _Occurrences:
        layout, feature = self._layout, self._layout.features[name]
        table, band = feature.table, self._bands[feature.table.dim]
        ids, examples, weights = _unpack(bags, position)
        if table.keys is None and len(ids) and not (ids.min() >= 0 and ids.max() < table.vocabulary_size):
            if feature.invalid_ids != "drop":
                raise RejectedBags
            valid = (ids >= 0) & (ids < table.vocabulary_size)
            self.dropped[name] = len(ids) - int(valid.sum())
            ids, examples, weights = ids[valid], examples[valid], None if weights is None else weights[valid]

        cells = examples * band.cells_per_example + band.first_cells[name]
        if feature.max_sequence_length:
            places = np.arange(len(ids)) - np.searchsorted(examples, examples)
            fits = places < feature.max_sequence_length
            ids, cells = ids[fits], (cells + places)[fits]
        elif table.combiner != "sum" and (bags.offsets is not None or weights is not None):
            own_cells = slice(band.first_cells[name], None, band.cells_per_example)
            band.scales[own_cells], weights = _normalized(table.combiner, examples, weights, self.size)

        (first_rank, run), tables = layout.runs[table.name], len(layout.positions)
        destination = first_rank * tables + layout.positions[table.name]
        if run >= table.vocabulary_size:
            return _Occurrences(np.full(len(ids), destination, layout.destination_type), ids, cells, weights)
        ranks = ids // int64.type(run)
        destinations = ranks.astype(layout.destination_type) * tables + destination
        return _Occurrences(destinations, ids - ranks * run, cells, weights)

    def _cut(self, features: Sequence[_Occurrences]) -> None:
        """Order the ids by destination. The sort is stable, so the ids of a share end up next to each other."""
        layout, features = self._layout, sorted(features, key=lambda found: found.destinations[:1].tolist())
        destinations, weights = np.concatenate([found.destinations for found in features]), _NONE
        rows = np.concatenate([found.rows for found in features], dtype=layout.word)
        cells = np.concatenate([found.cells for found in features])
        if any(found.weights is not None for found in features):
            weights = np.concatenate(
                [np.ones(len(f.rows), float32) if f.weights is None else f.weights for f in features]
            )
        if (destinations[1:] < destinations[:-1]).any():  # whole tables are in order already
            order = np.argsort(destinations, kind="stable")
            destinations, rows, cells = destinations.take(order), rows.take(order), cells.take(order)
            weights = weights.take(order) if len(weights) else weights
        self._rows, self._weights = rows, weights

        begins = np.ones(len(rows) + 1, bool)
        begins[1:-1] = (cells[1:] != cells[:-1]) | (destinations[1:] != destinations[:-1])
        starts = np.flatnonzero(begins)
        self._lengths = np.diff(starts).astype(layout.word) if len(starts) <= len(rows) else _NONE
        self._cells = cells.take(starts[:-1]) if len(self._lengths) else cells

        shape = layout.ranks, len(layout.positions)
        bounds = np.searchsorted(destinations, np.arange(shape[0] * shape[1] + 1, dtype=destinations.dtype))
        self._id_counts = np.diff(bounds).reshape(shape)
        self._share_counts = np.diff(np.searchsorted(starts, bounds)).reshape(shape)

    def _shares_of(self, band: _Band) -> np.ndarray:
        """For each rank."""
        return np.asarray(self._share_counts @ (self._layout.dims == band.dim))

    def _cells_of(self, band: _Band) -> np.ndarray:
        """The cell of each of the band's shares."""
        if len(self._bands) == 1:
            return self._cells
        in_band = np.tile(self._layout.dims == band.dim, self._layout.ranks)
        return self._cells.compress(np.repeat(in_band, self._share_counts.ravel()))

    def _cell_gradients(self, band: _Band, gradients: Gradients) -> np.ndarray:
        if gradients.features is None and len(self._bands) == 1:
            return np.asarray(gradients.matrices[0]).reshape(-1, band.dim)
        given = dict(zip(gradients.features or (), gradients.matrices, strict=False))
        matrix = _empty(self.size, band.width)
        for name, (span, columns) in zip(band.spans, band.columns(), strict=True):
            # A frozen table's features need no gradient.
            matrix[:, columns] = gradients.matrices[0][:, span] if gradients.features is None else given.get(name, 0)
        return matrix.reshape(-1, band.dim)


def _empty(rows: int, width: int) -> np.ndarray:
    """Recycled memory: faulting in a fresh matrix takes longer than filling it."""
    return np.asarray(get_backend("cpu").empty(rows, width, float32))


def _unpack(bags: Bags, position: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """One feature's ids, the example of each, and their weights."""
    begin, end, examples = position * bags.size, (position + 1) * bags.size, np.arange(bags.size)
    if bags.offsets is not None:
        offsets = bags.offsets[begin : end + 1]
        begin, end = offsets[0], offsets[-1]
        if begin < 0 or end > len(bags.ids) or (offsets[1:] < offsets[:-1]).any():
            raise RejectedBags
        lengths = offsets[1:] - offsets[:-1]
        examples = examples if (lengths == 1).all() else np.repeat(examples, lengths)
    return bags.ids[begin:end], examples, None if bags.weights is None else bags.weights[begin:end]


@np.errstate(all="ignore")
def _normalized(
    combiner: str, examples: np.ndarray, weights: np.ndarray | None, size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each bag's scale, and the weights to send. They are divided here: one over a tiny total would overflow."""
    if weights is None:
        counts = np.bincount(examples, minlength=size)
        return np.where(counts == 0, 0, 1 / (counts if combiner == "mean" else np.sqrt(counts))), None
    totals = np.zeros(size, float32)  # added as the back ends do, so that the same bags come to zero
    np.add.at(totals, examples, weights if combiner == "mean" else weights * weights)
    divisors = np.where(totals == 0, 1, totals if combiner == "mean" else np.sqrt(totals))
    return totals != 0, weights / divisors.take(examples)
