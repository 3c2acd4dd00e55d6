"""Parts of a lookup in torch's own ops. No shape depends on the values of the ids, so nothing waits for a GPU."""

import torch
from torch.nn.functional import embedding_bag

from embedrock.embedding.config import FeatureConfig


def in_table(feature: FeatureConfig, ids: torch.Tensor) -> torch.Tensor:
    return (ids >= 0) & (ids < feature.table.vocabulary_size)


def used(feature: FeatureConfig, ids: torch.Tensor) -> torch.Tensor | None:
    """Return which ids are not left out of their bags, or None if the feature leaves none out."""
    mask = None if feature.invalid_ids == "raise" else in_table(feature, ids)
    if feature.padding_id is None:
        return mask
    return ids != feature.padding_id if mask is None else mask & (ids != feature.padding_id)


def bag_sums(rows: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return embedding_bag(ids, rows, offsets[:-1], mode="sum", per_sample_weights=weights)


def totals(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Sum a number for each id over each bag, in the order in which the kernels do."""
    return bag_sums(values.new_ones(1, 1), torch.zeros_like(values, dtype=torch.int64), offsets, values)[:, 0]


def divisors(weights: torch.Tensor, offsets: torch.Tensor, combiner: str) -> torch.Tensor:
    return totals(weights, offsets) if combiner == "mean" else totals(weights * weights, offsets).sqrt()
