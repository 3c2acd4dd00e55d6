"""Functions that make, reshape, join and cut arrays."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Tensor, TensorType, Value, as_tensor
from embedrock.risc.ops.elementwise import Cast
from embedrock.risc.ops.layout import Bitcast, Concat, Pad, Slice, StopGradient, Transpose, filled, region_along
from embedrock.risc.ops.structure import Broadcast, Reshape
from embedrock.risc.promotion import promote
from embedrock.risc.static import (
    Axes,
    Ints,
    check_constant,
    dimensions,
    integers,
    normalize_axes,
    normalize_axis,
)


def zeros_like(x: Tensor) -> Tensor:
    """Make an array of zeros.

    Args:
        x: An array, of which only the shape and dtype are used.
    Returns:
        Zeros of that shape and dtype.
    Example:
        >>> er.risc.zeros_like([1.5, 2.5])
        array([0., 0.])
    """
    return filled(x.type, 0) if isinstance(x, Value) else np.zeros_like(as_tensor(x))


def ones_like(x: Tensor) -> Tensor:
    """Make an array of ones.

    Args:
        x: An array, of which only the shape and dtype are used.
    Returns:
        Ones of that shape and dtype.
    Example:
        >>> er.risc.ones_like([1.5, 2.5])
        array([1., 1.])
    """
    return filled(x.type, 1) if isinstance(x, Value) else np.ones_like(as_tensor(x))


def stop_gradient(x: Tensor) -> Tensor:
    """Make differentiation treat `x` as a constant.

    Args:
        x: An array.
    Returns:
        The same elements.
    Example:
        >>> er.grad(lambda x: x * er.risc.stop_gradient(x))(3.0)
        array(3.)
    """
    return StopGradient()(x)


def bitcast(x: Tensor, dtype: Any) -> Tensor:
    """Read the same bytes as another dtype. A narrower dtype adds a last axis, and a wider one consumes it.

    Args:
        x: An array that is not bool.
        dtype: The new dtype, which cannot be bool.
    Returns:
        An array of that dtype.
    Raises:
        InvalidArgumentError: A dtype is bool, or the last axis does not make exactly one wider element.
    Example:
        >>> er.risc.bitcast(np.float32([1.0]), "int32")
        array([1065353216], dtype=int32)
    """
    return Bitcast(dtypes.as_dtype(dtype))(x)


def broadcast_to(x: Tensor, shape: Ints) -> Tensor:
    """Repeat an array along new leading axes and along its axes of size 1.

    Args:
        x: An array.
        shape: The result's shape, a constant.
    Returns:
        An array of that shape. Unlike NumPy's, it is a writable copy.
    Raises:
        InvalidArgumentError: `x` does not broadcast to `shape`.
    Example:
        >>> er.risc.broadcast_to([1, 2], (2, 2))
        array([[1, 2],
               [1, 2]])
    """
    return Broadcast(dimensions("broadcast_to: shape", shape))(x)


def reshape(x: Tensor, shape: Ints) -> Tensor:
    """Give the same elements, in row-major order, another shape.

    Args:
        x: An array.
        shape: The new sizes, which are constants. One may be -1, to be worked out.
    Returns:
        An array of that shape.
    Raises:
        InvalidArgumentError: The number of elements differs.
    Example:
        >>> er.risc.reshape([1, 2, 3, 4], (2, -1))
        array([[1, 2],
               [3, 4]])
    """
    x, sizes = as_tensor(x), integers("reshape: shape", shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0 and x.size % known == 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    Reshape(sizes).infer(TensorType.of(x)).check_fits(f"reshape: shape = {list(sizes)}")
    return Reshape(sizes)(x)


def expand_dims(x: Tensor, axis: Ints) -> Tensor:
    """Insert axes of size 1.

    Args:
        x: An array.
        axis: The position of the new axis in the result, or several positions.
    Returns:
        The same elements, with the new axes.
    Raises:
        InvalidArgumentError: A position is out of range or repeated.
    Example:
        >>> er.risc.expand_dims([1, 2], 0)
        array([[1, 2]])
    """
    x = as_tensor(x)
    rank = x.ndim + len(integers("expand_dims: axis", axis))
    added, sizes = normalize_axes("expand_dims", axis, rank), iter(x.shape)
    return Reshape(tuple(1 if i in added else next(sizes) for i in range(rank)))(x)


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Remove axes of size 1.

    Args:
        x: An array.
        axis: An axis, several axes, or None for all that have size 1.
    Returns:
        The same elements, without those axes.
    Raises:
        InvalidArgumentError: A named axis does not have size 1.
    Example:
        >>> er.risc.squeeze([[1], [2]])
        array([1, 2])
    """
    x = as_tensor(x)
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    dropped = ones if axis is None else normalize_axes("squeeze", axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise InvalidArgumentError(f"squeeze: axes {list(dropped)} of {TensorType.of(x)} must all have size 1.")
    return Reshape(tuple(size for i, size in enumerate(x.shape) if i not in dropped))(x)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes.

    Args:
        x: An array.
        axes: For each axis of the result, the axis of `x` that it comes from. None reverses them.
    Returns:
        An array with its axes in that order.
    Raises:
        InvalidArgumentError: `axes` does not name each axis once.
    Example:
        >>> er.risc.transpose([[1, 2, 3]])
        array([[1],
               [2],
               [3]])
    """
    x = as_tensor(x)
    given = reversed(range(x.ndim)) if axes is None else integers("transpose: axes", axes)
    return Transpose(tuple(normalize_axis("transpose", axis, x.ndim) for axis in given))(x)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes.

    Args:
        x: An array.
        axis1, axis2: The axes to exchange.
    Returns:
        An array with those axes exchanged.
    Raises:
        InvalidArgumentError: An axis is out of range.
    Example:
        >>> er.risc.swapaxes(np.zeros((2, 3, 4)), 0, 2).shape
        (4, 3, 2)
    """
    x = as_tensor(x)
    first, second = (normalize_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return Transpose(tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))(x)


def matrix_transpose(x: Tensor) -> Tensor:
    """Exchange the last two axes.

    Args:
        x: Matrices, `[..., n, m]`.
    Returns:
        Their transposes, `[..., m, n]`.
    Raises:
        InvalidArgumentError: `x` has fewer than two axes.
    Example:
        >>> er.risc.matrix_transpose(np.zeros((2, 3, 4))).shape
        (2, 4, 3)
    """
    return swapaxes(x, -2, -1)


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along some axes.

    Args:
        x: An array.
        axis: An axis, several axes, or None for all.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: An axis is out of range or repeated.
    Example:
        >>> er.risc.flip([1, 2, 3])
        array([3, 2, 1])
    """
    x = as_tensor(x)
    flipped = normalize_axes("flip", axis, x.ndim)
    return Slice(tuple(range(size)[:: -1 if i in flipped else 1] for i, size in enumerate(x.shape)))(x)


def concatenate(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join arrays along an existing axis.

    Args:
        arrays: A list or tuple of arrays, which are promoted to one dtype.
        axis: The axis to join along.
    Returns:
        The joined array.
    Raises:
        InvalidArgumentError: The list is empty, or the shapes differ on another axis.
    Example:
        >>> er.risc.concatenate([[1, 2], [3]])
        array([1, 2, 3])
    """
    parts = _some_arrays("concatenate", arrays)
    return Concat(normalize_axis("concatenate", axis, parts[0].ndim))(*parts)


def stack(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join arrays along a new axis.

    Args:
        arrays: A list or tuple of arrays of one shape, which are promoted to one dtype.
        axis: The position of the new axis in the result.
    Returns:
        The stacked array.
    Raises:
        InvalidArgumentError: The list is empty, or the shapes differ.
    Example:
        >>> er.risc.stack([[1, 2], [3, 4]], axis=1)
        array([[1, 3],
               [2, 4]])
    """
    return concatenate([expand_dims(part, axis) for part in _some_arrays("stack", arrays)], axis)


def _some_arrays(name: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise InvalidArgumentError(f"{name}: expected a list of at least one array, but got {arrays!r}.")
    return promote(*arrays)


def split(x: Tensor, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cut an array into a number of equal parts, or before each of the positions listed.

    Args:
        x: An array.
        indices_or_sections: The number of parts, or a list of positions. It must be a constant.
        axis: The axis to cut.
    Returns:
        A list of the parts.
    Raises:
        InvalidArgumentError: The axis does not divide into that many equal parts.
    Example:
        >>> er.risc.split([1, 2, 3, 4], [1])
        [array([1]), array([2, 3, 4])]
    """
    x = as_tensor(x)
    axis = normalize_axis("split", axis, x.ndim)
    size = x.shape[axis]
    cuts = integers("split: indices_or_sections", indices_or_sections)
    if np.ndim(indices_or_sections) == 0:
        (count,) = cuts
        if count < 1 or size % count:
            raise InvalidArgumentError(f"split: axis {axis} of {TensorType.of(x)} does not make {count} equal parts.")
        cuts = tuple(size // count * part for part in range(1, count))
    parts = (range(size)[start:stop] for start, stop in itertools.pairwise((0, *cuts, size)))
    return [Slice(region_along(x.shape, axis, part))(x) for part in parts]


def tile(x: Tensor, reps: Ints) -> Tensor:
    """Repeat a whole array along each axis.

    Args:
        x: An array.
        reps: The number of copies along each of the last axes. Extra entries add leading axes.
    Returns:
        The tiled array.
    Raises:
        InvalidArgumentError: A count is negative.
    Example:
        >>> er.risc.tile([1, 2], 3)
        array([1, 2, 1, 2, 1, 2])
    """
    x, counts = as_tensor(x), dimensions("tile: reps", reps)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = reshape(x, [length for _, size in pairs for length in (1, size)])
    return reshape(broadcast_to(spread, list(itertools.chain(*pairs))), [count * size for count, size in pairs])


def pad(x: Tensor, pad_width: Any, *, constant_values: Tensor = 0) -> Tensor:
    """Surround an array with a border of one value.

    `pad_width` is a number, a (before, after) pair, or a pair for each axis.

    Args:
        x: An array.
        pad_width: The widths of the border, which are constants.
        constant_values: The scalar to fill the border with.
    Returns:
        The padded array, in the dtype of `x`.
    Raises:
        InvalidArgumentError: A width is negative, or the pairs do not match the axes.
    Example:
        >>> er.risc.pad([1, 2], (1, 2), constant_values=9)
        array([9, 1, 2, 9, 9])
    """
    x = as_tensor(x)
    fill = Cast(x.dtype)(promote(np.zeros((), x.dtype), constant_values)[1])  # in the dtype of `x`, as in NumPy
    check_constant("pad: pad_width", pad_width)
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    except ValueError:
        raise InvalidArgumentError(f"pad: {pad_width!r} is not a pair for each axis of {TensorType.of(x)}.") from None
    widths = [(*dimensions("pad: paddings", pair), size) for pair, size in zip(pairs, x.shape, strict=True)]
    shape = tuple(map(sum, widths))
    TensorType(x.dtype, shape).check_fits(f"pad: paddings = {pairs.tolist()}")
    return Pad(shape, tuple(range(before, before + size) for before, _, size in widths))(x, fill)
