"""The answering side: sum the rows of each share that arrives, and update the rows from the shares' gradients."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

from embedrock.backends.protocol import Bags, Format, Plan, Route
from embedrock.dtypes import float32
from embedrock.embedding.routing import REMEMBERED_PLANS
from embedrock.embedding.sharded.exchange import split
from embedrock.embedding.sharded.messages import Layout, Message
from embedrock.embedding.tables import Tables

Kinds: TypeAlias = tuple[tuple[str, Format], ...]
"""The table and the format of each part."""


class Server:
    """This rank's rows. Each message gives each table a part of its own, so one native call serves all ranks."""

    def __init__(self, tables: Tables, layout: Layout) -> None:
        self._tables, self._dims = tables, layout.dims
        self._in_order = [tables[name] for name in layout.positions]
        self._held = np.array([len(table.held) > 0 for table in self._in_order])
        self._plan = functools.lru_cache(REMEMBERED_PLANS)(functools.partial(_plan, tables))

    def floats(self, messages: Sequence[Message]) -> int:
        """The length of the answers to these messages, and of their gradients."""
        return sum(int(message.share_counts @ self._dims) for message in messages)

    def lookup(self, messages: Sequence[Message]) -> np.ndarray:
        answers = np.asarray(self._tables.backend.empty(1, self.floats(messages), float32)[0])
        kinds, parts, matrices = self._unpack(messages, answers)
        if kinds:
            self._plan(kinds, False).lookup(parts, matrices)
        return answers

    def check_room(self, messages: Sequence[Message], gradients: np.ndarray) -> None:
        """Raise if `update` would bring a table more new keys than it can take."""
        kinds, parts, _ = self._unpack(messages, gradients)
        if kinds:
            self._plan(kinds, True).check(parts)

    def update(self, messages: Sequence[Message], gradients: np.ndarray, steps: np.ndarray) -> None:
        kinds, parts, matrices = self._unpack(messages, gradients)
        rates = messages[0].rates.copy()
        if kinds:
            self._tables.step(self._plan(kinds, True), parts, matrices, rates, steps)
        else:  # every rank counts every table's steps, whether it holds any of its rows or not
            self._tables.counts += steps
            self._tables.latest_rates = rates

    def used(self, messages: Sequence[Message]) -> set[str]:
        used = np.any([message.used for message in messages], axis=0)
        return {table.config.name for table, is_used in zip(self._in_order, used, strict=True) if is_used}

    def gradient_norms(self, messages: Sequence[Message], gradients: np.ndarray, order: float) -> list[float]:
        """For each table with ids here, the norm of its gradient once each row's terms are summed."""
        by_table: dict[str, list[tuple[Bags, np.ndarray]]] = {}
        for (name, _), bags, matrix in zip(*self._unpack(messages, gradients), strict=True):
            if len(bags.ids):
                by_table.setdefault(name, []).append((bags, matrix))
        return [_norm(_row_gradients(terms), order) for terms in by_table.values()]

    def _unpack(self, messages: Sequence[Message], floats: np.ndarray) -> tuple[Kinds, list[Bags], list[np.ndarray]]:
        kinds, parts, matrices = [], [], []
        for message, own in zip(messages, split(floats, [self.floats([m]) for m in messages]), strict=True):
            wanted = np.flatnonzero((message.used != 0) & self._held).tolist()
            counts = message.share_counts, message.id_counts, message.share_counts * self._dims
            share_at, id_at, float_at = ([0, *np.cumsum(count).tolist()] for count in counts)
            for i in wanted:
                table, ids, shares = self._in_order[i], slice(id_at[i], id_at[i + 1]), share_at[i + 1] - share_at[i]
                offsets = _offsets(message.lengths[share_at[i] : share_at[i + 1]]) if len(message.lengths) else None
                bags = Bags(shares, message.ids[ids], offsets, message.weights[ids] if len(message.weights) else None)
                kinds.append((table.config.name, bags.format))
                parts.append(bags)
                matrices.append(own[float_at[i] : float_at[i + 1]].reshape(shares, table.config.dim))
        return tuple(kinds), parts, matrices


def _plan(tables: Tables, kinds: Kinds, update: bool) -> Plan:
    views = {name: table.stored if update else table.frozen for name, table in tables.items()}
    routes = [Route(views[name], format, "sum", part=i, matrix=i) for i, (name, format) in enumerate(kinds)]
    return tables.plan(routes, update=update)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, lengths.dtype)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _row_gradients(terms: Sequence[tuple[Bags, np.ndarray]]) -> np.ndarray:
    rows, places = np.unique(np.concatenate([bags.ids for bags, _ in terms]), return_inverse=True)
    total = None
    for (bags, gradients), own in zip(terms, split(places, [len(bags.ids) for bags, _ in terms]), strict=True):
        weights = np.ones(len(own), float32) if bags.weights is None else bags.weights
        offsets = np.arange(len(own) + 1) if bags.offsets is None else bags.offsets
        term = scipy.sparse.csc_array((weights, own, offsets), shape=(len(rows), bags.size)) @ gradients
        total = term if total is None else total + term
    return np.asarray(total)


@np.errstate(all="ignore")
def _norm(matrix: np.ndarray, order: float) -> float:
    if order == 2:  # by rows and then in float64: a float32 sum of millions of squares drifts
        return float(np.sqrt(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64)))
    return float(np.linalg.norm(matrix.ravel().astype(np.float64), order))
