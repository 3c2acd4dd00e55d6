"""Gradients of per-id weights. The rows are fetched one by one and combined again in torch, which differentiates it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from embedrock.embedding.batch import AnyBatch, Batch, Ragged
from embedrock.torch import batches
from embedrock.torch.drivers import Driver


def learned(batch: AnyBatch) -> list[str]:
    """The features whose weights need a gradient."""
    if isinstance(batch, Batch):
        return list(batch.keys) if getattr(batch.weights, "requires_grad", False) else []
    return [name for name, x in batch.items() if isinstance(x, Ragged) and getattr(x.weights, "requires_grad", False)]


def carriers(driver: Driver, batch: AnyBatch, names: list[str], device: torch.device) -> Mapping[str, torch.Tensor]:
    """For each of these features, zeros that depend on its weights as its activations do."""
    features, valid = batches.select(batch, names), {}
    on_host: Any = batches.to_numpy({name: Ragged(x.values, x.offsets) for name, x in features.items()}, copy=False)
    for name, bags in features.items():
        ids, offsets = np.asarray(on_host[name].values), np.asarray(on_host[name].offsets)
        table = driver.local.features[name].table
        kept = (ids >= 0) & (ids < table.vocabulary_size) | (table.keys is not None)
        valid[name] = ids[kept], np.append(0, np.cumsum(kept))[offsets], bags.weights[torch.from_numpy(kept)].float()

    # One lookup for all features, with a bag for each id, and empty ones to make their numbers equal.
    bounds = np.arange(max(len(ids) for ids, _, _ in valid.values()) + 1)
    singles = {name: Ragged(ids, np.minimum(bounds, len(ids))) for name, (ids, _, _) in valid.items()}
    rows, _, _ = driver.lookup(singles, keep=False)
    zeros = {}
    with torch.autocast(device.type, enabled=False):
        for name, (ids, offsets, weights) in valid.items():
            combiner = driver.local.features[name].table.combiner
            found, starts = (torch.as_tensor(x, device=device) for x in (rows[name][: len(ids)], offsets))
            combined = _combine(found, starts, weights.to(device), combiner)
            zeros[name] = combined - combined.detach()
    return zeros


def _combine(rows: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, combiner: str) -> torch.Tensor:
    bags = torch.repeat_interleave(offsets.diff())
    options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
    sums = torch.nn.functional.embedding_bag(torch.arange(len(rows), device=rows.device), rows, offsets, **options)  # type: ignore[arg-type]
    if combiner == "sum":
        return sums
    totals = weights.new_zeros(len(sums)).index_add(0, bags, weights if combiner == "mean" else weights * weights)
    divisors = torch.where(totals == 0, 1, totals)  # before the root, whose slope at 0 is infinite
    return sums / (divisors if combiner == "mean" else divisors.sqrt())[:, None] * (totals != 0)[:, None]
