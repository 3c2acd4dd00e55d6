"""Reads the three forms in which TensorFlow enqueues a feature: one id a sample, row splits, and coordinates."""

import math
from typing import Any

import numpy as np

from embedrock import dtypes, machine
from embedrock.embedding.batch import Ragged
from embedrock.embedding.inputs import as_array
from embedrock.errors import InvalidArgumentError


def read_bags(shape: tuple[int, ...] | None, positions: Any, ids: Any, weights: Any) -> Ragged:
    """Copy one feature's entries into a bag for each sample, in row-major order."""
    positions = np.array(as_array("sample_indices_or_row_splits", positions, dtypes.INDICES))
    ids = np.array(as_array("embedding_indices", ids, dtypes.INDICES))
    is_float64 = isinstance(weights, np.ndarray) and weights.dtype == dtypes.float64  # TensorFlow narrows these too
    weights = np.array(as_array("aggregation_weights", weights.astype(np.float32) if is_float64 else weights))
    if ids.ndim != 1 or (weights.size and weights.shape != ids.shape):
        raise InvalidArgumentError(
            "embedding_indices must be a vector, and aggregation_weights as long or empty, "
            f"but they have shapes {list(ids.shape)} and {list(weights.shape)}."
        )
    if positions.ndim not in (1, 2):
        raise InvalidArgumentError(f"sample_indices_or_row_splits must have rank 1 or 2, not {positions.ndim}.")

    offsets: np.ndarray | None = positions if len(positions) else None
    if positions.ndim == 2 and (len(positions) or not len(ids)):
        order, offsets = _sort_by_sample(positions, shape, len(ids))
        ids, weights = ids[order], weights[order] if weights.size else weights
    size = len(ids) if offsets is None else len(offsets) - 1
    if shape is not None and size != math.prod(shape):
        raise InvalidArgumentError(f"there are {size} samples, but input_shape {list(shape)} has {math.prod(shape)}.")
    return Ragged(ids, offsets, weights if weights.size else None)


def _sort_by_sample(
    coordinates: np.ndarray, shape: tuple[int, ...] | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that brings each sample's ids together, and the offsets of those bags.

    A SparseTensor's indices have one more column, the place within the bag, which no combiner needs.
    """
    if shape is None:
        raise InvalidArgumentError("coordinates need an input_shape to say how many samples there are. Use row splits.")
    if len(coordinates) != count or coordinates.shape[1] not in (len(shape), len(shape) + 1):
        raise InvalidArgumentError(
            f"{count} ids in input_shape {list(shape)} need coordinates of shape [{count}, {len(shape)}] or "
            f"[{count}, {len(shape) + 1}], but they have {list(coordinates.shape)}."
        )
    coordinates = coordinates[:, : len(shape)]
    if (outside := ((coordinates < 0) | (coordinates >= shape)).any(axis=1)).any():
        row = outside.argmax()
        raise InvalidArgumentError(
            f"the id at position {row} is for sample {coordinates[row].tolist()}, outside input_shape {list(shape)}."
        )
    machine.check_fits(shape, dtypes.int64.itemsize, f"input_shape = {list(shape)}")
    samples = np.ravel_multi_index(tuple(coordinates.T), shape)
    sizes = np.bincount(samples, minlength=math.prod(shape))
    return np.argsort(samples, kind="stable"), np.concatenate([[0], np.cumsum(sizes)])
