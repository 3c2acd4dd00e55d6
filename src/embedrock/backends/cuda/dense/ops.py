"""The ops that arrange, reduce and multiply arrays, as torch calls. None of them waits for the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedrock.backends.cuda.dense.elementwise import cast, held_as, ordered, widened
from embedrock.risc.graph import Op, Value
from embedrock.risc.ops import elementwise, indexing, layout, linalg, structure, windows
from embedrock.risc.ops.bundles import Part


def _reduce(op: structure.Reduce, value: Value, x: Tensor) -> Tensor:
    if not op.axes:  # torch would reduce all axes
        return x
    if op.kind == "sum":
        return widened(x).sum(op.axes).to(x.dtype)
    return ordered(getattr(ordered(x, value.dtype), f"a{op.kind}")(op.axes), value.dtype)


def _ascending(region: layout.Region) -> tuple[tuple[slice, ...], list[int]]:
    """Return forward slices for a region, and the axes to flip, because torch's slices cannot step backward."""
    forward = (r if r.step > 0 else r[::-1] for r in region)
    slices = tuple(slice(r.start, r.stop, r.step) if r else slice(0) for r in forward)
    return slices, [axis for axis, r in enumerate(region) if r.step < 0]


def _slice(op: layout.Slice, value: Value, x: Tensor) -> Tensor:
    slices, flipped = _ascending(op.region)
    return x[slices].flip(flipped) if flipped else x[slices]


def _pad(op: layout.Pad, value: Value, x: Tensor, fill: Tensor) -> Tensor:
    slices, flipped = _ascending(op.region)
    result = fill.expand(op.shape).clone(memory_format=torch.contiguous_format)
    result[slices] = x.flip(flipped) if flipped else x
    return result


def _bitcast(op: layout.Bitcast, value: Value, x: Tensor) -> Tensor:
    flat = x.new_empty(x.numel())  # a copy, since a view as a wider dtype must be aligned for it
    flat.view(x.shape).copy_(x)
    return flat.view(held_as(op.dtype)).reshape(value.shape)


