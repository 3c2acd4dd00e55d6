"""Defines the `Scorer`, which predicts for a trained model and for validation alike."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from embedrock import lazy
from embedrock.backends.threads import NO_TEAM, lent_team
from embedrock.data.columns.encoder import Schema
from embedrock.data.dataset.direct import DirectEncoder
from embedrock.data.dataset.examples import Examples, in_batches, share_of
from embedrock.data.dataset.findings import Findings
from embedrock.data.sources.options import Data
from embedrock.embedding.step.local import LocalEngine
from embedrock.exchange import gather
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
        return np.asarray(self._parts.task.predict(self.tower_outputs(examples)))

    def tower_outputs(self, examples: Examples, tower: int = 0) -> np.ndarray:
        if len(examples) <= MOST_ROWS and self._parts.engine.exchange.size == 1:
            return self._outputs(examples, tower)
        return np.concatenate([outputs for _, outputs in self._batches([examples], tower)])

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
        return DirectEncoder(self._parts.encoder.for_queries)

    def score(self, examples: Iterable[Examples], schema: Schema | None = None) -> Scored:
        """Score examples whose labels were read by `schema`, which is the model's unless it is given."""
        outputs = self.outputs(examples, schema)
        return outputs._replace(predictions=self._parts.task.predict(outputs.predictions))

    def outputs(self, examples: Iterable[Examples], schema: Schema | None = None) -> Scored:
        """Do as `score`, but give the network's uncalibrated outputs."""
        matrix, outputs = map(np.concatenate, zip(*self._batches(examples), strict=True))
        labels, weights, groups = (schema or self._parts.encoder).unpack(matrix)
        return Scored(labels, outputs, weights, groups)

    def _batches(self, examples: Iterable[Examples], tower: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        parts, exchange = self._parts, self._parts.engine.exchange
        for batch in in_batches(examples, MOST_ROWS * exchange.size):
            rows = share_of(len(batch), exchange)
            own = self._outputs(next(batch.cut([rows.start, rows.stop])), tower)
            outputs = np.concatenate(gather(exchange, own.ravel()))
            # A view of the labels would keep their whole chunk alive.
            yield batch.labels.copy(), outputs.reshape(-1, *parts.output_shape)

    def _outputs(self, examples: Examples, tower: int) -> np.ndarray:
        parts, engine, rows = self._parts, self._parts.engine, len(examples)
        batch, extras = parts.towers[tower].inputs(examples)
        prepared, extras = engine.prepare(batch), [counts.numbers(examples.ids) for counts in parts.counts] + extras
        if isinstance(engine, LocalEngine) and engine.state.device == "cpu":
            return parts.dense.outputs_after(functools.partial(engine.lookup_then, prepared), rows, extras, tower)
        activations = engine.lookup(prepared)  # a rank with no rows must still answer the others
        return parts.dense.outputs(activations, extras, tower) if rows else np.empty(0, np.float32)
