"""Maps a model's columns to embedding tables and features, and its examples to batches of ids."""

from collections.abc import Mapping

import numpy as np

from embedrock.data.columns.encoder import Encoder
from embedrock.data.dataset.examples import Examples
from embedrock.embedding.batch import Batch
from embedrock.embedding.config import FeatureConfig, TableConfig
from embedrock.embedding.initializers import Constant, TruncatedNormal
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import Settings
from embedrock.optimizers import Optimizer

_INITIALIZERS = {"vectors": TruncatedNormal(stddev=0.01), "weights": Constant(0)}


class TableLayout:
    """Names a feature `group/column`, and orders them by group: all the vectors, and then all the linear weights."""

    def __init__(self, encoder: Encoder, settings: Settings) -> None:
        self._codecs, self._dtype = encoder.features, settings.table_dtype
        self.dims = ARCHITECTURES[settings.model].lookups(settings.dim, len(encoder.labels))
        self.num_parameters = sum(self.dims.values()) * sum(codec.table_size for codec in self._codecs)
        self._keys = tuple(f"{group}/{codec.column.name}" for group in self.dims for codec in self._codecs)

    def features(self, optimizers: Mapping[str, Optimizer]) -> dict[str, FeatureConfig]:
        """Configure the engine, with an optimizer for each group."""
        return {
            f"{group}/{codec.column.name}": FeatureConfig(
                TableConfig(
                    f"{group}/{codec.column.table}",
                    vocabulary_size=codec.table_size,
                    dim=dim,
                    combiner="mean" if codec.column.kind.is_list else "sum",
                    optimizer=optimizers[group],
                    initializer=_INITIALIZERS[group],
                    dtype=self._dtype,  # type: ignore[arg-type]
                )
            )
            for group, dim in self.dims.items()
            for codec in self._codecs
        }

    def batch(self, examples: Examples) -> Batch:
        copies = len(self.dims)
        if examples.lengths.shape[1] == 0:
            return Batch(self._keys, np.concatenate([examples.ids.T.ravel()] * copies), None)
        values, lengths = examples.bags()
        offsets = np.zeros(copies * len(lengths) + 1, np.int64)
        np.cumsum(np.tile(lengths, copies), out=offsets[1:])
        return Batch(self._keys, np.tile(values, copies), offsets)
