"""A training step as a TPU takes it: enqueue ids, receive activations, send gradients."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from embedrock.embedding.batch import Ragged
from embedrock.embedding.config import activation_shape
from embedrock.embedding.inputs import read_floats
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.interface import Prepared
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError


class Feature(NamedTuple):
    bags: Ragged
    """Arrays that nothing else will change."""
    shape: tuple[int, ...]
    """How the bags are laid out, in row-major order."""


class _Enqueued(NamedTuple):
    engine: LocalEngine
    mode: str
    groups: list[Prepared]
    """The features, grouped by their number of bags, because one lookup takes one batch size."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each feature's activations."""


class Pipeline:
    """The queue of batches of some tables, and the batch that is waiting for its gradients."""

    def __init__(self, state: EngineState) -> None:
        self._lock, self._queue = state.lock, collections.deque[_Enqueued]()
        self._received: _Enqueued | None = None
        self._unanswered = 0
        """How many training batches have been received since gradients were last sent."""

    def enqueue(self, engine: LocalEngine, features: Mapping[str, Feature], mode: str) -> None:
        """Check a batch and queue it. `mode` is "inference", "backward_pass_only", or else means training."""
        groups: dict[int, dict[str, Any]] = {}
        for name, (bags, _) in features.items():
            size = len(bags.values) if bags.offsets is None else len(bags.offsets) - 1
            groups.setdefault(size, {})[name] = bags.values if bags.offsets is bags.weights is None else bags
        shapes = {name: (*shape, *activation_shape(engine.features[name])) for name, (_, shape) in features.items()}
        with self._lock:
            prepared = list(map(engine.prepare, groups.values()))
            for group in prepared:  # now, because a bad batch at the head of the queue would block every later one
                engine.check(group)
            self._queue.append(_Enqueued(engine, mode, prepared, shapes))

    def receive(self, check: Callable[[str, tuple[int, ...]], None] = lambda *_: None) -> list[np.ndarray]:
        """Look up the oldest batch, and return each feature's activations. `check(feature, shape)` runs first."""
        with self._lock:
            if not self._queue:
                raise InvalidArgumentError("No batch is waiting. Enqueue one first.")
            if (batch := self._queue[0]).mode == "backward_pass_only":
                raise InvalidArgumentError(
                    "The next batch is backward_pass_only, so it takes gradients and gives nothing."
                )
            for name, shape in batch.shapes.items():
                check(name, shape)
            found: dict[str, np.ndarray] = {}
            for group in batch.groups:
                found |= zip(group.arrangement.spans, batch.engine.lookup_each(group), strict=True)
            self._queue.popleft()
            self._received = None if batch.mode == "inference" else batch
            self._unanswered = 0 if batch.mode == "inference" else self._unanswered + 1
        return [found[name].reshape(shape) for name, shape in batch.shapes.items()]

    def send(self, given: Mapping[str, Any], rates: np.ndarray) -> None:
        """Update the tables from the gradients of the batch that was received last. Other features are left out."""
        with self._lock:
            if (count := self._unanswered) > 1:
                self._received, self._unanswered = None, 0
                raise InvalidArgumentError(
                    f"{count} training batches were received in a row, so these gradients could be for any of them. "
                    "Give each its gradients before receiving the next, or enqueue it for inference."
                )
            batch = self._received
            if batch is None and self._queue and self._queue[0].mode == "backward_pass_only":
                batch = self._queue[0]
            if batch is None:
                raise InvalidArgumentError(
                    "No batch is waiting for gradients. Enqueue one in training mode and receive its activations first."
                )
            engine, terms = batch.engine, []
            for group in batch.groups:
                spans, own = group.arrangement.spans, {}
                for name in filter(given.__contains__, spans):
                    gradient = read_floats(f"The gradient of {name!r}", given[name], batch.shapes[name])
                    own[name] = gradient.reshape(group.inputs.size, *spans[name].shape)
                if own:
                    terms.append((group if len(own) == len(spans) else engine.select(group, own), own, 1.0))
            engine.update(terms, rates)
            if self._received is None:
                self._queue.popleft()
            self._received, self._unanswered = None, 0
