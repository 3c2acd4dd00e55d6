"""Reorders ragged data, which is stored as runs of values end to end, beside the length of each run."""

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.dtypes import int32


def take_runs(values: np.ndarray, lengths: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return the runs of the int32 `values` at the positions `runs`, end to end."""
    bounds = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
    values, starts, stops = np.ascontiguousarray(values, np.int32), bounds[runs], bounds[runs + 1]
    if (out := np.empty((stops - starts).sum(), np.int32)).size:
        _copy_runs().call(*map(address_of, (values, starts, stops, out)), len(runs))
    return out


@kernel
def _copy_runs(k: Kernel, values: Expr, starts: Expr, stops: Expr, out: Expr, count: Expr) -> None:
    written = k.variable(0)
    with k.loop(0, count) as run:
        start, stop = Array(k, starts)[run], Array(k, stops)[run]
        target = Array(k, out, int32) + (written.value - start)
        for strip, mask in k.strips(start, stop, k.target.vector_bytes // 4):
            target.store(strip, Array(k, values, int32).load(strip, mask), mask)
        written.value += stop - start


def transpose_runs(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Reorder runs that follow the matrix `lengths` row by row, so that they follow it column by column."""
    return take_runs(values, lengths.ravel(), np.arange(lengths.size).reshape(lengths.shape).T.ravel())
