"""A whole model: the preprocessing, the tables and the dense part, which train and predict together."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from embedrock.backends import get_backend
from embedrock.backends.devices import placed
from embedrock.data.encoder import Encoder
from embedrock.data.examples import Examples, in_batches
from embedrock.embedding.batch import Batch
from embedrock.embedding.engine import Embedding
from embedrock.models.dense import Dense
from embedrock.models.metrics import Scored
from embedrock.models.output import Output
from embedrock.models.settings import Settings
from embedrock.models.tables import Tables

PREDICTION_BATCH = 2048


class Learner:
    def __init__(
        self, encoder: Encoder, settings: Settings, output: Output, device: str, engine: Embedding | None = None
    ) -> None:
        self.encoder, self.settings, self.output = encoder, settings, output
        self.task = encoder.label.task
        self._tables = Tables(encoder, settings)
        self.engine = self._tables.build(device) if engine is None else engine
        self.dense = Dense(settings, self.task, len(encoder.features), device)

    @classmethod
    def new(
        cls,
        encoder: Encoder,
        settings: Settings,
        mean: float,
        deviation: float,
        device: str,
        engine: Embedding | None = None,
    ) -> "Learner":
        """`mean` and `deviation` are those of the training labels. It starts as the best constant prediction."""
        if encoder.label.task == "regression":
            return cls(encoder, settings, Output("regression", mean, deviation), device, engine)
        learner = cls(encoder, settings, Output("binary", 0, 1), device, engine)
        learner.dense.load("parameters/bias", np.array([math.log(mean / (1 - mean))], np.float32))
        return learner

    @property
    def num_parameters(self) -> int:
        return self._tables.num_parameters + sum(map(np.size, self.dense.variables["parameters"].values()))

    def step(self, examples: Examples, count: int, rate_scale: float) -> float:
        """Train on one batch, as step number `count` from 1. Return its summed log loss or squared error."""
        batch, targets = self._batch(examples), self.output.targets(examples.labels)
        rate = rate_scale * self.settings.learning_rate
        loss, gradient = self.dense.step(self.engine.lookup(batch).array, targets, count, rate)
        self.engine.apply_gradients(batch, gradient, learning_rates=self._tables.rates(rate_scale))
        return self._in_label_units(loss)

    def _batch(self, examples: Examples) -> Batch:
        """On the device, so that the activations stay there."""
        batch, backend = self._tables.batch(examples), get_backend(self.engine.device)
        offsets = None if batch.offsets is None else placed(batch.offsets, backend)
        return Batch(batch.keys, placed(batch.values, backend), offsets)

    def _in_label_units(self, loss: float) -> float:
        return loss if self.task == "binary" else 2 * loss * self.output.scale**2

    def predict(self, parts: Iterable[Examples]) -> Iterator[np.ndarray]:
        """The float64 predictions of each batch in turn."""
        return (self.output.apply(logits) for _, logits in self._logits(parts))

    def score(self, parts: Iterable[Examples], *, calibrate: bool = False) -> Scored:
        """With `calibrate`, first fit the output to these rows."""
        labels, logits = map(np.concatenate, zip(*self._logits(parts), strict=True))
        if calibrate:
            self.output = self.output.calibrated(labels, logits)
        return Scored(self.task, labels, self.output.apply(logits))

    def _logits(self, parts: Iterable[Examples]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for examples in in_batches(parts, PREDICTION_BATCH):
            logits = self.dense.logits(self.engine.lookup(self._batch(examples)).array)
            yield examples.labels.copy(), logits  # a view of the labels would keep their whole chunk alive
