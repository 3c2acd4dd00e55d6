"""Functions that choose elements by position, and that find positions."""

import math
from typing import Any, Literal

import numpy as np

from embedrock.errors import InvalidArgumentError
from embedrock.risc.checks import index_tensor
from embedrock.risc.graph import Tensor, TensorType, Value, as_tensor
from embedrock.risc.ops.indexing import ArgExtreme, ArgSort, FlatIndex, Gather, Scatter, Sort, check_indices
from embedrock.risc.ops.layout import Slice
from embedrock.risc.ops.structure import Reshape
from embedrock.risc.shapes import flip, reshape, swapaxes
from embedrock.risc.static import Ints, dimensions, integer, normalize_axis


def subscript(x: Value, index: Any) -> Value:
    """`x[index]`: integers, slices, None and `...` as in NumPy, or one array of indices among slices."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, entry in enumerate(entries) if entry is ...]
    unnamed = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if unnamed < 0 or len(ellipses) > 1:
        raise InvalidArgumentError(f"The index {index!r} has too many entries for {x.type}.")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * unnamed

    region: list[range] = []
    shape: list[int] = []
    arrays: list[tuple[Tensor, int]] = []
    for entry in entries:
        if entry is None:
            shape.append(1)
            continue
        if isinstance(entry, Value | list | tuple) or np.ndim(entry):
            arrays.append((entry, len(shape)))
            entry = slice(None)
        region.append(_positions(entry, x.shape[len(region)]))
        shape += [len(region[-1])] if isinstance(entry, slice) else []
    if arrays and sum(entry is not None and not isinstance(entry, slice) for entry in entries) > 1:
        raise InvalidArgumentError("An array of indices goes only with slices. Index one axis at a time.")
    result: Value = Reshape(tuple(shape))(Slice(tuple(region))(x))
    return take(result, *arrays[0]) if arrays else result


def _positions(entry: Any, size: int) -> range:
    if isinstance(entry, slice):
        bounds = [None if n is None else integer("A slice's bound", n) for n in (entry.start, entry.stop, entry.step)]
        if bounds[2] == 0:
            raise InvalidArgumentError("A slice's step cannot be zero.")
        return range(size)[slice(*bounds)]
    position = integer("An index", entry)
    if not -size <= position < size:
        raise InvalidArgumentError(f"The index {position} is not in [{-size}, {size}).")
    return range(position % size, position % size + 1)


def take(x: Tensor, indices: Tensor, axis: int | None = None, *, batch_dims: int = 0) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened array. A negative index is an error.

    The first `batch_dims` axes of `x` and `indices` are paired instead of being crossed.
    """
    x, axis = _along("take", x, axis)
    op, indices = Gather(axis, integer("take: batch_dims", batch_dims)), index_tensor("indices", indices)
    result = op(x, indices)
    if isinstance(result, Value) and not isinstance(indices, Value):  # fail now, not when the program runs
        check_indices(indices, x.shape[op.axis])
    return result


def scatter(indices: Tensor, updates: Tensor, shape: Ints) -> Tensor:
    """Zeros of `shape`, with `updates[i]` added at the coordinates `indices[i, :]`. Repeated coordinates add up."""
    indices, updates, sizes = index_tensor("indices", indices), as_tensor(updates), dimensions("scatter: shape", shape)
    if indices.ndim < 2 or not 1 <= (depth := indices.shape[-1]) <= len(sizes):
        raise InvalidArgumentError(
            f"scatter: indices must hold lists of 1 to {len(sizes)} coordinates, but are {TensorType.of(indices)}."
        )
    TensorType(updates.dtype, sizes).check_fits(f"scatter: shape = {list(sizes)}")
    rows = Scatter((math.prod(sizes[:depth]), *sizes[depth:]), Gather(axis=0))
    return Reshape(sizes)(rows(updates, FlatIndex(sizes[:depth])(indices)))


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """A stable sort, in which NaN is larger than infinity."""
    if descending:
        return flip(sort(flip(x, axis), axis), axis)
    return swapaxes(Sort()(swapaxes(x, axis, -1)), axis, -1)


def argsort(x: Tensor, axis: int = -1) -> Tensor:
    """The int64 positions that `sort` takes its elements from."""
    return swapaxes(ArgSort()(swapaxes(x, axis, -1)), axis, -1)


def argmax(x: Tensor, axis: int | None = None) -> Tensor:
    return _extreme("argmax", x, axis)


def argmin(x: Tensor, axis: int | None = None) -> Tensor:
    return _extreme("argmin", x, axis)


def _extreme(kind: Literal["argmax", "argmin"], x: Tensor, axis: int | None) -> Tensor:
    x, axis = _along(kind, x, axis)
    return ArgExtreme(kind, axis)(x)


def _along(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` and the axis meant. None means the only axis of the flattened array."""
    x = as_tensor(x)
    return (reshape(x, -1), 0) if axis is None else (x, normalize_axis(name, axis, x.ndim))
