"""Reads the forms in which TensorFlow's ops enqueue a feature: one id a sample, row splits, and coordinates."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock import dtypes
from embedrock.binding.bags import by_coordinates, coordinates_of
from embedrock.binding.pipeline import Feature
from embedrock.embedding.batch import Ragged
from embedrock.embedding.inputs import as_array
from embedrock.errors import InvalidArgumentError

_NO_SHAPE = "coordinates need an input_shape to say how many samples there are. Use row splits."


class Entries(NamedTuple):
    """A copy of one input of an op."""

    positions: np.ndarray
    ids: np.ndarray
    weights: np.ndarray | None

    @staticmethod
    def of(name: str, positions: Any, ids: Any, weights: Any) -> "Entries":
        """Check and copy the arrays. `name` is what the op calls `positions`."""
        positions = np.array(as_array(name, positions, dtypes.INDICES))
        ids = np.array(as_array("embedding_indices", ids, dtypes.INDICES))
        is_float64 = isinstance(weights, np.ndarray) and weights.dtype == dtypes.float64  # TensorFlow narrows these too
        weights = np.array(as_array("aggregation_weights", weights.astype(np.float32) if is_float64 else weights))
        if ids.ndim != 1 or (weights.size and weights.shape != ids.shape):
            raise InvalidArgumentError(
                "embedding_indices must be a vector, and aggregation_weights as long or empty, "
                f"but they have shapes {list(ids.shape)} and {list(weights.shape)}."
            )
        if positions.ndim not in (1, 2):
            raise InvalidArgumentError(f"{name} must have rank 1 or 2, not {positions.ndim}.")
        return Entries(positions, ids, weights if weights.size else None)


def read_feature(shape: tuple[int, ...] | None, entries: Entries) -> Feature:
    """Make a bag for each sample. Positions of rank 1 are row splits.

    A SparseTensor's indices have one more column than coordinates, the place within the bag, which no combiner needs.
    """
    positions, ids, weights = entries
    if positions.ndim == 2 and (len(positions) or not len(ids)):
        if shape is None:
            raise InvalidArgumentError(_NO_SHAPE)
        if len(positions) != len(ids) or positions.shape[1] not in (len(shape), len(shape) + 1):
            raise InvalidArgumentError(
                f"{len(ids)} ids in input_shape {list(shape)} need coordinates of shape [{len(ids)}, {len(shape)}] or "
                f"[{len(ids)}, {len(shape) + 1}], but they have {list(positions.shape)}."
            )
        return Feature(by_coordinates(positions[:, : len(shape)], shape, ids, weights), shape)
    size = len(positions) - 1 if len(positions) else len(ids)
    return Feature(Ragged(ids, positions if len(positions) else None, weights), _checked(shape, size))


class Stacked(NamedTuple):
    """An input of the older ops, which fills some of each example's samples of a table."""

    entries: Entries
    has_splits: bool
    length: int
    """If positive, a row's ids are a sequence: each of the first `length` is a sample of its own."""
    rows: int
    """The number of rows of each example."""


def read_stack(shape: tuple[int, ...] | None, inputs: Sequence[Stacked]) -> Feature:
    """Make a bag for each sample. An example's samples are next to each other, in the order of the inputs."""
    width, first = sum(x.rows * max(x.length, 1) for x in inputs), 0
    sizes, parts = set(), []
    for (positions, ids, weights), has_splits, length, rows in inputs:
        if has_splits or not len(positions):
            splits = positions if len(positions) else np.arange(len(ids) + 1)
            positions = coordinates_of(splits, len(ids))
            if has_splits or len(ids):
                sizes.add((len(splits) - 1) / rows * width)
        if len(positions) != len(ids) or (length and positions.shape[1:] != (2,)):
            raise InvalidArgumentError(
                f"{len(ids)} ids need as many sample_indices, and in a sequence a place beside each, but those have "
                f"shape {list(positions.shape)}."
            )
        row = positions.reshape(len(ids), -1)[:, 0] if len(ids) else ids
        place = positions[:, 1] if length else 0
        kept = (place >= 0) & (place < length) if length else slice(None)
        samples = row // rows * width + first + row % rows * max(length, 1) + place
        parts.append((samples[kept], ids[kept], (np.ones(len(ids), np.float32) if weights is None else weights)[kept]))
        first += rows * max(length, 1)
    if len(sizes) > 1 or any(size % width for size in sizes):
        raise InvalidArgumentError("its inputs must have the same, whole number of examples.")
    if shape is None and not sizes:
        raise InvalidArgumentError(_NO_SHAPE)
    shape = _checked(shape, int(sizes.pop()) if sizes else math.prod(shape or ()))
    samples, ids, weights = map(np.concatenate, zip(*parts, strict=True))
    is_weighted = any(x.entries.weights is not None for x in inputs)
    return Feature(by_coordinates(samples[:, None], (math.prod(shape),), ids, weights if is_weighted else None), shape)


def _checked(shape: tuple[int, ...] | None, size: int) -> tuple[int, ...]:
    if shape is not None and size != math.prod(shape):
        raise InvalidArgumentError(f"there are {size} samples, but input_shape {list(shape)} has {math.prod(shape)}.")
    return shape or (size,)
