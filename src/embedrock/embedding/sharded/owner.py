"""The answering side of a sharded step, which looks up and updates this rank's rows for all ranks."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from embedrock.backends.devices import placed
from embedrock.backends.protocol import Bags, Buffer, Format, Plan, Route, split
from embedrock.backends.sharding import LINE_FLOATS, Form
from embedrock.dtypes import DType, float32, int32, int64
from embedrock.embedding.sharded.messages import Mention, Message
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.routing import remember

Kind: TypeAlias = tuple[int, int]
"""The number of a feature, and the `Form` of its shares."""


class Section(NamedTuple):
    """The shares of one feature in one question."""

    kind: Kind
    bags: Bags
    start: int
    """Where its floats are among the question's."""
    stop: int
    shape: tuple[int, int]


class Question(NamedTuple):
    sections: list[Section]
    floats: int


class Work(NamedTuple):
    """What all ranks have asked of this one in a call. Each section is a part, so one native call serves them all."""

    asked: list[list[tuple[Question, frozenset[int]]]]
    """By rank, each question, with the features of it that are used."""
    floats: list[int]
    """By rank, the length of the answers, which is also that of the gradients."""
    rates: np.ndarray


class RowOwner:
    def __init__(self, state: EngineState, ranks: int, word: DType) -> None:
        self._state, self._word = state, word
        self._tables = [state.tables[feature.table.name] for feature in state.spec.features.values()]
        self._dims = [table.config.dim if table.held or table.is_split else 0 for table in self._tables]
        """By feature. It is 0 if this rank has no part of the table."""
        self._kept: list[dict[int, Question]] = [{} for _ in range(ranks)]
        self._plan = remember(functools.partial(_plan, state, word))
        self._steps = remember(functools.partial(_steps, state))

    def receive(self, messages: Sequence[Message]) -> Work:
        """Keep the new questions in each rank's message, and forget those that will not be mentioned again."""
        asked, floats, rates = [], [], [message.rates for message in messages if message.mentions]
        for rank, (live, _, mentions) in enumerate(messages):
            tickets = [mention.ticket.view(int64).item() for mention in mentions]
            kept = self._kept[rank] | {
                t: self._read(x) for t, x in zip(tickets, mentions, strict=True) if len(x.sections)
            }
            self._kept[rank] = {ticket: kept[ticket] for ticket in live.tolist()}
            asked.append([(kept[t], frozenset(x.used.tolist())) for t, x in zip(tickets, mentions, strict=True)])
            floats.append(sum(kept[ticket].floats for ticket in tickets))
        return Work(asked, floats, (rates or [messages[0].rates])[0].copy())

    def lookup(self, work: Work) -> list[Buffer]:
        """Compute the value of each share, as one vector for each rank."""
        answers = split(self._state.backend.empty(1, sum(work.floats), float32)[0], work.floats)
        plan, parts, matrices = self._unpack(work, answers, update=False)
        if plan:
            with self._state.backend.without_verdicts():  # the senders have checked the ids
                plan.lookup(parts, matrices)
        return answers

    def check_room(self, work: Work, gradients: Sequence[Buffer]) -> None:
        """Raise if `update` would bring a table more new keys than it can take."""
        plan, parts, _ = self._unpack(work, gradients, update=True)
        if plan:
            plan.check(parts)

    def update(self, work: Work, gradients: Sequence[Buffer], paused: frozenset[str]) -> None:
        steps = self._steps(frozenset().union(*(used for own in work.asked for _, used in own)), paused)
        with self._state.backend.without_verdicts():
            self._state.step(*self._unpack(work, gradients, update=True), work.rates, steps)

    def gradient_norm(self, work: Work, gradients: Sequence[Buffer], order: float) -> float:
        plan, parts, matrices = self._unpack(work, gradients, update=True)
        return float(plan.gradient_norm(parts, matrices, order)) if plan else 0.0

    def _read(self, mention: Mention) -> Question:
        vectors = mention.ids.view(self._word), mention.offsets, mention.weights.view(float32)
        ids, offsets, weights = (placed(vector, self._state.backend) for vector in vectors)
        sections, id_at, offset_at, float_at = [], 0, 0, 0
        for feature, form, shares, count in mention.sections.reshape(-1, 4).tolist():
            if dim := self._dims[feature]:
                bags = Bags(
                    shares,
                    ids[id_at : id_at + count],
                    offsets[offset_at : offset_at + shares + 1] if form else None,
                    weights[id_at : id_at + count] if form == Form.WEIGHTED_SUMS else None,
                )
                sections.append(Section((feature, form), bags, float_at, float_at + shares * dim, (shares, dim)))
                id_at, float_at = id_at + count, float_at + shares * dim
            offset_at += shares + 1 if form else 0
        return Question(sections, float_at + -float_at % LINE_FLOATS)

    def _unpack(
        self, work: Work, vectors: Sequence[Buffer], *, update: bool
    ) -> tuple[Plan | None, list[Bags], list[Buffer]]:
        """Return the plan for this work, if it uses a table held here, its parts, and its views of the `vectors`."""
        kinds, parts, matrices = [], [], []
        for asked, floats in zip(work.asked, vectors, strict=True):
            for question, used in asked:
                for kind, bags, start, stop, shape in question.sections:
                    if kind[0] in used:
                        kinds.append(kind)
                        parts.append(bags)
                        matrices.append(floats[start:stop].reshape(shape))
                floats = floats[question.floats :]
        return self._plan(tuple(kinds), update) if kinds else None, parts, matrices


def _plan(state: EngineState, word: DType, kinds: tuple[Kind, ...], update: bool) -> Plan:
    tables, routes = [state.tables[feature.table.name] for feature in state.spec.features.values()], []
    for i, (feature, form) in enumerate(kinds):
        table = tables[feature].for_update if update else tables[feature].for_lookup
        format = Format(word, None if form == Form.ROWS else int32, form == Form.WEIGHTED_SUMS)
        routes.append(Route(table, format, "sum", part=i, matrix=i))
    return state.plan(routes, update=update)


def _steps(state: EngineState, used: frozenset[int], paused: frozenset[str]) -> np.ndarray:
    return state.steps(
        {x.table.name for number, x in enumerate(state.spec.features.values()) if number in used}, paused
    )
