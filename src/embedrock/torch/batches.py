"""Torch's forms of a batch, as the engine's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer
from embedrock.embedding.batch import AnyBatch, Batch, Ragged
from embedrock.embedding.inputs import owner, wrong_ends
from embedrock.errors import InvalidArgumentError


def is_keyed_jagged(batch: Any) -> bool:
    return not isinstance(batch, Mapping) and hasattr(batch, "weights_or_none") and hasattr(batch, "keys")


def recognize(batch: Any) -> AnyBatch:
    """TorchRec's jagged tensors, known by their methods, as a Batch or Ragged of the same tensors."""
    if isinstance(batch, Mapping):
        return {name: Ragged(*_jagged(x)) if hasattr(x, "weights_or_none") else x for name, x in batch.items()}
    if not is_keyed_jagged(batch):
        return batch  # type: ignore[no-any-return]
    if getattr(batch, "variable_stride_per_key", bool)():
        raise InvalidArgumentError("This KeyedJaggedTensor's keys differ in batch size. Look up each size on its own.")
    return Batch(tuple(batch.keys()), *_jagged(batch))


def converted(batch: AnyBatch, convert: Callable[[Any, bool], Any], copy: bool) -> AnyBatch:
    """With `convert(x, copy)` in place of each of its arrays. The engine judges what is odd."""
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


def edges_of(bags: Bags, features: int) -> Buffer:
    """Where among a Batch's ids each feature starts, and where the last ends."""
    return bags.offsets[:: bags.size] if bags.offsets is not None and bags.size else np.arange(features + 1) * bags.size


def cut(batch: Batch, bags: Bags, names: Collection[str], edges: Sequence[int]) -> dict[str, Any]:
    """Some features of a Batch that reads as `bags`, as views of its own values and weights."""
    if edges[0] != 0 or edges[-1] != len(bags.ids):  # on a device, nothing has looked yet
        raise InvalidArgumentError(f"{owner(None)}: {wrong_ends(np.array(edges), len(bags.ids))}")
    if sorted(edges) != list(edges):
        raise InvalidArgumentError(f"{owner(None)}: offsets must never decrease, but its keys start at {edges[:-1]}.")
    offsets, features = bags.offsets.tensor if isinstance(bags.offsets, DeviceArray) else bags.offsets, {}
    for position, name in enumerate(batch.keys):
        if name in names:
            ids = slice(*edges[position : position + 2])
            own = None if offsets is None else offsets[position * bags.size :][: bags.size + 1] - ids.start
            features[name] = Ragged(batch.values[ids], own, None if batch.weights is None else batch.weights[ids])
    return features


def as_array(x: Any, copy: bool) -> Any:
    if isinstance(x, torch.Tensor):
        try:
            x = (x.cpu() if x.is_cuda else x).numpy()
        except (TypeError, RuntimeError):
            return x
    return x.copy() if copy and isinstance(x, np.ndarray | list) else x


def _jagged(x: Any) -> tuple[Any, Any, Any]:
    return x.values(), x.offsets(), x.weights_or_none()


def _wide(x: Any) -> Any:
    """Under autocast, weights that a layer computes have 16 bits."""
    return x.detach().float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
