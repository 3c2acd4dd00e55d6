"""`ShardedEngine`, one rank's part of an engine whose tables are spread over several."""

import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from embedrock.backends.devices import concatenate
from embedrock.backends.protocol import Buffer, RejectedBags, Scalar, split
from embedrock.backends.sharding import Partition, ShardedBackend, Shares, Splitter
from embedrock.dtypes import float32, int32, int64
from embedrock.embedding.batch import AnyBatch
from embedrock.embedding.sharded.messages import NO_RATES, Mention, Message
from embedrock.embedding.sharded.owner import RowOwner, Work
from embedrock.embedding.sharded.placement import Placement
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.diagnosis import explain
from embedrock.embedding.step.interface import NO_TABLES, Engine, Prepared, Term
from embedrock.embedding.step.routing import Arrangement, Update, read_gradients, remember
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call, Exchange, all_or_none, deliver, gather


class Routing(NamedTuple):
    """The splitter for one kind of batch, and the features of its routes: the widest first, which aligns their rows."""

    splitter: Splitter
    names: list[str]
    numbers: np.ndarray


@dataclass(eq=False)
class Request:
    """A batch that has been cut up. Once it is looked up, the owners keep their questions for as long as it lives."""

    ticket: int
    routing: Routing
    shares: Shares

    @property
    def floats(self) -> list[int]:
        """The length of each rank's answer."""
        return [stop - start for start, stop in itertools.pairwise(self.shares.edges[:, 2].tolist())]


