"""Turns the forms in which TensorFlow holds a feature into bags."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from embedrock import dtypes, machine
from embedrock.embedding.batch import Ragged
from embedrock.embedding.inputs import wrong_ends
from embedrock.errors import InvalidArgumentError

T = TypeVar("T")


def for_feature(name: str, function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, adding the feature's name to any `InvalidArgumentError`."""
    try:
        return function(*args)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Feature {name!r}: {error}") from None


def by_coordinates(
    coordinates: np.ndarray, shape: tuple[int, ...], ids: np.ndarray, weights: np.ndarray | None
) -> Ragged:
    """Make a bag for each index of `shape`, given each id's coordinates. The ids may come in any order."""
    if (outside := ((coordinates < 0) | (coordinates >= shape)).any(axis=1)).any():
        row = outside.argmax()
        raise InvalidArgumentError(
            f"the id at position {row} is for sample {coordinates[row].tolist()}, outside input_shape {list(shape)}."
        )
    machine.check_fits(shape, dtypes.int64.itemsize, f"input_shape = {list(shape)}")
    samples = coordinates[:, 0] if len(shape) == 1 else np.ravel_multi_index(tuple(coordinates.T), shape)
    offsets = np.concatenate([[0], np.bincount(samples, minlength=math.prod(shape)).cumsum()])
    order = np.argsort(samples, kind="stable") if (samples[1:] < samples[:-1]).any() else slice(None)
    return Ragged(ids[order], offsets, None if weights is None else weights[order])


def coordinates_of(row_splits: np.ndarray, count: int) -> np.ndarray:
    """Return the row of each of `count` ids, and its position in that row."""
    if not len(row_splits) or row_splits[0] != 0 or row_splits[-1] != count:
        raise InvalidArgumentError(wrong_ends(row_splits, count))
    if ((lengths := np.diff(row_splits)) < 0).any():
        raise InvalidArgumentError("offsets must never decrease.")
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return np.stack([rows, np.arange(count) - row_splits[rows]], axis=1)
