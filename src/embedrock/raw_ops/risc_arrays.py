"""The RISC ops that make, arrange, choose and total elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import dtypes, risc
from embedrock.dtypes import FLOATS
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, dtype_attribute, floats, one_dtype, raw_op, sequence
from embedrock.risc.checks import constant, index_tensor, scalar
from embedrock.risc.checks import tensor as checked
from embedrock.risc.graph import Tensor, TensorType
from embedrock.risc.ops.layout import Slice
from embedrock.risc.static import integer, integers, normalize_axis

__all__ = [
    "RiscBroadcast",
    "RiscConcat",
    "RiscGather",
    "RiscPad",
    "RiscRandomUniform",
    "RiscReduce",
    "RiscReshape",
    "RiscReverse",
    "RiscScatter",
    "RiscShape",
    "RiscSlice",
    "RiscSort",
    "RiscSqueeze",
    "RiscTranspose",
]


@raw_op
def RiscBroadcast(input: Tensor, shape: Any) -> Tensor:
    """Repeat `input`, of any dtype, to `shape` by NumPy's rule.

    Args:
        input: An array.
        shape: A constant vector of sizes.
    Returns:
        An array of that shape.
    Raises:
        InvalidArgumentError: `input` does not broadcast to `shape`.
    Example:
        >>> er.raw_ops.RiscBroadcast([7], [3])
        array([7, 7, 7])
    """
    return risc.broadcast_to(checked("input", input), constant("shape", shape, rank=1))


@raw_op
def RiscConcat(values: Sequence[Tensor], axis: Any) -> Tensor:
    """Join two or more arrays of any one dtype along `axis`.

    Args:
        values: A list of arrays.
        axis: A constant integer.
    Returns:
        The joined array.
    Raises:
        InvalidArgumentError: There are fewer than two arrays, or they differ in dtype or on another axis.
    Example:
        >>> er.raw_ops.RiscConcat([[1, 2], [3]], axis=0)
        array([1, 2, 3])
    """
    parts = {f"values[{i}]": checked(f"values[{i}]", value) for i, value in enumerate(sequence("values", values))}
    if len(parts) < 2:
        raise InvalidArgumentError(f"values must hold at least 2 arrays, but holds {len(parts)}.")
    one_dtype(**parts)
    return risc.concatenate(list(parts.values()), scalar("axis", axis))


@raw_op
def RiscGather(params: Tensor, indices: Any, axis: Any, batch_dims: int = 0) -> Tensor:
    """Take the slices of `params`, of any dtype, at `indices` along `axis`. The first `batch_dims` axes are paired.

    Args:
        params: An array.
        indices: int32 or int64 positions, of any shape.
        axis: A constant integer.
        batch_dims: How many leading axes the two arrays share. A negative number counts from the rank of `indices`.
    Returns:
        An array of shape `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`.
    Raises:
        InvalidArgumentError: An index is negative or too large.
    Example:
        >>> er.raw_ops.RiscGather([10, 20, 30], [2, 0], axis=0)
        array([30, 10])
    """
    params, indices = checked("params", params), index_tensor("indices", indices)
    if (paired := integer("batch_dims", batch_dims)) < 0:
        paired += indices.ndim
    return risc.take(params, indices, scalar("axis", axis), batch_dims=paired)


@raw_op
def RiscPad(input: Tensor, paddings: Any, constant_values: Tensor) -> Tensor:
    """Surround `input` with the scalar `constant_values`. `paddings` has a row (before, after) for each axis.

    Args:
        input: Floats.
        paddings: Constant integers, `[rank, 2]`.
        constant_values: A scalar of the dtype of `input`.
    Returns:
        The padded array.
    Raises:
        InvalidArgumentError: The dtypes differ, or `paddings` has another shape or a negative entry.
    Example:
        >>> er.raw_ops.RiscPad([1.0, 2.0], [[1, 2]], 0.0)
        array([0., 1., 2., 0., 0.])
    """
    input, fill = floats(input=input, constant_values=constant_values)
    widths = constant("paddings", paddings)
    shape = np.shape(paddings) if widths != [] or isinstance(paddings, np.ndarray) else (0, 2)  # [] has no pairs
    if shape != (input.ndim, 2):
        raise InvalidArgumentError(f"paddings has shape {list(shape)}, but must have [{input.ndim}, 2].")
    return risc.pad(input, np.reshape(widths, shape), constant_values=fill)


@raw_op
def RiscRandomUniform(shape: Any, seed: int = 0) -> Tensor:
    """Draw float32 numbers in [0, 1) that depend only on `seed` and on their row-major position.

    Args:
        shape: A constant vector of sizes.
        seed: A constant integer.
    Returns:
        A float32 array of that shape.
    Raises:
        InvalidArgumentError: A size is negative, or `seed` does not fit in 64 bits.
    Example:
        >>> er.raw_ops.RiscRandomUniform([3], seed=7)
        array([0.72150815, 0.6497043 , 0.5493743 ], dtype=float32)
    """
    key = integer("seed", seed)
    if not -(2**63) <= key < 2**64:
        raise InvalidArgumentError(f"seed = {key} does not fit in 64 bits.")
    return risc.random_uniform(constant("shape", shape, rank=1), np.uint64(key % 2**64))


@raw_op
def RiscReduce(tensor: Tensor, axis: Any, reduce_type: str) -> Tensor:
    """Take the SUM or the MEAN along one axis or a vector of them, which are dropped.

    Args:
        tensor: Floats.
        axis: A constant integer, or a vector of them.
        reduce_type: "SUM" or "MEAN".
    Returns:
        An array of the same dtype, without those axes.
    Raises:
        InvalidArgumentError: An axis is out of range or repeated, or `reduce_type` is unknown.
    Example:
        >>> er.raw_ops.RiscReduce([[1.0, 2.0], [3.0, 4.0]], 1, "MEAN")
        array([1.5, 3.5])
    """
    function = choice("reduce_type", reduce_type, {"MEAN": risc.mean, "SUM": risc.sum})
    rank = min(index_tensor("axis", axis).ndim, 1)
    return function(checked("tensor", tensor, FLOATS), constant("axis", axis, rank))


@raw_op
def RiscReshape(tensor: Tensor, shape: Any) -> Tensor:
    """Give the same elements, in row-major order, another shape. One entry of `shape` may be -1, to be worked out.

    Args:
        tensor: Floats.
        shape: A constant vector of sizes.
    Returns:
        An array of that shape.
    Raises:
        InvalidArgumentError: The number of elements differs.
    Example:
        >>> er.raw_ops.RiscReshape([[1.0, 2.0], [3.0, 4.0]], [-1])
        array([1., 2., 3., 4.])
    """
    return risc.reshape(checked("tensor", tensor, FLOATS), constant("shape", shape, rank=1))


@raw_op
def RiscReverse(tensor: Tensor, axis: Any) -> Tensor:
    """Flip `tensor` along a vector of axes.

    Args:
        tensor: Floats.
        axis: A constant vector of axes.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: An axis is out of range or repeated.
    Example:
        >>> er.raw_ops.RiscReverse([1.0, 2.0, 3.0], [0])
        array([3., 2., 1.])
    """
    return risc.flip(checked("tensor", tensor, FLOATS), constant("axis", axis, rank=1))


@raw_op
def RiscScatter(indices: Any, updates: Tensor, shape: Any) -> Tensor:
    """Add each update to zeros of `shape`, at the coordinates on the last axis of `indices`.

    Args:
        indices: int32 or int64, `[..., depth]`: coordinates on the first `depth` axes of the result.
        updates: Floats, of shape `indices.shape[:-1] + shape[depth:]`.
        shape: A constant vector of sizes, of the dtype of `indices`.
    Returns:
        An array of that shape, in the dtype of `updates`.
    Raises:
        InvalidArgumentError: A coordinate is out of range, or the shapes do not match.
    Example:
        >>> er.raw_ops.RiscScatter([[0], [2], [0]], [1.0, 2.0, 4.0], [4])
        array([5., 0., 2., 0.])
    """
    one_dtype(indices=indices, shape=shape)
    sizes = constant("shape", shape, rank=1)
    return risc.scatter(index_tensor("indices", indices), checked("updates", updates, FLOATS), sizes)


@raw_op
def RiscShape(input: Tensor, out_type: Any = "int32") -> np.ndarray:
    """Return the shape, as int32 or int64. In a program it is a constant, so it may decide other shapes.

    Args:
        input: Floats.
        out_type: int32 or int64.
    Returns:
        A vector with the size of each axis.
    Raises:
        InvalidArgumentError: A size does not fit in `out_type`.
    Example:
        >>> er.raw_ops.RiscShape(np.zeros((2, 3)))
        array([2, 3], dtype=int32)
    """
    shape, dtype = checked("input", input, FLOATS).shape, dtype_attribute("out_type", out_type, dtypes.INDICES)
    if max(shape, default=0) > np.iinfo(dtype).max:
        raise InvalidArgumentError(f"The shape {list(shape)} does not fit in out_type = {dtype.name}.")
    return np.array(shape, dtype)


@raw_op
def RiscSlice(input: Tensor, begin: Any, size: Any) -> Tensor:
    """Take the block of `size` that starts at `begin`, which must lie within `input`. A size of -1 reaches the end.

    Args:
        input: Floats.
        begin, size: Constant vectors of one dtype, with an entry for each axis.
    Returns:
        A copy of the block.
    Raises:
        InvalidArgumentError: The block does not lie within `input`.
    Example:
        >>> er.raw_ops.RiscSlice([1.0, 2.0, 3.0], begin=[1], size=[-1])
        array([2., 3.])
    """
    input = checked("input", input, FLOATS)
    one_dtype(begin=begin, size=size)
    starts, sizes = constant("begin", begin, rank=1), constant("size", size, rank=1)
    if not len(starts) == len(sizes) == input.ndim:
        raise InvalidArgumentError(f"begin = {starts} and size = {sizes} must each have {input.ndim} entries.")
    region = []
    for axis, (start, count, length) in enumerate(zip(starts, sizes, input.shape, strict=True)):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise InvalidArgumentError(
                f"begin[{axis}] = {start} with size[{axis}] = {count} is not within {TensorType.of(input)}."
            )
        region.append(range(start, stop))
    return Slice(tuple(region))(input)


@raw_op
def RiscSort(input: Tensor, axis: Any, direction: str) -> Tensor:
    """Sort the values in ASCENDING or DESCENDING order along `axis`. NaN counts as the largest.

    Args:
        input: Floats.
        axis: A constant integer.
        direction: "ASCENDING" or "DESCENDING".
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: The axis is out of range, or `direction` is unknown.
    Example:
        >>> er.raw_ops.RiscSort([2.0, 3.0, 1.0], 0, "DESCENDING")
        array([3., 2., 1.])
    """
    descending = choice("direction", direction, {"ASCENDING": False, "DESCENDING": True})
    return risc.sort(checked("input", input, FLOATS), scalar("axis", axis), descending=descending)


@raw_op
def RiscSqueeze(input: Tensor, squeeze_dims: Sequence[int] = ()) -> Tensor:
    """Remove the listed axes of size 1 from `input`, of any dtype, or all such axes if none is listed.

    Args:
        input: An array.
        squeeze_dims: The axes to remove.
    Returns:
        The same elements, without those axes.
    Raises:
        InvalidArgumentError: A listed axis does not have size 1.
    Example:
        >>> er.raw_ops.RiscSqueeze([[1], [2]])
        array([1, 2])
    """
    input = checked("input", input)
    axes = {normalize_axis("squeeze_dims", axis, input.ndim) for axis in integers("squeeze_dims", squeeze_dims)}
    return risc.squeeze(input, list(axes) or None)


@raw_op
def RiscTranspose(x: Tensor, perm: Any) -> Tensor:
    """Put the axes of `x`, of any dtype, in the order `perm`.

    Args:
        x: An array.
        perm: A constant vector: for each axis of the result, the axis of `x` that it comes from.
    Returns:
        The transposed array.
    Raises:
        InvalidArgumentError: `perm` does not name each axis once.
    Example:
        >>> er.raw_ops.RiscTranspose([[1], [2]], [1, 0])
        array([[1, 2]])
    """
    return risc.transpose(checked("x", x), constant("perm", perm, rank=1))
