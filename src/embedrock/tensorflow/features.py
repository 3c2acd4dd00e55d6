"""Reads a dense, sparse or ragged tensor of ids, as TensorFlow's `TPUEmbedding` and its serving lookup do."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from embedrock.binding.bags import by_coordinates, coordinates_of
from embedrock.binding.pipeline import Feature
from embedrock.dtypes import INDICES, float32, int64
from embedrock.embedding.batch import Ragged
from embedrock.errors import InvalidArgumentError

Shape = tuple[Any, ...]


class Reader(NamedTuple):
    """What is known of a feature while it is traced. `read` does the rest on the host."""

    kind: str
    weighted: bool
    output_shape: tuple[int, ...] | None
    length: int
    """The feature's `max_sequence_length`, if it applies."""
    prunes: bool
    """Whether a sparse tensor's negative ids are left out, and unless the table sums, those of weight 0 or less."""
    sums: bool

    @staticmethod
    def of(
        config: Any, output_shape: tuple[int, ...] | None, ids: Any, weights: Any
    ) -> tuple["Reader", list[Any], Shape]:
        """Return the reader, the tensors that it will take, and what is known of the shape of the bags."""
        kind = {tf.SparseTensor: "sparse", tf.RaggedTensor: "ragged"}.get(type(ids), "dense")
        ids = tf.convert_to_tensor(ids) if kind == "dense" else ids
        rank = ids.shape.rank
        if not ids.dtype.is_integer:
            raise InvalidArgumentError(f"ids must be integers, not {ids.dtype.name}.")
        if weights is not None and (kind == "dense" or type(weights) is not type(ids)):
            raise InvalidArgumentError("weights must be sparse or ragged, as the ids are. Dense ids take none.")
        if kind == "ragged" and rank != 2:
            raise InvalidArgumentError(f"a ragged tensor must have rank 2, not {rank}.")
        if rank is not None and rank < (2 if kind == "sparse" or config.max_sequence_length else 1):
            raise InvalidArgumentError(f"this {kind} tensor of rank {rank} has too few axes.")
        length = config.max_sequence_length if kind != "dense" and rank in (2, None) and not output_shape else 0
        prunes = config.validate_weights_and_indices or rank != 2
        reader = Reader(kind, weights is not None, output_shape, length, prunes, config.table.combiner == "sum")
        tensors = [ids] if kind == "dense" else [ids.values, *_layout(ids)]
        if weights is not None:
            tensors += tf.cast(weights.values, tf.float32), _layout(weights)[0]
        return reader, tensors, reader._shape(None if rank is None else tuple(ids.shape))

    def read(self, arrays: Iterator[np.ndarray]) -> Feature:
        ids = next(arrays)
        ids = np.array(ids, None if ids.dtype in INDICES else int64)  # the caller may change an eager array
        if self.kind == "dense":
            if ids.size != math.prod(shape := self._shape(ids.shape)):
                raise InvalidArgumentError(f"ids of shape {list(ids.shape)} do not fill output_shape {list(shape)}.")
            return Feature(Ragged(ids.ravel(), None), shape)
        layout, weights = np.array(next(arrays)), None
        given = tuple(next(arrays).tolist()) if self.kind == "sparse" else (len(layout) - 1, None)
        if self.weighted:
            weights = np.array(next(arrays), float32)
            if not np.array_equal(next(arrays), layout):
                raise InvalidArgumentError("the weights must have the same indices or row splits as the ids.")
        shape, rows = self._shape(given), math.prod(given[:-1])
        if not self.length and math.prod(shape) == rows:
            if self.kind == "ragged":
                return Feature(Ragged(ids, layout, weights), shape)
            kept = None
            if self.prunes:
                kept = ids >= 0 if weights is None or self.sums else (ids >= 0) & (weights > 0)
            return Feature(_kept(kept, layout[:, :-1], given[:-1], ids, weights), shape)
        # A sequence: each position is a bag of its own.
        if not self.length and (not rows or math.prod(shape) % rows):
            raise InvalidArgumentError(f"output_shape {list(shape)} is not a multiple of the batch's {rows} rows.")
        length = self.length or math.prod(shape) // rows
        coordinates = layout if self.kind == "sparse" else coordinates_of(layout, len(ids))
        return Feature(_kept(coordinates[:, -1] < length, coordinates, (*given[:-1], length), ids, weights), shape)

    def _shape(self, given: Shape | None) -> Any:
        if self.output_shape or given is None:
            return self.output_shape
        if self.kind == "dense":
            return given
        return (*given[:-1], self.length) if self.length else given[:-1]


def _layout(x: Any) -> list[Any]:
    return [x.indices, x.dense_shape] if isinstance(x, tf.SparseTensor) else [x.row_splits]


def _kept(kept: Any, coordinates: np.ndarray, shape: Shape, ids: np.ndarray, weights: np.ndarray | None) -> Ragged:
    if kept is None or kept.all():
        return by_coordinates(coordinates, shape, ids, weights)
    return by_coordinates(coordinates[kept], shape, ids[kept], None if weights is None else weights[kept])
