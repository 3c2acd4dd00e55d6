"""Defines the `Scorer`, which predicts for a trained model and for validation alike."""

from collections.abc import Iterable, Iterator

import numpy as np

from embedrock.data.dataset.examples import Examples, in_batches
from embedrock.embedding.step.exchange import Call, deliver
from embedrock.models.metrics import Scored
from embedrock.models.parts import ModelParts

_BATCH = 2048  # for each rank


class Scorer:
    """Predicts from encoded examples. With several ranks, all pass the same examples and get all the results."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts

    def predict(self, examples: Examples) -> np.ndarray:
        """Return a float64 for each example."""
        return self._parts.task.predict(np.concatenate([outputs for _, outputs in self._batches([examples])]))

    def score(self, examples: Iterable[Examples]) -> Scored:
        labels, outputs = self.outputs(examples)
        return Scored(labels, self._parts.task.predict(outputs))

    def outputs(self, examples: Iterable[Examples]) -> Iterator[np.ndarray]:
        """Yield two arrays: all the labels, and the network's uncalibrated outputs."""
        return map(np.concatenate, zip(*self._batches(examples), strict=True))

    def _batches(self, examples: Iterable[Examples]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts, exchange = self._parts, self._parts.engine.exchange
        for batch in in_batches(examples, _BATCH * exchange.size):
            inputs = parts.inputs(batch, [counts.numbers(batch.ids) for counts in parts.counts])
            activations = parts.engine.lookup(parts.engine.prepare(inputs.batch))
            own = parts.dense.outputs(activations, inputs.counts) if activations.shape[0] else np.empty(0, np.float32)
            outputs = np.concatenate(deliver(exchange, Call.AGREEMENT, [own] * exchange.size))
            yield batch.labels[:, 0].copy(), outputs  # a view of the labels would keep their whole chunk alive
