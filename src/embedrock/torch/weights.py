"""Gradients of per-id weights. The rows are fetched one by one and combined again in torch, which differentiates it."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from embedrock.embedding.batch import Activations, AnyBatch, Batch, Ragged
from embedrock.torch.recorder import TorchRecorder


def learned(batch: AnyBatch) -> list[str]:
    """Return the features whose weights need a gradient."""
    if isinstance(batch, Batch):
        return list(batch.keys) if getattr(batch.weights, "requires_grad", False) else []
    return [name for name, x in batch.items() if isinstance(x, Ragged) and getattr(x.weights, "requires_grad", False)]


def weight_gradient_terms(
    recorder: TorchRecorder, features: Mapping[str, Ragged], device: torch.device
) -> dict[str, torch.Tensor]:
    """Return zeros to add to each feature's activations, through which autograd reaches the feature's weights.

    The ids must be checked already. No shape here depends on the ids' values, so nothing waits for a GPU.
    """
    ids, valid = {name: _integers(bags.values, device) for name, bags in features.items()}, {}
    for name, own in ids.items():
        feature = recorder.engine.features[name]
        if feature.invalid_ids == "drop" and feature.table.keys is None:
            valid[name] = (own >= 0) & (own < feature.table.vocabulary_size)
            ids[name] = own.where(valid[name], 0)  # or they would be counted as dropped twice

    # One lookup for all features, with a bag for each id, and empty ones to make their numbers equal.
    bounds = torch.arange(max(map(len, ids.values())) + 1, device=device)
    one_by_one = {name: Ragged(own, bounds.clamp(max=len(own))) for name, own in ids.items()}
    _, prepared = recorder.read(one_by_one, record=False)
    with recorder.engine.state.backend.without_verdicts():
        found = Activations(recorder.tensor(prepared), prepared.arrangement.spans)
    zeros = {}
    with torch.autocast(device.type, enabled=False):
        for name, bags in features.items():
            rows = found[name][: len(ids[name])]
            weights = cast(torch.Tensor, bags.weights).to(device, torch.float32)
            if name in valid:
                rows, weights = rows.where(valid[name][:, None], 0), weights.where(valid[name], 0)
            offsets = bounds[: len(rows) + 1] if bags.offsets is None else _integers(bags.offsets, device)
            combined = _combine(rows, offsets, weights, recorder.engine.features[name].table.combiner)
            zeros[name] = combined - combined.detach()
    return zeros


def _integers(x: Any, device: torch.device) -> torch.Tensor:
    """Copy integers to the device. Autograd keeps the offsets, and the caller may refill them before the backward."""
    tensor = x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x, np.int64))
    return tensor.to(device, torch.int64, copy=True)


def _combine(rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, combiner: str) -> torch.Tensor:
    sums = _bag_sums(rows, offsets, weights)
    if combiner == "sum":
        return sums
    totals = _bag_sums(rows.new_ones(len(rows), 1), offsets, weights if combiner == "mean" else weights * weights)
    divisors = totals.where(totals != 0, 1)  # before the root, whose slope at 0 is infinite
    return (sums / (divisors if combiner == "mean" else divisors.sqrt())).where(totals != 0, 0)


def _bag_sums(rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    numbers = torch.arange(len(rows), device=rows.device)
    return embedding_bag(numbers, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
