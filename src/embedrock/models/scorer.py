"""Defines the `Scorer`, which predicts for a trained model and for validation alike."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from embedrock import lazy
from embedrock.backends.threads import NO_TEAM, lent_team
from embedrock.data.columns.encoder import Schema
from embedrock.data.dataset.direct import DirectEncoder
from embedrock.data.dataset.examples import Examples, in_batches
from embedrock.data.dataset.findings import Findings
from embedrock.data.sources.options import Data
from embedrock.embedding.step.exchange import Call, deliver
from embedrock.embedding.step.local import LocalEngine
from embedrock.models.dense import MOST_ROWS
from embedrock.models.metrics import Scored
from embedrock.models.parts import ModelParts

_FEW_ROWS = 512  # such a request leaves the other cores to other requests


class Scorer:
    """Predicts from encoded examples. With several ranks, all pass the same examples and get all the results."""

    def __init__(self, parts: ModelParts) -> None:
        self._parts = parts

    def predict(self, examples: Examples) -> np.ndarray:
        """Return a float64 for each example, and each of several labels."""
        if len(examples) <= MOST_ROWS and self._parts.engine.exchange.size == 1:
            outputs = self._outputs(examples)
        else:
            outputs = np.concatenate([outputs for _, outputs in self._batches([examples])])
        return np.asarray(self._parts.task.predict(outputs))

    def predict_request(self, data: Data, findings: Findings) -> np.ndarray | None:
        """Predict for a few rows in memory, from their raw values. Return None if they need the general reader."""
        if (examples := self._direct.encode(data, findings)) is None:
            return None
        token = lent_team.set(NO_TEAM if len(examples) <= _FEW_ROWS else lent_team.get())
        try:
            return self.predict(examples)
        finally:
            lent_team.reset(token)

    @lazy.attribute
    def _direct(self) -> DirectEncoder:
        self._parts.dense.compile_every_size()  # so that no later request waits
        return DirectEncoder(self._parts.encoder)

    def score(self, examples: Iterable[Examples], schema: Schema | None = None) -> Scored:
        """Score examples whose labels were read by `schema`, which is the model's unless it is given."""
        outputs = self.outputs(examples, schema)
        return outputs._replace(predictions=self._parts.task.predict(outputs.predictions))

    def outputs(self, examples: Iterable[Examples], schema: Schema | None = None) -> Scored:
        """Do as `score`, but give the network's uncalibrated outputs."""
        matrix, outputs = map(np.concatenate, zip(*self._batches(examples), strict=True))
        labels, weights, groups = (schema or self._parts.encoder).unpack(matrix)
        return Scored(labels, outputs, weights, groups)

    def _batches(self, examples: Iterable[Examples]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts, exchange = self._parts, self._parts.engine.exchange
        for batch in in_batches(examples, MOST_ROWS * exchange.size):
            own = self._outputs(parts.share(batch)[0])
            outputs = np.concatenate(deliver(exchange, Call.AGREEMENT, [own.ravel()] * exchange.size))
            yield (
                batch.labels.copy(),
                outputs.reshape(-1, *parts.output_shape),
            )  # a view of the labels would keep their whole chunk alive

    def _outputs(self, examples: Examples) -> np.ndarray:
        parts, engine = self._parts, self._parts.engine
        prepared, counts = engine.prepare(parts.layout.batch(examples)), [x.numbers(examples.ids) for x in parts.counts]
        if isinstance(engine, LocalEngine) and engine.state.device == "cpu":
            return parts.dense.outputs_after(functools.partial(engine.lookup_then, prepared), len(examples), counts)
        activations = engine.lookup(prepared)  # a rank with no rows must still answer the others
        return parts.dense.outputs(activations, counts) if len(examples) else np.empty(0, np.float32)
