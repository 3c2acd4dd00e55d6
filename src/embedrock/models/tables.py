"""The sparse half of a model: for each column a table of vectors, a table of linear weights, or both."""

from typing import Any

import numpy as np

from embedrock import optimizers
from embedrock.data.encoder import Encoder
from embedrock.data.examples import Examples
from embedrock.embedding.batch import Batch
from embedrock.embedding.config import FeatureConfig, TableConfig
from embedrock.embedding.engine import Embedding
from embedrock.embedding.initializers import Constant, TruncatedNormal
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import Settings
from embedrock.optimizers.base import DynamicLearningRate, Optimizer

_VECTOR_DEVIATION = 0.01
_OPTIONS: dict[str, dict[str, Any]] = {
    "Adam": {"bias_correction": True},
    # In FTRL's usual form, lowering the rate would shrink every weight.
    "FTRL": {"multiply_linear_by_learning_rate": True, "beta": 5.0},
}


class Tables:
    """Knows how a model's features are named and ordered: all the vectors, and then all the weights."""

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        self._encoder, self._settings = encoder, settings
        architecture = ARCHITECTURES[settings.model]
        used = {"vectors": architecture.vectors, "weights": architecture.weights}
        self._groups = [group for group, is_used in used.items() if is_used]
        self._keys = tuple(f"{group}/{column.name}" for group in self._groups for column in encoder.features)

    @property
    def num_parameters(self) -> int:
        return sum(map(self._dim, self._groups)) * sum(map(self._encoder.table_size, self._encoder.features))

    def _dim(self, group: str) -> int:
        return self._settings.dim if group == "vectors" else 1

    def build(self, device: str) -> Embedding:
        return Embedding(self.features(), seed=self._settings.seed, device=device)

    def features(self) -> dict[str, FeatureConfig]:
        settings, features = self._settings, {}
        for tag, group in enumerate(self._groups):
            optimizer = self._optimizer(group, tag)
            for column in self._encoder.features:
                table = TableConfig(
                    f"{group}/{column.name}",
                    vocabulary_size=self._encoder.table_size(column),
                    dim=self._dim(group),
                    combiner="mean" if column.kind == "list" else "sum",
                    optimizer=optimizer,
                    initializer=TruncatedNormal(stddev=_VECTOR_DEVIATION) if group == "vectors" else Constant(0),
                    dtype=settings.table_dtype,  # type: ignore[arg-type]
                )
                features[table.name] = FeatureConfig(table)
        return features

    def _optimizer(self, group: str, tag: int) -> Optimizer:
        """The chosen optimizer trains the first group. Weights that sit beside vectors always have FTRL."""
        settings = self._settings
        assert settings.optimizer
        assert settings.batch_size
        name = settings.optimizer if tag == 0 else "FTRL"
        # `l2` is relative to the mean loss, as it is in the literature, but the tables see the summed one.
        penalty = settings.l2 * settings.batch_size if group == "vectors" and settings.l2 else None
        optimizer: Optimizer = getattr(optimizers, name)(
            learning_rate=DynamicLearningRate(tag=tag), l2_factor=penalty, **_OPTIONS.get(name, {})
        )
        return optimizer

    def rates(self, scale: float) -> list[float]:
        rates = (self._settings.table_rate, self._settings.linear_rate)
        return [scale * rate for rate in rates[: len(self._groups)] if rate is not None]

    def batch(self, examples: Examples) -> Batch:
        copies = len(self._groups)
        if examples.lengths.shape[1] == 0:
            return Batch(self._keys, np.tile(examples.ids.T.ravel(), copies), None)
        values, lengths = examples.bags()
        offsets = np.zeros(copies * len(lengths) + 1, np.int64)
        np.cumsum(np.tile(lengths, copies), out=offsets[1:])
        return Batch(self._keys, np.tile(values, copies), offsets)
