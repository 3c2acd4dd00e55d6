"""The answering side of a sharded step, which looks up and updates this rank's rows for all ranks."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from embedrock.backends.protocol import Bags, Format, Plan, Route, split
from embedrock.dtypes import float32
from embedrock.embedding.sharded.messages import Message, MessageLayout
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.routing import remember

Kinds: TypeAlias = tuple[tuple[str, Format], ...]
"""The table and the format of each part."""


class RowOwner:
    """Runs the messages that arrive. Each table of each message is one part, so one native call serves all ranks."""

    def __init__(self, state: EngineState, layout: MessageLayout) -> None:
        self._state, self._layout = state, layout
        self._held = np.array([len(table.held) > 0 for table in layout.tables])
        self._plan = remember(functools.partial(_plan, state))

    def lookup(self, messages: Sequence[Message]) -> np.ndarray:
        """Compute the weighted sum of each share's rows, as one vector."""
        answers: np.ndarray = self._state.backend.empty(1, self._layout.floats(messages), float32)[0]
        plan, parts, matrices = self._unpack(messages, answers, update=False)
        if plan:
            plan.lookup(parts, matrices)
        return answers

    def check_room(self, messages: Sequence[Message], gradients: np.ndarray) -> None:
        """Raise if `update` would bring a table more new keys than it can take."""
        plan, parts, _ = self._unpack(messages, gradients, update=True)
        if plan:
            plan.check(parts)

    def update(self, messages: Sequence[Message], gradients: np.ndarray, paused: frozenset[str]) -> None:
        used = np.any([message.used for message in messages], axis=0)
        trained = {table.config.name for table, is_used in zip(self._layout.tables, used, strict=True) if is_used}
        rates, steps = messages[0].rates.copy(), self._state.steps(trained, paused)
        self._state.step(*self._unpack(messages, gradients, update=True), rates, steps)

    def gradient_norm(self, messages: Sequence[Message], gradients: np.ndarray, order: float) -> float:
        plan, parts, matrices = self._unpack(messages, gradients, update=True)
        return float(plan.gradient_norm(parts, matrices, order)) if plan else 0.0

    def _unpack(
        self, messages: Sequence[Message], floats: np.ndarray, *, update: bool
    ) -> tuple[Plan | None, list[Bags], list[np.ndarray]]:
        """Return the plan for these messages, if they use a table held here, its parts, and its views of `floats`."""
        layout, kinds, parts, matrices = self._layout, [], [], []
        for message, own in zip(messages, split(floats, [layout.floats([m]) for m in messages]), strict=True):
            counts = message.share_counts, message.id_counts, message.share_counts * layout.dims
            share_at, id_at, float_at = ([0, *np.cumsum(count).tolist()] for count in counts)
            for i in np.flatnonzero((message.used != 0) & self._held).tolist():
                table, ids, shares = layout.tables[i], slice(id_at[i], id_at[i + 1]), share_at[i + 1] - share_at[i]
                offsets = _offsets(message.lengths[share_at[i] : share_at[i + 1]]) if len(message.lengths) else None
                bags = Bags(shares, message.ids[ids], offsets, message.weights[ids] if len(message.weights) else None)
                kinds.append((table.config.name, bags.format))
                parts.append(bags)
                matrices.append(own[float_at[i] : float_at[i + 1]].reshape(shares, table.config.dim))
        return self._plan(tuple(kinds), update) if kinds else None, parts, matrices


def _plan(state: EngineState, kinds: Kinds, update: bool) -> Plan:
    views = {name: table.for_update if update else table.for_lookup for name, table in state.tables.items()}
    routes = [Route(views[name], format, "sum", part=i, matrix=i) for i, (name, format) in enumerate(kinds)]
    return state.plan(routes, update=update)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, lengths.dtype)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
