"""`ShardedEmbedding`, one rank's part of an engine whose tables are spread over several."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from embedrock.backends.protocol import RejectedBags
from embedrock.checkpoint.folder import AnyPath
from embedrock.dtypes import float32
from embedrock.embedding.batch import Activations, AnyBatch, ArrayLike
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.diagnosis import explain
from embedrock.embedding.engine import Embedding
from embedrock.embedding.inputs import Inputs, as_array
from embedrock.embedding.keys import HISTORY
from embedrock.embedding.persistence import check_replaceable_by_export, exported_forms
from embedrock.embedding.routing import read_gradients
from embedrock.embedding.sharded.exchange import Call, Exchange, InProcess, deliver, gather, together
from embedrock.embedding.sharded.messages import Layout, Message, decode, encode
from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.embedding.sharded.requests import Request
from embedrock.embedding.sharded.serving import Server
from embedrock.embedding.storage import storage_in
from embedrock.embedding.tables import Table, Tables
from embedrock.errors import InvalidArgumentError


class ShardedEmbedding:
    """Gives what one engine would on all ranks' batches together.

    Every method but `retrieve` is collective: all ranks call it, in the same order, each with a batch of its own.
    An error on one rank is raised on all of them, with no table changed.
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        exchange: Exchange,
        *,
        placement: Mapping[str, Place] | None = None,
        seed: int = 0,
        device: str = "cpu",
        directory: AnyPath | None = None,
    ) -> None:
        with together(exchange):
            plan, local = Placement(features, exchange.size, placement), object.__new__(Embedding)
            local._build(features, seed, device, plan.held_by(exchange.rank), storage_in(directory))
            for table in local._tables.values():
                table.initialize()
        self._attach(local, exchange, plan)

    def _attach(self, local: Embedding, exchange: Exchange, placement: Placement) -> None:
        self.exchange, self.placement = exchange, placement
        self.local = local
        """It has every table's configuration and step count, but only this rank's rows."""
        self._layout = Layout(local.features, placement)
        self._server = Server(local._tables, self._layout)
        if exchange.size > 1:
            self._check_agreement()

    @classmethod
    def around(
        cls, local: Embedding, exchange: Exchange | None = None, placement: Mapping[str, Place] | None = None
    ) -> Self:
        """On an engine that holds this rank's rows already. With no `exchange`, that is any ordinary engine."""
        self, exchange = object.__new__(cls), exchange or InProcess.group(1)[0]
        self._attach(local, exchange, Placement(local.features, exchange.size, placement))
        return self

    def lookup(self, batch: AnyBatch) -> Activations:
        with self.announcing_errors(Call.LOOKUP):
            request = self.prepare(self.local._read(batch))
        return self.fetch(request)

    def apply_gradients(
        self,
        batch: AnyBatch,
        gradients: Mapping[str, ArrayLike] | ArrayLike,
        *,
        learning_rates: Sequence[float] | None = None,
    ) -> None:
        """One step with the sum of all ranks' gradients."""
        with self.announcing_errors(Call.UPDATE):
            rates, request = self.local._tables.rates.resolve(learning_rates), self.prepare(self.local._read(batch))
        self.update([(request, gradients)], rates)

    def prepare(self, inputs: Inputs) -> Request:
        """Check a batch and cut it by rank, once for its lookup and its update. This is not collective."""
        try:
            return Request(self._layout, inputs, self.local._router.arrange(inputs))
        except RejectedBags:
            raise explain([inputs], self.local.features, self.local._tables.backend) from None

    @contextlib.contextmanager
    def announcing_errors(self, call: Call) -> Iterator[None]:
        """Put this around the work before a collective `call`: if it raises, the other ranks' `call` raises too."""
        try:
            yield
        except Exception as error:
            deliver(self.exchange, call, [np.empty(0)] * self.exchange.size, error)

    def fetch(self, request: Request) -> Activations:
        answers = self._answers(list(request.messages(request.tables)), request.floats)
        with self.local._tables.lock:
            for name, count in request.dropped.items():
                self.local._dropped[name] += count
        return Activations(request.combine(answers), request.arrangement.spans)

    def serve_lookup(self) -> None:
        """Take part in the others' lookup, with no batch at all."""
        self._answers([None] * self.exchange.size, np.zeros(self.exchange.size, int))

    def update(
        self,
        pairs: Sequence[tuple[Request, Any]],
        rates: np.ndarray,
        *,
        factor: float = 1.0,
        paused: frozenset[str] = frozenset(),
    ) -> None:
        """One step from any number of batches and their gradients, which are multiplied by `factor`."""
        tables = self.local._tables
        with tables.lock:
            messages, gradients = self._send_gradients(Call.UPDATE, pairs, rates, factor, paused)
            if messages and (trained := self._server.used(messages)):
                if self._layout.has_keys:
                    with together(self.exchange):
                        self._server.check_room(messages, gradients)
                self._server.update(messages, gradients, tables.steps(trained, paused))

    def gradient_norm(
        self, pairs: Sequence[tuple[Request, Any]], order: float, *, factor: float, paused: frozenset[str]
    ) -> float:
        """The norm, over all tables and ranks, of the gradients that `update` would hand to the optimizers."""
        rates = self.local._tables.rates.constants
        messages, gradients = self._send_gradients(Call.GRADIENT_NORM, pairs, rates, factor, paused)
        everyone = gather(self.exchange, self._server.gradient_norms(messages, gradients, order))
        return float(np.linalg.norm([0.0, *(norm for norms in everyone for norm in norms)], order))

    def retrieve(self, table: str) -> dict[str, np.ndarray]:
        """A copy of this rank's rows of a table, with their slots."""
        found = self.local._tables.named(table)
        return self.local._tables.retrieve(found, found.held)

    def load(self, table: str, state: Mapping[str, ArrayLike]) -> None:
        """Copy in this rank's rows. Each array is those rows, or the whole table, which may be memory-mapped."""
        tables = self.local._tables
        with together(self.exchange):
            found = tables.named(table)
            rows = checked_state(tables, found, found.held, state)
        with tables.lock:
            if not rows.keys() >= found.widths.keys():
                tables.counts[found.number] = 0
            tables.load(found, found.held, rows)
            # Loaded slots can move the count on, and each rank has seen only its own.
            tables.counts[found.number] = max(gather(self.exchange, int(tables.counts[found.number])))

    def save(self, path: AnyPath) -> None:
        """Write one atomic checkpoint to a folder that all ranks can reach. Each writes its own rows."""
        from embedrock.embedding.sharded import persistence

        with persistence.writing(self, path):
            pass

    def export(self, path: AnyPath, *, dtype: str | None = None) -> None:
        """As `Embedding.export`, written as `save` is."""
        from embedrock.embedding.sharded import persistence

        with together(self.exchange):
            forms = exported_forms(self.local, dtype)
            check_replaceable_by_export(path)
        with persistence.writing(self, path, forms):
            pass

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("Sharded tables belong to their processes, and cannot be copied. Use save().")

    def _answers(self, messages: Sequence[Message | None], expected: np.ndarray) -> np.ndarray:
        with self.local._tables.lock:
            arrived = self._deliver(Call.LOOKUP, ([] if message is None else [message] for message in messages))
            answers = self._server.lookup([message for messages in arrived for message in messages])
            return self.exchange.all_to_all(answers, list(map(self._server.floats, arrived)), expected.tolist())

    def _send_gradients(
        self,
        call: Call,
        pairs: Sequence[tuple[Request, Any]],
        rates: np.ndarray,
        factor: float,
        paused: frozenset[str],
    ) -> tuple[list[Message], np.ndarray]:
        """The shares that concern this rank, from all ranks, and their gradients."""
        size, tables = self.exchange.size, self.local._tables
        messages, spreads = [], []
        pieces: list[list[np.ndarray]] = []
        with self.announcing_errors(call):
            for request, given in pairs:
                gradients = read_gradients(given, request.arrangement, request.size)
                _, steps = self.local._router.update_plan(((request.arrangement, gradients.features),), paused)
                if call is Call.UPDATE:
                    tables.rates.check(rates, steps)
                trained = {name for name in request.tables if steps[tables[name].number]}
                messages.append(list(request.messages(trained, rates)))
                spreads += (spread := request.spread(gradients, factor))
                pieces += request.by_rank(spread)
        arrived = self._deliver(call, ([to_all[rank] for to_all in messages] for rank in range(size)))
        by_rank = [to_all[rank] for rank in range(size) for to_all in pieces]
        floats = spreads[0] if len(spreads) == 1 else np.concatenate([np.empty(0, float32), *by_rank])
        sent = sum((request.floats for request, _ in pairs), np.zeros(size, int)).tolist()
        received = self.exchange.all_to_all(floats, sent, list(map(self._server.floats, arrived)))
        return [message for messages in arrived for message in messages], received

    def _deliver(self, call: Call, by_rank: Iterable[Sequence[Message]]) -> list[list[Message]]:
        word = self._layout.word
        outgoing = [
            np.concatenate([np.empty(0, word), *(piece for message in messages for piece in encode(message, word))])
            for messages in by_rank
        ]
        return [list(decode(words)) for words in deliver(self.exchange, call, outgoing)]

    def _check_agreement(self) -> None:
        tables = {
            f"table {name!r}": [_settings(table), table.widths, table.number, self.placement[name]]
            for name, table in self.local._tables.items()
        }
        first, *others = gather(self.exchange, {"the seed": self.local._seed, **tables})
        for rank, other in enumerate(others, 1):
            for what in sorted(first.keys() | other.keys()):
                if first.get(what) != other.get(what):
                    raise InvalidArgumentError(
                        f"Ranks 0 and {rank} disagree about {what}. All ranks need the same features, in the same "
                        "order and with the same settings, and the same seed and placement."
                    )


def _settings(table: Table) -> str:
    """Its whole configuration, less the address of any function or object that a user's optimizer holds."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(table.config))


def checked_state(tables: Tables, table: Table, rows: range, state: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The arrays to load into `rows`, each given as those rows or as the whole table. Nothing is written yet."""
    if not isinstance(state, Mapping) or (table.keys is not None and table.held):
        return tables.checked(table, rows, state)
    if table.keys is not None:  # it is whole on another rank
        return tables.checked(table, rows, {key: state[key][:0] for key in state if key not in HISTORY})
    name, size = table.config.name, table.config.vocabulary_size
    arrays = {key: as_array(f"{key!r} of table {name!r}", values) for key, values in state.items()}
    own = {key: array[rows.start : rows.stop] if array.shape[:1] == (size,) else array for key, array in arrays.items()}
    return tables.checked(table, rows, own)
