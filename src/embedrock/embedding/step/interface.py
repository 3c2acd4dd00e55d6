"""`Engine`, the interface that `er.Embedding`, the framework bindings and the trainer all work through."""

import abc
import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np

from embedrock.backends.protocol import Buffer, Host, Scalar
from embedrock.embedding.batch import AnyBatch
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.inputs import Inputs, read_batch, simplified
from embedrock.embedding.keys import with_integer_keys
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.diagnosis import explain_late
from embedrock.embedding.step.routing import Arrangement, Router
from embedrock.exchange import Call, Exchange, announce

NO_TABLES: frozenset[str] = frozenset()


class Prepared(NamedTuple):
    """A batch that has been read and routed, for its lookup and its update. It may refer to the caller's arrays."""

    inputs: Inputs
    arrangement: Arrangement
    request: Any = None
    """In a sharded engine, the batch cut up by rank."""


Term: TypeAlias = tuple[Prepared, Any, Scalar]
"""A batch, the gradients of its activations (one matrix, or one for each feature by name), and a factor for them."""


class Engine(abc.ABC):
    """Looks up and updates the tables of a state.

    `lookup`, `update` and `gradient_norm` are collective: all ranks of `exchange` call them in the same order, each
    with batches of its own. If one raises, no table has changed. `features` default to the state's own; others may
    read the same tables with different combiners.
    """

    def __init__(
        self, state: EngineState, exchange: Exchange, features: Mapping[str, FeatureConfig] | None = None
    ) -> None:
        self.state, self.exchange, self.features = state, exchange, features or state.spec.features
        self.keyed = frozenset(name for name, feature in self.features.items() if feature.table.keys is not None)
        """The features whose ids are raw keys."""
        self._router = Router(self.features, state)
        self._turn: contextlib.AbstractContextManager[object] = state.lock  # of a lookup
        self._simplifies = not any(feature.max_sequence_length for feature in self.features.values())

    def prepare(self, batch: AnyBatch) -> Prepared:
        """Check a batch's form and route its features. Host ids are copied to a device here, once."""
        backend = self.state.backend
        if self.keyed:
            self.state.storage.check_keys_readable()
            batch = with_integer_keys(batch, self.keyed)
        inputs = read_batch(batch, backend)
        if not backend.on_host:
            inputs = inputs.placed()
            if self.state.ledger is not None:
                self.raise_late_faults(wait=False)
        elif self._simplifies:
            inputs = simplified(inputs, cast(Host, backend))
        return Prepared(inputs, self._router.arrange(inputs.signature))

    def select(self, prepared: Prepared, features: Collection[str]) -> Prepared:
        """Narrow a prepared batch to some of its features, for an update with a gradient for each by name."""
        return prepared._replace(arrangement=self._router.arrange(prepared.inputs.signature, frozenset(features)))

    def never_wait(self) -> None:
        """Stop waiting for a device to check each batch. On the host there is no wait to save."""
        with self.state.lock:
            if not self.state.backend.on_host and self.state.ledger is None:
                self.state.open_ledger()
                self._router = Router(self.features, self.state)  # whose plans will report to the ledger

    def stop_training(self) -> None:
        """Promise that no table changes any more, so that lookups on the host need not take turns."""
        if self.state.backend.on_host and not self.keyed:  # a lookup of keys counts the unknown ones
            self._turn = contextlib.nullcontext()

    def raise_late_faults(self, *, wait: bool) -> None:
        """Raise for any bad batch that the ledger has told of since the last time."""
        state = self.state
        with state.lock:
            state.read_ledger(wait=wait)
            if state.faults:
                state.read_ledger(wait=True)  # or a bad batch would raise for its lookup, and again for its update
                faults, state.faults = state.faults, []
                raise explain_late(faults, self.features)

    def abort(self, call: Call, error: Exception) -> NoReturn:
        """Raise an error that keeps this rank from a collective `call`, and make that call raise on the other ranks."""
        announce(self.exchange, call, error)
        raise error

    @abc.abstractmethod
    def lookup(self, prepared: Prepared, out: Buffer | None = None, *, again: bool = False) -> Buffer:
        """Combine each bag's rows, into `out` or into a new matrix. The arrangement's spans name its columns.

        If the ids are looked up `again`, those that are dropped have been counted already.
        """

    @abc.abstractmethod
    def update(
        self,
        terms: Sequence[Term],
        rates: np.ndarray,
        *,
        paused: frozenset[str] = NO_TABLES,
        skip_nonfinite: bool = False,
    ) -> bool:
        """Sum each row's gradient over all ranks' terms, apply the optimizers once, and return whether it did.

        `rates` has a float32 for each table. Tables named in `paused` are treated as frozen.
        """

    @abc.abstractmethod
    def gradient_norm(self, terms: Sequence[Term], order: float, *, paused: frozenset[str] = NO_TABLES) -> Scalar:
        """Compute the norm of all the row gradients that `update` would apply. The batches were looked up before."""

    def _are_finite(self, terms: Sequence[Term], matrices: list[Buffer]) -> bool:
        """Return whether the gradient matrices and the terms' per-id weights are all finite."""
        weights = [b.weights[None] for prepared, _, _ in terms for b in prepared.inputs.parts if b.weights is not None]
        return self.state.backend.all_finite(matrices + weights)