class ShardedEngine(Engine):
    """Gives the results that one engine would give on all ranks' batches together.

    `state` has every table's configuration and step count, but only the rows that `placement` gives this rank.
    """

    def __init__(self, state: EngineState, exchange: Exchange, placement: Placement) -> None:
        super().__init__(state, exchange)
        self.placement, self._tickets = placement, itertools.count()
        self._known = weakref.WeakValueDictionary[int, Request]()
        """The requests that the owners have, by ticket."""
        owners = {table.for_lookup: placement.ownership(name, state.spec.seed) for name, table in state.tables.items()}
        word = int64 if any(own.rows is None or own.run >= 2**31 for own in owners.values()) else int32
        self._owner = RowOwner(state, exchange.size, word)
        self._routing = remember(functools.partial(_routing, state, Partition(exchange.size, owners, word)))
        self._trained = remember(_trained)
        self._check_agreement()

    def prepare(self, batch: AnyBatch) -> Prepared:
        inputs, arrangement, _ = super().prepare(batch)
        routing = self._routing(arrangement)
        try:
            shares = routing.splitter.split(inputs.parts)
        except RejectedBags:
            raise explain([inputs], self.features, self.state.backend) from None
        return Prepared(inputs, arrangement, Request(next(self._tickets), routing, shares))

    def lookup(self, prepared: Prepared, out: Buffer | None = None, *, again: bool = False) -> Buffer:
        request: Request = prepared.request
        with self.state.lock:
            work = self._deliver(Call.LOOKUP, [(request, request.routing.numbers)], NO_RATES)
            answers = self.exchange.start(self._owner.lookup(work), request.floats)()
        array = request.routing.splitter.combine(request.shares, answers)
        if request.shares.dropped is not None and not again:
            self.state.count_dropped(request.routing.names, request.shares.dropped)
        if out is not None:
            out[...] = array
        return array if out is None else out

    def serve_lookup(self) -> None:
        """Take part in the other ranks' lookup without a batch."""
        with self.state.lock:
            work = self._deliver(Call.LOOKUP, [], NO_RATES)
            self.exchange.start(self._owner.lookup(work), [0] * self.exchange.size)()

    def update(
        self,
        terms: Sequence[Term],
        rates: np.ndarray,
        *,
        paused: frozenset[str] = NO_TABLES,
        skip_nonfinite: bool = False,
    ) -> bool:
        with self.state.lock:
            work, gradients, matrices = self._send_gradients(Call.UPDATE, terms, rates, paused)
            if self.keyed and any(work.asked):
                with all_or_none(self.exchange):
                    self._owner.check_room(work, gradients)
            if not any(work.asked) or (
                skip_nonfinite and not all(gather(self.exchange, self._are_finite(terms, matrices)))
            ):
                return False
            self._owner.update(work, gradients, paused)
        return True

    def gradient_norm(self, terms: Sequence[Term], order: float, *, paused: frozenset[str] = NO_TABLES) -> Scalar:
        with self.state.lock:
            work, gradients, _ = self._send_gradients(Call.GRADIENT_NORM, terms, NO_RATES, paused)
            return float(
                np.linalg.norm(gather(self.exchange, self._owner.gradient_norm(work, gradients, order)), order)
            )

    def _send_gradients(
        self, call: Call, terms: Sequence[Term], rates: np.ndarray, paused: frozenset[str]
    ) -> tuple[Work, list[Buffer], list[Buffer]]:
        """Send each share's gradient to its owner.

        Returns the work and the gradients that arrive from all ranks, and the matrices read from this rank's terms.
        """
        mentioned, spreads, matrices = [], [], []
        try:
            for (inputs, arrangement, request), gradients, factor in terms:
                found, names = read_gradients(inputs.adopt(gradients), arrangement, inputs.size)
                update = self._router.route_update(((arrangement, names),), paused)
                if call is Call.UPDATE:
                    self.state.rates.check(rates, update.steps)
                matrices += found
                if names is not None:
                    found = [*map(dict(zip(names, found, strict=True)).get, request.routing.names)]
                mentioned.append((request, self._trained(update)))
                spreads.append(split(request.routing.splitter.spread(request.shares, found, factor), request.floats))
        except Exception as error:
            self.abort(call, error)
        work = self._deliver(call, mentioned, rates)
        spreads = spreads or [[self.state.backend.empty(1, 0, float32)[0]] * self.exchange.size]
        sent = [concatenate(pieces) if pieces[1:] else pieces[0] for pieces in zip(*spreads, strict=True)]
        rank, lengths = self.exchange.rank, [*work.floats]
        own, sent[rank], lengths[rank] = sent[rank], sent[rank][:0], 0  # it need not be copied
        arrived = split(self.exchange.start(sent, lengths)(), lengths)
        return work, [*arrived[:rank], own, *arrived[rank + 1 :]], matrices

    def _deliver(self, call: Call, mentioned: Sequence[tuple[Request, np.ndarray]], rates: np.ndarray) -> Work:
        """Tell all owners which features of which requests this call is about, with any questions that are new."""
        by_request = []
        for request, used in mentioned:
            mention = Mention(np.array([request.ticket], int64).view(int32), used)
            if request.ticket in self._known:
                by_request.append([mention] * self.exchange.size)
            else:
                by_request.append(mention.with_questions(request.routing.numbers, request.shares))
        requests = {request.ticket: request for request, _ in mentioned}
        live = np.array([*{*self._known, *requests}], int64)
        messages = [Message(live, rates, [own[rank] for own in by_request]) for rank in range(self.exchange.size)]
        arrived = deliver(self.exchange, call, [message.encode() for message in messages])
        self._known |= requests
        return self._owner.receive([*map(Message.decode, arrived)])

    def _check_agreement(self) -> None:
        own: dict[str, Any] = {"the seed": self.state.spec.seed, "the features": list(self.features)}
        for name, table in self.state.tables.items():
            settings = re.sub(r" at 0x[0-9a-f]+", "", repr(table.config))  # a user's optimizer may hold a function
            readers = [feature for feature, config in self.features.items() if config.table.name == name]
            own[f"table {name!r}"] = [settings, table.widths, table.number, readers, self.placement[name]]
        first, *others = gather(self.exchange, own)
        for rank, other in enumerate(others, 1):
            for what in sorted(first.keys() | other.keys()):
                if first.get(what) != other.get(what):
                    raise InvalidArgumentError(
                        f"Ranks 0 and {rank} disagree about {what}. All ranks need the same features, in the same "
                        "order and with the same settings, and the same seed and placement."
                    )


def _routing(state: EngineState, partition: Partition, arrangement: Arrangement) -> Routing:
    by_name = dict(zip(arrangement.spans, arrangement.routes, strict=True))
    names = sorted(by_name, key=lambda name: -by_name[name].table.dim)
    routes = [by_name[name] for name in names]
    splitter = cast(ShardedBackend, state.backend).splitter(routes, partition)
    return Routing(splitter, names, np.array([route.feature for route in routes], int32))


def _trained(update: Update) -> np.ndarray:
    return np.array([route.feature for route in update.routes if route.table.rule], int32)
