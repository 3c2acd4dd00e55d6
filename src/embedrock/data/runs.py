"""Reorders the rows of columns, and of ragged data: runs of values end to end, beside the length of each run."""

from collections.abc import Sequence

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.lanes import gather
from embedrock.dtypes import DType, int32


def take_runs(values: np.ndarray, lengths: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return the runs of the int32 `values` at the positions `runs`, end to end."""
    bounds = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
    return take_spans(values, bounds[runs], bounds[runs + 1])


def take_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    values = np.ascontiguousarray(values, np.int32)
    if (out := np.empty((stops - starts).sum(), np.int32)).size:
        _copy_runs().call(*map(address_of, (values, starts, stops, out)), len(starts))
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


def gather_rows(columns: Sequence[np.ndarray], rows: np.ndarray, dtype: DType) -> np.ndarray:
    """Return the matrix of some `rows` of these contiguous columns, whose elements are as wide as `dtype`."""
    out, addresses = np.empty((len(rows), len(columns)), dtype), np.array([*map(address_of, columns)], np.int64)
    _gather_rows(dtype=dtype).call(*map(address_of, (addresses, rows, out)), *out.shape)
    return out


@kernel
def _gather_rows(k: Kernel, columns: Expr, rows: Expr, out: Expr, count: Expr, width: Expr, *, dtype: DType) -> None:
    with k.loop(0, count) as i:
        offset, target = dtype.itemsize * Array(k, rows)[i], Array(k, out, dtype) + i * width
        for strip, mask in k.strips(0, width, k.target.vector_bytes // dtype.itemsize):
            starts = Array(k, columns).load(strip, mask)
            starts = starts if mask is None else mask.where(starts, Array(k, columns)[0])
            target.store(strip, gather(starts + offset, dtype), mask)
