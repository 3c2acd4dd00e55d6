"""Maps a model's columns to embedding tables and features, and its examples to what a network reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.columns.vocabulary import FIRST_VALUE
from embedrock.data.dataset.examples import Examples
from embedrock.embedding.batch import Batch
from embedrock.embedding.config import FeatureConfig, TableConfig
from embedrock.embedding.initializers import Constant, TruncatedNormal
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import Settings
from embedrock.optimizers import Optimizer

_INITIALIZERS = {"vectors": TruncatedNormal(stddev=0.01), "weights": Constant(0)}


class Signature(NamedTuple):
    """Says what a network gets. Beside the activations, it gets the label counts, the floats and then the marks."""

    features: int  # that have one vector each
    counts: int = 0
    vectors: Sequence[tuple[int, np.ndarray]] = ()  # each float vector's feature, and its means and scales
    sequences: Sequence[tuple[int | None, int]] = ()  # of each that is in order: its items' feature, and its length


class TableLayout:
    """Names a feature `group/column`. It orders them by group: vectors, linear weights, and sequences in order."""

    def __init__(self, encoder: Encoder, settings: Settings, counts: int = 0) -> None:
        architecture = ARCHITECTURES[settings.model]
        self._codecs, self._dtype = encoder.features, settings.table_dtype
        self.dims = architecture.lookups(settings.dim, len(encoder.labels))
        self.num_parameters = sum(self.dims.values()) * sum(x.table_size for x in self._codecs if not x.column.shares)
        ordered = [codec for codec in self._codecs if codec.column.shares and architecture.is_ordered]
        pooled = self._codecs[: len(self._codecs) - len(ordered)]
        self.keys = {f"{group}/{codec.column.name}": (group, codec) for group in self.dims for codec in pooled}
        self.keys |= {f"ordered/{codec.column.name}": ("vectors", codec) for codec in ordered}
        self._names, places = tuple(self.keys), {codec.column.name: place for place, codec in enumerate(pooled)}
        vectors = [(place, codec.lookup) for place, codec in enumerate(pooled) if codec.column.kind is VECTOR]
        sequences = [(places.get(codec.column.table), codec.column.length or 0) for codec in ordered]
        self.signature = Signature(len(pooled), counts, vectors, sequences)

    def features(self, optimizers: Mapping[str, Optimizer]) -> dict[str, FeatureConfig]:
        """Configure the engine, with an optimizer for each group."""
        listed = {codec.column.table for codec in self._codecs if codec.column.kind.is_list}
        tables = {
            (group, codec.column.table): TableConfig(
                f"{group}/{codec.column.table}",
                vocabulary_size=codec.table_size,
                dim=self.dims[group],
                combiner="mean" if codec.column.table in listed else "sum",
                optimizer=optimizers[group],
                initializer=_INITIALIZERS[group],
                dtype=self._dtype,  # type: ignore[arg-type]
            )
            for group, codec in self.keys.values()
        }
        lengths = {
            name: codec.column.length or 0 for name, (_, codec) in self.keys.items() if name.startswith("ordered/")
        }
        return {
            name: FeatureConfig(tables[group, codec.column.table], max_sequence_length=lengths.get(name, 0))
            for name, (group, codec) in self.keys.items()
        }

    def inputs(self, examples: Examples) -> tuple[Batch, list[np.ndarray]]:
        """Return the ids, and what the network gets after the label counts: any floats, and each sequence's marks.

        A mark is 0 after the last item, 2 for an item that is the row's own, and 1 for another.
        """
        copies, rows = len(self.dims), len(examples)
        extras = [examples.floats] if self.signature.vectors else []
        if examples.lengths.shape[1] == 0:
            return Batch(self._names, np.concatenate([examples.ids.T.ravel()] * copies), None), extras
        values, lengths = examples.bags()
        pooled = lengths[: rows * self.signature.features]
        parts = [values[: (start := int(pooled.sum()))]] * copies
        for own, (feature, length) in zip(
            lengths[len(pooled) :].reshape(len(self.signature.sequences), rows), self.signature.sequences, strict=True
        ):
            present = np.arange(length) < own[:, None]
            ids = np.zeros((rows, length), np.int32)
            ids[::-1][present[::-1]] = values[start : (start := start + int(own.sum()))][::-1]  # the latest first
            parts.append(ids[present])
            is_own = False if feature is None else (ids == examples.ids[:, feature, None]) & (ids >= FIRST_VALUE)
            extras.append(np.add(present, is_own, dtype=np.float32))
        offsets = np.cumsum(np.concatenate([[0], *[pooled] * copies, lengths[len(pooled) :]]))
        return Batch(self._names, np.concatenate(parts), offsets), extras


def towers(encoder: Encoder, settings: Settings, counts: int) -> list[TableLayout]:
    """Return the layout of a model's network or, if it has two, those of the query's and of the item's."""
    return [
        TableLayout(encoder.for_queries, settings, counts),
        *([TableLayout(encoder.for_items, settings)] if encoder.item else []),
    ]
