"""Joins the many short features of a dict into one part, which costs less than handling each.

Features that differ in form, or have any fault, are left alone. Reading them one by one names the fault.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock.backends.protocol import Bags
from embedrock.dtypes import INDICES, DType, float32, int64
from embedrock.embedding.batch import Ragged

FEWEST_FEATURES, MOST_IDS = 4, 1024  # the latter for each feature, on average
_DTYPE, _NDIM = operator.attrgetter("dtype"), operator.attrgetter("ndim")
_ARRAYS = operator.attrgetter("values", "offsets", "weights")


class Arrays(NamedTuple):
    """How to join one library's arrays."""

    kind: type
    size: Callable[[Any], int]
    concatenate: Callable[[Sequence[Any]], np.ndarray | None]
    """It may give up, and return None."""


NUMPY = Arrays(np.ndarray, operator.attrgetter("size"), np.concatenate)


def joined(batch: Mapping[Any, Any], arrays: Arrays) -> Mapping[Any, Any]:
    """Replace the features that can be joined with new `Bags`, under a tuple of their names."""
    for form in (arrays.kind, Ragged) if len(batch) >= FEWEST_FEATURES else ():
        if (forms := set(map(type, batch.values()))) == {form}:
            alike, others = batch, {}
        elif form in forms:
            alike = {name: x for name, x in batch.items() if type(x) is form}
            others = {name: x for name, x in batch.items() if name not in alike}
        else:
            continue
        join = _join_ragged if form is Ragged else _join_ids
        if len(alike) >= FEWEST_FEATURES and (bags := join(list(alike.values()), arrays)):
            batch = {tuple(alike): bags} | others
    return batch


def _join_ids(features: list[Any], arrays: Arrays) -> Bags | None:
    ids, counts = _concatenated(features, arrays, INDICES)
    return Bags(counts[0], ids, None, None) if ids is not None and len(set(counts)) == 1 else None


def _join_ragged(features: list[Ragged], arrays: Arrays) -> Bags | None:
    all_ids, all_offsets, all_weights = zip(*map(_ARRAYS, features), strict=True)
    (ids, counts), (own, sizes) = _concatenated(all_ids, arrays, INDICES), _concatenated(all_offsets, arrays, INDICES)
    if ids is None or own is None or not len(own) or len(set(sizes)) > 1:
        return None
    weights, weight_counts = _concatenated(all_weights, arrays, {float32})
    if weight_counts != counts if weights is not None else set(map(type, all_weights)) != {type(None)}:
        return None
    own = own.reshape(len(features), -1)
    if any(own[:, 0].tolist()) or own[:, -1].tolist() != counts:
        return None
    offsets, lengths = np.zeros(own.size - len(own) + 1, int64), own[:, -1:]
    np.add(own[:, 1:], lengths.cumsum(0, int64) - lengths, out=offsets[1:].reshape(len(own), sizes[0] - 1))
    return Bags(sizes[0] - 1, ids, offsets, weights)


def _concatenated(vectors: Sequence[Any], arrays: Arrays, allowed: Collection[DType]) -> tuple[Any, list[int]]:
    """Return the vectors as one, or None if they are not alike and short, and their lengths."""
    if set(map(type, vectors)) != {arrays.kind}:
        return None, []
    sizes = list(map(arrays.size, vectors))
    if (
        sum(sizes) > (MOST_IDS + 1) * len(sizes)
        or len(set(map(_DTYPE, vectors))) > 1
        or set(map(_NDIM, vectors)) != {1}
    ):
        return None, sizes
    whole = arrays.concatenate(vectors)
    return whole if whole is not None and whole.dtype in allowed else None, sizes
