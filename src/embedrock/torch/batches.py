"""Converts TorchRec's jagged tensors to batches, and cuts features out of a batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags
from embedrock.embedding.batch import AnyBatch, Batch, Ragged
from embedrock.embedding.inputs import owner, wrong_ends
from embedrock.errors import InvalidArgumentError


class KeyedJagged(Batch):
    """A KeyedJaggedTensor's arrays. In TorchRec one feeds several modules, and each takes its own keys."""


def recognize(batch: Any) -> AnyBatch:
    """Wrap TorchRec's jagged tensors in a Batch or Ragged. They are known by their methods, so TorchRec is optional."""
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping):
        if not torch.compiler.is_compiling() and set(map(type, batch.values())) <= {Ragged, torch.Tensor}:
            return batch
        return {name: Ragged(*_jagged(x)) if hasattr(x, "weights_or_none") else x for name, x in batch.items()}
    if not (hasattr(batch, "weights_or_none") and hasattr(batch, "keys")):
        return batch  # type: ignore[no-any-return]
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        raise InvalidArgumentError("This KeyedJaggedTensor's keys differ in batch size. Look up each size on its own.")
    return KeyedJagged(tuple(batch.keys()), *_jagged(batch))


def learned_weights(batch: Any) -> dict[str | None, Any]:
    """Return the weights that need a gradient: by feature, or under None for a Batch."""
    if isinstance(batch, Batch):
        return {None: batch.weights} if getattr(batch.weights, "requires_grad", False) else {}
    return {
        name: weights
        for name, x in (batch.items() if isinstance(batch, Mapping) else ())
        if (weights := getattr(x, "weights", None)) is not None and getattr(weights, "requires_grad", False)
    }


def cut(batch: Batch, bags: Bags, names: Collection[str], edges: Sequence[int]) -> dict[str, Any]:
    """Return some features of a Batch as views of its own values and weights. `bags` is the Batch as it was read."""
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


def _jagged(x: Any) -> tuple[Any, Any, Any]:
    return x.values(), x.offsets(), x.weights_or_none()
