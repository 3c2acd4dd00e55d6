"""`ShardedEngine`, one rank's part of an engine whose tables are spread over several."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np

from embedrock.backends.protocol import Buffer, Host, Partition, RejectedBags, Scalar, Shares, Splitter, split
from embedrock.dtypes import float32
from embedrock.embedding.batch import AnyBatch
from embedrock.embedding.sharded.messages import Message, MessageLayout
from embedrock.embedding.sharded.owner import RowOwner
from embedrock.embedding.sharded.placement import Placement
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.diagnosis import explain
from embedrock.embedding.step.interface import NO_TABLES, Engine, Prepared, Term
from embedrock.embedding.step.routing import Arrangement, read_gradients, remember
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call, Exchange, all_or_none, deliver, gather

_NO_FLOATS = np.empty(0, float32)


class ShardedEngine(Engine):
    """Gives the results that one engine would give on all ranks' batches together.

    `state` has every table's configuration and step count, but only the rows that `placement` gives this rank.
    """

    def __init__(self, state: EngineState, exchange: Exchange, placement: Placement) -> None:
        super().__init__(state, exchange)
        self.placement, self._layout = placement, MessageLayout(state, placement)
        self._owner = RowOwner(state, self._layout)
        self._splitter = remember(functools.partial(_splitter, cast(Host, state.backend), self._layout.partition))
        self._check_agreement()

    def prepare(self, batch: AnyBatch) -> Prepared:
        return self._split(super().prepare(batch))

    def select(self, prepared: Prepared, features: Collection[str]) -> Prepared:
        return self._split(super().select(prepared, features))

    def lookup(self, prepared: Prepared, out: Buffer | None = None, *, again: bool = False) -> Buffer:
        arrangement, shares = prepared.arrangement, cast(Shares, prepared.shares)
        messages = self._layout.messages(shares, {route.table.number for route in arrangement.routes}, _NO_FLOATS)
        array = self._splitter(arrangement).combine(shares, self._ask([[message] for message in messages]))
        if shares.dropped is not None and not again:
            self.state.count_dropped(arrangement.spans, shares.dropped)
        if out is not None:
            out[...] = array
        return array if out is None else out

    def serve_lookup(self) -> None:
        """Take part in the other ranks' lookup without a batch."""
        self._ask([[]] * self.exchange.size)

    def update(
        self,
        terms: Sequence[Term],
        rates: np.ndarray,
        *,
        paused: frozenset[str] = NO_TABLES,
        skip_nonfinite: bool = False,
    ) -> bool:
        with self.state.lock:
            messages, gradients, matrices = self._send_gradients(Call.UPDATE, terms, rates, paused)
            if self._layout.has_keys and messages:
                with all_or_none(self.exchange):
                    self._owner.check_room(messages, gradients)
            if not messages or (skip_nonfinite and not all(gather(self.exchange, self._are_finite(terms, matrices)))):
                return False
            self._owner.update(messages, gradients, paused)
        return True

    def gradient_norm(self, terms: Sequence[Term], order: float, *, paused: frozenset[str] = NO_TABLES) -> Scalar:
        messages, gradients, _ = self._send_gradients(Call.GRADIENT_NORM, terms, _NO_FLOATS, paused)
        norms = gather(self.exchange, self._owner.gradient_norm(messages, gradients, order))
        return float(np.linalg.norm(norms, order))

    def _split(self, prepared: Prepared) -> Prepared:
        try:
            return prepared._replace(shares=self._splitter(prepared.arrangement).split(prepared.inputs.parts))
        except RejectedBags:
            raise explain([prepared.inputs], self.features, self.state.backend) from None

    def _ask(self, by_rank: Sequence[Sequence[Message]]) -> Buffer:
        """Send each rank its lookups, answer those that arrive, and return the answers to this rank's."""
        floats = self._layout.floats
        with self.state.lock:
            arrived = self._deliver(Call.LOOKUP, by_rank)
            answers = self._owner.lookup([message for messages in arrived for message in messages])
            return self.exchange.all_to_all(answers, list(map(floats, arrived)), list(map(floats, by_rank)))

    def _send_gradients(
        self, call: Call, terms: Sequence[Term], rates: np.ndarray, paused: frozenset[str]
    ) -> tuple[list[Message], Buffer, list[Buffer]]:
        """Send each share and its gradient to its owner.

        Returns the messages and gradients that arrive from all ranks, and the matrices read from this rank's terms.
        """
        layout, ranks = self._layout, range(self.exchange.size)
        messages, spreads, matrices = [], [], []
        try:
            for (inputs, arrangement, shares), gradients, factor in terms:
                assert shares is not None
                found, names = read_gradients(gradients, arrangement, inputs.size)
                update = self._router.route_update(((arrangement, names),), paused)
                if call is Call.UPDATE:
                    self.state.rates.check(rates, update.steps)
                messages.append(layout.messages(shares, {r.table.number for r in update.routes if r.table.rule}, rates))
                by_route = (
                    found if names is None else [*map(dict(zip(names, found, strict=True)).get, arrangement.spans)]
                )
                spreads.append(self._splitter(arrangement).spread(shares, by_route, factor))
                matrices += found
        except Exception as error:
            self.abort(call, error)
        by_rank = [[own[rank] for own in messages] for rank in ranks]
        arrived = self._deliver(call, by_rank)
        if len(spreads) != 1:  # each is in the order of ranks, and so must the whole be
            pieces = [split(x, [layout.floats([m]) for m in own]) for x, own in zip(spreads, messages, strict=True)]
            spreads = [np.concatenate([_NO_FLOATS, *(own[rank] for rank in ranks for own in pieces)])]
        received = self.exchange.all_to_all(spreads[0], [*map(layout.floats, by_rank)], [*map(layout.floats, arrived)])
        return [message for own in arrived for message in own], received, matrices

    def _deliver(self, call: Call, by_rank: Sequence[Sequence[Message]]) -> list[list[Message]]:
        arrived = deliver(self.exchange, call, list(map(self._layout.encode, by_rank)))
        return [list(self._layout.decode(words)) for words in arrived]

    def _check_agreement(self) -> None:
        own: dict[str, object] = {"the seed": self.state.spec.seed}
        for name, table in self.state.tables.items():
            settings = re.sub(r" at 0x[0-9a-f]+", "", repr(table.config))  # a user's optimizer may hold a function
            own[f"table {name!r}"] = [settings, table.widths, table.number, self.placement[name]]
        first, *others = gather(self.exchange, own)
        for rank, other in enumerate(others, 1):
            for what in sorted(first.keys() | other.keys()):
                if first.get(what) != other.get(what):
                    raise InvalidArgumentError(
                        f"Ranks 0 and {rank} disagree about {what}. All ranks need the same features, in the same "
                        "order and with the same settings, and the same seed and placement."
                    )


def _splitter(backend: Host, partition: Partition, arrangement: Arrangement) -> Splitter:
    return backend.splitter(arrangement.routes, partition)
