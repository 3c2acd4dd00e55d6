"""The arithmetic of a sharded step, stated as directly as NumPy allows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock.backends.keys import holder_of, key_hashes
from embedrock.backends.protocol import Bags, Route
from embedrock.backends.reference.occurrences import Occurrences, count_dropped
from embedrock.backends.sharding import (
    LINE_FLOATS,
    LONG_SHARE,
    Entries,
    Form,
    Ownership,
    Partition,
    Shares,
    by_dim,
    width_of,
)
from embedrock.dtypes import float32, int64


class _Cut(NamedTuple):
    """One route's shares, which are numbered in the order of their ranks."""

    form: Form
    ranks: np.ndarray
    lengths: np.ndarray
    ids: np.ndarray  # this and `weights` follow the shares
    weights: np.ndarray
    entries: tuple[np.ndarray, np.ndarray, np.ndarray]  # cells, shares and scales


class ReferenceSplitter:
    def __init__(self, routes: Sequence[Route], partition: Partition) -> None:
        self._routes, self._partition = routes, partition

    def split(self, parts: Sequence[Bags]) -> Shares:
        (ranks, tables, word), routes = self._partition, self._routes
        found = [Occurrences.of(route, parts[route.part], tables[route.table].rows) for route in routes]
        cuts = [_cut(route, own, tables[route.table], parts[0].size) for route, own in zip(routes, found, strict=True)]
        counts, edges = np.zeros((ranks, len(routes), 2), int64), np.zeros((ranks + 1, 3), int64)
        ids, offsets, weights, places = [], [np.empty(0, int64)], [], [np.empty(len(x.ranks), int64) for x in cuts]
        for rank in range(ranks):
            floats = edges[rank, 2]
            for number, (route, cut) in enumerate(zip(routes, cuts, strict=True)):
                lengths, sent = cut.lengths[cut.ranks == rank], np.repeat(cut.ranks == rank, cut.lengths)
                counts[rank, number] = len(lengths), lengths.sum()
                ids.append(cut.ids[sent])
                weights.append(cut.weights[sent])
                offsets += [] if cut.form == Form.ROWS else [np.cumsum([0, *lengths])]
                places[number][cut.ranks == rank] = floats + route.table.dim * np.arange(len(lengths))
                floats += route.table.dim * len(lengths)
            edges[rank + 1] = sum(map(len, ids)), sum(map(len, offsets)), floats + -floats % LINE_FLOATS
        terms = [(cut.entries[0], own[cut.entries[1]], cut.entries[2]) for cut, own in zip(cuts, places, strict=True)]
        bounds, forms = np.cumsum([0, *(len(own[0]) for own in terms)]), np.array([cut.form for cut in cuts])
        return Shares(
            forms,
            counts,
            edges,
            np.concatenate(ids, dtype=word),
            np.concatenate(offsets, dtype=np.int32),
            np.concatenate(weights, dtype=float32)[: None if Form.WEIGHTED_SUMS in forms else 0],
            count_dropped(found),
            Entries(parts[0].size, np.c_[bounds[:-1], bounds[1:]], *map(np.concatenate, zip(*terms, strict=True))),
        )

    @np.errstate(all="ignore")
    def combine(self, shares: Shares, answers: np.ndarray) -> np.ndarray:
        activations = np.zeros((shares.entries.size, width_of(self._routes)), float32)
        for dim, cells, places, scales in by_dim(self._routes, shares.entries):
            np.add.at(activations.ravel(), _spans(cells, dim), answers[_spans(places, dim)] * scales[:, None])
        return activations

    @np.errstate(all="ignore")
    def spread(self, shares: Shares, gradients: Sequence[np.ndarray | None], factor: float) -> np.ndarray:
        result = np.zeros(shares.edges[-1, 2], float32)
        whole = np.zeros((shares.entries.size, width_of(self._routes)), float32)
        for route, gradient in zip(self._routes, gradients, strict=False):
            whole[:, route.columns if gradients[1:] else slice(None)] = 0 if gradient is None else gradient
        for dim, cells, places, scales in by_dim(self._routes, shares.entries):
            np.add.at(result, _spans(places, dim), whole.ravel()[_spans(cells, dim)] * (scales * factor)[:, None])
        return result


def _spans(starts: np.ndarray, dim: int) -> np.ndarray:
    return np.asarray(starts[:, None] + np.arange(dim))


def _cut(route: Route, found: Occurrences, owners: Ownership, size: int) -> _Cut:
    ids, cells = found.ids.astype(int64), found.bags * max(route.sequence_length, 1) + found.places
    if owners.rows is None:
        ranks, rows = holder_of(key_hashes(ids, owners.run), owners.holders), ids
    else:
        ranks, rows = np.divmod(ids, owners.run)
    scales = np.ones(len(ids), float32) if found.weights is None else found.weights
    divisors = np.ones(len(ids), float32) if found.divisors is None else found.divisors[found.bags].astype(float32)
    scales = np.where(divisors == 0, 0, scales / np.where(divisors == 0, 1, divisors))
    pools = not route.sequence_length and len(ids) >= LONG_SHARE * size * owners.holders > 0
    form = Form.ROWS if not pools else Form.SUMS if found.weights is None else Form.WEIGHTED_SUMS

    alike = cells if pools else np.arange(len(ids)) if owners.counts_ids else ids
    _, firsts, inverse = np.unique(np.c_[ranks, alike], axis=0, return_index=True, return_inverse=True)
    order = np.lexsort((firsts, ranks[firsts]))  # keys are admitted in the order in which they first occur
    firsts, shares = firsts[order], np.argsort(order)[inverse.ravel()]
    sent = np.argsort(shares, kind="stable") if pools else firsts
    terms = np.sort(firsts) if pools else np.arange(len(ids))
    terms = terms[divisors[terms] != 0]  # a scale of 0 alone would let a NaN through
    entries = cells[terms], shares[terms], np.where(form == Form.WEIGHTED_SUMS, 1, scales[terms])
    return _Cut(form, owners.first_rank + ranks[firsts], np.bincount(shares[sent]), rows[sent], scales[sent], entries)