def _rows(op: indexing.Gather, shape: tuple[int, ...], indices: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """Compute `Gather.row_numbers` on the device, and return them with the shape of the matrix that they index."""
    batches, outer = math.prod(shape[: op.batch_dims]), math.prod(shape[: op.axis])
    starts = torch.arange(outer, device=indices.device).reshape(batches, -1, 1) * shape[op.axis]
    rows = starts + indices.long().clamp(0, shape[op.axis] - 1).reshape(batches, 1, -1)  # a bad index raises later
    return rows.flatten(), (outer * shape[op.axis], math.prod(shape[op.axis + 1 :]))


def _gather(op: indexing.Gather, value: Value, x: Tensor, indices: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(value.shape)
    rows, matrix = _rows(op, tuple(x.shape), indices)
    return x.reshape(matrix).index_select(0, rows).reshape(value.shape)


def _scatter(op: indexing.Scatter, value: Value, updates: Tensor, indices: Tensor) -> Tensor:
    if updates.numel() == 0:
        return updates.new_zeros(op.shape)
    rows, matrix = _rows(op.gather, op.shape, indices)
    terms = widened(updates).reshape(len(rows), -1)
    # Avoid index_add_, whose atomic additions come in no fixed order.
    return terms.new_zeros(matrix).index_put_((rows,), terms, accumulate=True).to(updates.dtype).reshape(op.shape)


def _flat_index(op: indexing.FlatIndex, value: Value, indices: Tensor) -> Tensor:
    result = indices.new_zeros(value.shape, dtype=torch.int64)
    for size, coordinate in zip(op.shape, indices.unbind(-1), strict=True):
        result = result * size + coordinate
    return result


def _sort(value: Value, x: Tensor) -> Any:
    if x.is_floating_point():  # a GPU sorts by bits, which would put a negative NaN first
        x = x.masked_fill(x.isnan(), math.nan)
    return ordered(x, value.operands[0].dtype).sort(stable=True)


def _matmul(op: linalg.Matmul, value: Value, a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a @ b
    total, step = a.new_zeros(value.shape), max(2**24 // value.size, 1)  # cuBLAS has no products of integers
    for k in range(0, a.shape[-1], step):
        total += (a[..., k : k + step, None] * b[..., None, k : k + step, :]).sum(-2, dtype=a.dtype)
    return total


def _cholesky(op: linalg.Cholesky, value: Value, a: Tensor) -> Tensor:
    factors, info = torch.linalg.cholesky_ex(a.tril() + a.tril(-1).mT)
    failed = (info != 0) | factors.isnan().flatten(-2).any(-1)
    result: Tensor = factors.masked_fill(failed[..., None, None], math.nan).tril()
    return result


def _patches(window: windows.Window, image: Tensor) -> Tensor:
    """View the image as patches, as `Window.view` does."""
    view = image.unfold(1, window.extent[0], window.strides[0]).unfold(2, window.extent[1], window.strides[1])
    return view[..., :: window.dilations[0], :: window.dilations[1]].movedim(3, -1)


def _fold(op: windows.Fold, value: Value, patches: Tensor) -> Tensor:
    image = patches.new_zeros(op.shape)
    target = _patches(op.window, image)
    for row, column in np.ndindex(op.window.size):  # for a fixed offset in the window, no cells overlap
        target[:, :, :, row, column] += patches[:, :, :, row, column]
    return image


def _conv(op: windows.Conv, value: Value, x: Tensor, filters: Tensor) -> Tensor:
    """Convolve with a matrix product for each offset in the window. cuDNN would by default round operands to TF32."""
    patches, result = _patches(op.window, x), x.new_zeros(value.shape)
    for row, column in np.ndindex(op.window.size):
        result += patches[:, :, :, row, column] @ filters[row, column]
    return result


def _pool(op: windows.Pool, value: Value, x: Tensor) -> Tensor:
    patches = _patches(op.window, x)
    return patches.sum((3, 4), dtype=x.dtype) if op.kind == "sum" else patches.amax((3, 4))


LOWERINGS: dict[type[Op], Callable[..., Tensor]] = {
    Part: lambda op, value, bundle: bundle[op.number],
    elementwise.Select: lambda op, value, condition, a, b: torch.where(condition, a, b),
    elementwise.Cast: lambda op, value, x: cast(x, value.operands[0].dtype, op.dtype),
    structure.Reshape: lambda op, value, x: x.reshape(op.shape),
    structure.Broadcast: lambda op, value, x: x.expand(op.shape),
    structure.Reduce: _reduce,
    layout.Identity: lambda op, value, x: x,
    layout.StopGradient: lambda op, value, x: x,
    layout.Transpose: lambda op, value, x: x.permute(op.perm),
    layout.Slice: _slice,
    layout.Pad: _pad,
    layout.Concat: lambda op, value, *parts: torch.cat(parts, op.axis),
    layout.Bitcast: _bitcast,
    indexing.Gather: _gather,
    indexing.Scatter: _scatter,
    indexing.FlatIndex: _flat_index,
    indexing.Sort: lambda op, value, x: ordered(_sort(value, x).values, value.dtype),
    indexing.ArgSort: lambda op, value, x: _sort(value, x).indices,
    indexing.ArgExtreme: lambda op, value, x: getattr(ordered(x, value.operands[0].dtype), op.kind)(op.axis),
    linalg.Matmul: _matmul,
    linalg.Cholesky: _cholesky,
    linalg.TriangularSolve: lambda op, value, a, b: torch.linalg.solve_triangular(a, b, upper=not op.lower),
    linalg.Fft: lambda op, value, x: torch.fft.ifft(x, norm="forward") if op.adjoint else torch.fft.fft(x),
    linalg.Imag: lambda op, value, x: x.imag,
    windows.Patches: lambda op, value, x: _patches(op.window, x),
    windows.Fold: _fold,
    windows.Conv: _conv,
    windows.Pool: _pool,
}
"""Each function takes the op, its result's `Value` and the operands. It is never called for an empty result."""


def index_bound(op: Op, value: Value) -> int | tuple[int, ...] | None:
    """Return the bound on the indices in the op's last operand, or None if the op takes no indices."""
    match op:
        case indexing.Gather():
            return value.operands[0].shape[op.axis]
        case indexing.Scatter():
            return op.shape[op.gather.axis]
        case indexing.FlatIndex():
            return op.shape
    return None
