"""`Recorder`, which connects an engine to a framework's automatic differentiation.

A forward pass prepares a batch and looks it up. The backward pass only makes a `Record` of the batch and its
gradients. A step then applies any number of records in one update, so gradients can be accumulated, scaled and clipped
in between.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from embedrock.backends.protocol import Buffer, Scalar
from embedrock.dtypes import float32
from embedrock.embedding.batch import AnyBatch, Batch, Ragged
from embedrock.embedding.inputs import edges_of
from embedrock.embedding.step.interface import Engine, Prepared, Term
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call

T = TypeVar("T")


class Record(NamedTuple):
    """What one backward pass leaves for the step."""

    prepared: Prepared
    gradients: Mapping[str | None, Any]
    """The framework's tensors by feature, or one under None for all. A feature that the loss ignores has none."""
    factor: Scalar = 1.0
    versions: Sequence[int] = ()
    """Lets a framework with mutable tensors tell whether the gradients have changed since."""


class Recorder(abc.ABC):
    """Runs an engine's steps on a framework's tensors. It averages gradients over ranks, as DDP does."""

    def __init__(self, engine: Engine, frozen: frozenset[str] = frozenset()) -> None:
        self.frozen = frozen
        self.attach(engine)

    def attach(self, engine: Engine) -> None:
        """Work on this engine from now on. Records stay valid if it has the same features on the same device."""
        self.engine, tables = engine, engine.state.tables
        self.trainable = frozenset(name for name, table in tables.items() if table.config.optimizer is not None)
        self._counting = frozenset(name for name, table in tables.items() if table.rules.counts_every_call)
        """Tables whose optimizer counts ids and ignores gradients."""
        self._table_of = {name: feature.table.name for name, feature in engine.features.items()}

    @abc.abstractmethod
    def to_array(self, x: Any, floats: bool = False) -> Any:
        """Convert a tensor to what the engine takes, widening it to float32 if `floats`. Pass on anything else."""

    @staticmethod
    def run(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call into the engine. A binding may lend it the framework's threads."""
        return function(*args, **kwargs)

    def begin(self, call: Call) -> None:  # noqa: B027
        """Note that this rank is about to make a collective `call`."""

    def abort(self, call: Call, error: Exception) -> NoReturn:
        """Raise an error that came before `call` began, on the other ranks too, or they would wait for this one."""
        self.begin(call)
        self.engine.abort(call, error)

    def converted(self, batch: AnyBatch) -> AnyBatch:
        """Convert each array of a batch. Whatever is malformed is left for the engine to refuse."""
        to = self.to_array
        if isinstance(batch, Batch):
            return Batch(batch.keys, to(batch.values), to(batch.offsets), to(batch.weights, True))
        if not isinstance(batch, Mapping):
            return batch
        return {
            name: Ragged(to(x.values), to(x.offsets), to(x.weights, True)) if isinstance(x, Ragged) else to(x)
            for name, x in batch.items()
        }

    def prepare(self, batch: AnyBatch, *, record: bool) -> Prepared:
        """Read a batch. With `record`, copy its ids, so that the caller can reuse the arrays."""
        prepared = self.run(self.engine.prepare, self.converted(batch))
        # A sharded engine has its own copy of the ids, but the gradient of weights needs the batch itself.
        if record and (prepared.request is None or any(bags.weights is not None for bags in prepared.inputs.parts)):
            prepared.inputs.take_copies()
        return prepared

    def lookup(self, prepared: Prepared, *, again: bool = False) -> Buffer:
        return self.run(self.engine.lookup, prepared, again=again)

    def step(self, records: Sequence[Record], rates: np.ndarray) -> None:
        """Apply the records in one update, with a learning rate for each table."""
        terms = self._terms(Call.UPDATE, records, self.frozen)
        with self.engine.state.backend.without_verdicts():  # the ids are our own copies, which the lookups checked
            self.run(self.engine.update, terms, rates, paused=self.frozen)

    def gradient_norm(self, records: Sequence[Record], order: float) -> Scalar:
        """Compute the norm of the row gradients that `step` would apply."""
        paused = self.frozen | self._counting
        terms = self._terms(Call.GRADIENT_NORM, records, paused)
        return self.run(self.engine.gradient_norm, terms, order, paused=paused)

    def gradients_of_weights(self, prepared: Prepared, gradient: np.ndarray) -> dict[str | None, np.ndarray]:
        """Compute the gradients of a batch's weights, by feature or under None for a Batch. Only for local tables."""
        inputs, found = prepared.inputs, dict[str | None, np.ndarray]()
        vectors = self.run(cast(LocalEngine, self.engine).weight_gradients, prepared, gradient)
        for (names, _), bags, vector in zip(inputs.signature, inputs.parts, vectors, strict=True):
            if vector is not None and inputs.packed:
                found[None] = vector
            elif vector is not None:
                found |= zip(names, np.split(vector, edges_of(bags, len(names))[1:-1]), strict=True)
        return found

    def freeze(self, tables: Sequence[str]) -> None:
        self.frozen |= self._known(tables)

    def unfreeze(self, tables: Sequence[str]) -> None:
        if fixed := sorted(self._known(tables) - self.trainable):
            raise InvalidArgumentError(f"Table {fixed[0]!r} has no optimizer, so it cannot be trained.")
        self.frozen -= self._known(tables)

    def gradients_of(self, record: Record) -> dict[str | None, Any]:
        return {name: self.to_array(x) for name, x in record.gradients.items()}

    def _known(self, tables: Sequence[str]) -> frozenset[str]:
        return frozenset(self.engine.state.table(name).config.name for name in tables)

    def _terms(self, call: Call, records: Sequence[Record], paused: frozenset[str]) -> list[Term]:
        terms: list[Term] = []
        engine, training = self.engine, self.trainable - paused if paused else self.trainable
        self.begin(call)
        try:
            for record in records:
                prepared, gradients = record.prepared, self.gradients_of(record)
                factor = record.factor if engine.exchange.size == 1 else record.factor / engine.exchange.size
                if None in gradients:
                    if not training.isdisjoint(map(self._table_of.get, prepared.arrangement.spans)):
                        terms.append((prepared, gradients[None], factor))
                elif gradients and (term := self._by_feature(prepared, gradients, training)):
                    terms.append((*term, factor))
        except Exception as error:
            engine.abort(call, error)
        return terms

    def _by_feature(
        self, prepared: Prepared, given: dict[Any, Any], training: frozenset[str]
    ) -> tuple[Prepared, Any] | None:
        """Drop the features that have no gradient. If their rows counted as touched, momentum would move them."""
        size, spans = prepared.inputs.size, prepared.arrangement.spans
        trained = [name for name in spans if self._table_of[name] in training]
        for name in trained:
            if name not in given and self._table_of[name] in self._counting:  # its ids count whether used or not
                shape = spans[name].shape
                given[name] = self.engine.state.backend.zeros(size, math.prod(shape), float32).reshape(size, *shape)
        if not (kept := {name: given[name] for name in trained if name in given}):
            return None
        return prepared if len(kept) == len(trained) else self.engine.select(prepared, kept), kept
