"""Torch's forms of a batch, as the engine's."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from embedrock.embedding.batch import AnyBatch, Batch, Ragged
from embedrock.embedding.inputs import read_batch
from embedrock.errors import InvalidArgumentError


def recognize(batch: Any, features: Collection[str]) -> AnyBatch:
    """TorchRec's jagged tensors, known by their methods, as a Batch or Ragged of the same tensors."""
    if isinstance(batch, Mapping):
        return {name: Ragged(*_jagged(x)) if hasattr(x, "weights_or_none") else x for name, x in batch.items()}
    if not (hasattr(batch, "weights_or_none") and hasattr(batch, "keys")):
        return batch  # type: ignore[no-any-return]
    if getattr(batch, "variable_stride_per_key", bool)():
        raise InvalidArgumentError("This KeyedJaggedTensor's keys differ in batch size. Look up each size on its own.")
    packed = Batch(tuple(batch.keys()), *_jagged(batch))
    known = [key for key in packed.keys if key in features]
    # In TorchRec one KeyedJaggedTensor feeds several modules, and each takes its own keys.
    return select(packed, known) if 0 < len(known) < len(packed.keys) else packed


def to_numpy(batch: AnyBatch, *, copy: bool) -> AnyBatch:
    """With `copy`, the result stays as it is if the caller refills its buffers. The engine judges what is odd."""
    return converted(batch, _array, copy)


def converted(batch: AnyBatch, convert: Callable[[Any, bool], Any], copy: bool) -> AnyBatch:
    """With `convert(x, copy)` in place of each of its arrays."""
    if isinstance(batch, Batch):
        return Batch(
            batch.keys, convert(batch.values, copy), convert(batch.offsets, copy), convert(_wide(batch.weights), copy)
        )
    if not isinstance(batch, Mapping):
        return batch
    return {
        name: Ragged(convert(x.values, copy), convert(x.offsets, copy), convert(_wide(x.weights), copy))
        if isinstance(x, Ragged)
        else convert(x, copy)
        for name, x in batch.items()
    }


def select(batch: AnyBatch, names: Collection[str]) -> dict[str, Any]:
    """Some of a batch's features, as views of its arrays or tensors."""
    if not isinstance(batch, Batch):
        return {name: batch[name] for name in names}
    ((size, _, offsets, _),) = read_batch(to_numpy(batch, copy=False)).parts
    features = {}
    for position, name in enumerate(batch.keys):
        if name in names:
            first, last = position * size, (position + 1) * size
            own = np.arange(first, last + 1) if offsets is None else offsets[first : last + 1]
            ids = slice(int(own[0]), int(own[-1]))
            weights = None if batch.weights is None else batch.weights[ids]
            features[name] = Ragged(batch.values[ids], own - own[0], weights)
    return features


def _jagged(x: Any) -> tuple[Any, Any, Any]:
    return x.values(), x.offsets(), x.weights_or_none()


def _array(x: Any, copy: bool) -> Any:
    if isinstance(x, torch.Tensor):
        try:
            x = (x.cpu() if x.is_cuda else x).numpy()
        except (TypeError, RuntimeError):
            return x
    return x.copy() if copy and isinstance(x, np.ndarray | list) else x


def _wide(x: Any) -> Any:
    """Under autocast, weights that a layer computes have 16 bits."""
    return x.detach().float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
