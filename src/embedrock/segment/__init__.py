"""Sparse segment reductions and their gradients, on the kernels of the embedding lookup and update."""

from embedrock.segment.functions import (
    sparse_segment_mean,
    sparse_segment_mean_grad,
    sparse_segment_sqrt_n,
    sparse_segment_sqrt_n_grad,
    sparse_segment_sum,
    sparse_segment_sum_grad,
)

__all__ = [
    "sparse_segment_mean",
    "sparse_segment_mean_grad",
    "sparse_segment_sqrt_n",
    "sparse_segment_sqrt_n_grad",
    "sparse_segment_sum",
    "sparse_segment_sum_grad",
]
