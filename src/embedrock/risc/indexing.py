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
    """Trace `x[index]`, for integers, slices, None and `...` as in NumPy, or one array of indices among slices."""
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
    """Gather the elements at `indices` along `axis`, or from the flattened array. A negative index is an error.

    The first `batch_dims` axes of `x` and `indices` are paired instead of being crossed.

    Args:
        x: An array of any dtype.
        indices: int32 or int64 positions, of any shape.
        axis: The axis to index, or None to flatten `x` first.
        batch_dims: How many leading axes `x` and `indices` share.
    Returns:
        An array of shape `x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1:]`.
    Raises:
        InvalidArgumentError: An index or the axis is out of range.
    Example:
        >>> er.risc.take([[1, 2], [3, 4]], [1, 1, 0], axis=1)
        array([[2, 2, 1],
               [4, 4, 3]])
        >>> er.risc.take([[1, 2], [3, 4]], [1, 0], axis=1, batch_dims=1)
        array([2, 3])
    """
    x, axis = _along("take", x, axis)
    op, indices = Gather(axis, integer("take: batch_dims", batch_dims)), index_tensor("indices", indices)
    result = op(x, indices)
    if isinstance(result, Value) and not isinstance(indices, Value):  # fail now, not when the program runs
        check_indices(indices, x.shape[op.axis])
    return result


def scatter(indices: Tensor, updates: Tensor, shape: Ints) -> Tensor:
    """Add each `updates[i]` to an array of zeros, at the coordinates `indices[i, :]`. Repeated coordinates add up.

    Args:
        indices: int32 or int64, `[..., depth]`: coordinates on the first `depth` axes of the result.
        updates: An array of shape `indices.shape[:-1] + shape[depth:]`.
        shape: The result's shape, a constant.
    Returns:
        An array of that shape, in the dtype of `updates`.
    Raises:
        InvalidArgumentError: A coordinate is out of range, or the shapes do not match.
    Example:
        >>> er.risc.scatter([[0], [2], [0]], [1.0, 2.0, 4.0], [4])
        array([5., 0., 2., 0.])
    """
    indices, updates, sizes = index_tensor("indices", indices), as_tensor(updates), dimensions("scatter: shape", shape)
    if indices.ndim < 2 or not 1 <= (depth := indices.shape[-1]) <= len(sizes):
        raise InvalidArgumentError(
            f"scatter: indices must hold lists of 1 to {len(sizes)} coordinates, but are {TensorType.of(indices)}."
        )
    TensorType(updates.dtype, sizes).check_fits(f"scatter: shape = {list(sizes)}")
    rows = Scatter((math.prod(sizes[:depth]), *sizes[depth:]), Gather(axis=0))
    return Reshape(sizes)(rows(updates, FlatIndex(sizes[:depth])(indices)))


def sort(x: Tensor, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Sort along an axis. The sort is stable, and NaN is larger than infinity.

    Args:
        x: An array.
        axis: The axis to sort along.
        descending: Whether the largest element comes first.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: The axis is out of range, or `x` is bool or complex.
    Example:
        >>> er.risc.sort([2.0, np.nan, 1.0])
        array([ 1.,  2., nan])
    """
    if descending:
        return flip(sort(flip(x, axis), axis), axis)
    return swapaxes(Sort()(swapaxes(x, axis, -1)), axis, -1)


def argsort(x: Tensor, axis: int = -1) -> Tensor:
    """Find the int64 positions that `sort` takes its elements from.

    Args:
        x: An array.
        axis: The axis to sort along.
    Returns:
        Positions along `axis`, in the shape of `x`.
    Raises:
        InvalidArgumentError: The axis is out of range, or `x` is bool or complex.
    Example:
        >>> er.risc.argsort([30, 10, 20])
        array([1, 2, 0])
    """
    return swapaxes(ArgSort()(swapaxes(x, axis, -1)), axis, -1)


def argmax(x: Tensor, axis: int | None = None) -> Tensor:
    """Find the position of the first largest element along an axis.

    Args:
        x: An array.
        axis: The axis to search, or None for the flattened array.
    Returns:
        int64 positions, in the shape of `x` without that axis.
    Raises:
        InvalidArgumentError: The axis is out of range or empty.
    Example:
        >>> er.risc.argmax([[1, 9, 9], [7, 2, 3]], axis=1)
        array([1, 0])
    """
    return _extreme("argmax", x, axis)


def argmin(x: Tensor, axis: int | None = None) -> Tensor:
    """Find the position of the first smallest element along an axis.

    Args:
        x: An array.
        axis: The axis to search, or None for the flattened array.
    Returns:
        int64 positions, in the shape of `x` without that axis.
    Raises:
        InvalidArgumentError: The axis is out of range or empty.
    Example:
        >>> er.risc.argmin([[1, 9, 9], [7, 2, 3]], axis=1)
        array([0, 1])
    """
    return _extreme("argmin", x, axis)


def _extreme(kind: Literal["argmax", "argmin"], x: Tensor, axis: int | None) -> Tensor:
    x, axis = _along(kind, x, axis)
    return ArgExtreme(kind, axis)(x)


def _along(name: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Return `x` and its normalized axis, or for None the flattened `x` and axis 0."""
    x = as_tensor(x)
    return (reshape(x, -1), 0) if axis is None else (x, normalize_axis(name, axis, x.ndim))
