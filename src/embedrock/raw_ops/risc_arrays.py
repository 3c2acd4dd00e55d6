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
    """`input`, of any dtype, repeated to `shape` by NumPy's rule."""
    return risc.broadcast_to(checked("input", input), constant("shape", shape, rank=1))


@raw_op
def RiscConcat(values: Sequence[Tensor], axis: Any) -> Tensor:
    """Two or more arrays of any one dtype, joined along `axis`."""
    parts = {f"values[{i}]": checked(f"values[{i}]", value) for i, value in enumerate(sequence("values", values))}
    if len(parts) < 2:
        raise InvalidArgumentError(f"values must hold at least 2 arrays, but holds {len(parts)}.")
    one_dtype(**parts)
    return risc.concatenate(list(parts.values()), scalar("axis", axis))


@raw_op
def RiscGather(params: Tensor, indices: Any, axis: Any, batch_dims: int = 0) -> Tensor:
    """The slices of `params`, of any dtype, at `indices` along `axis`. The first `batch_dims` axes are paired."""
    params, indices = checked("params", params), index_tensor("indices", indices)
    paired = integer("batch_dims", batch_dims)
    return risc.take(params, indices, scalar("axis", axis), batch_dims=paired + indices.ndim * (paired < 0))


@raw_op
def RiscPad(input: Tensor, paddings: Any, constant_values: Tensor) -> Tensor:
    """`input` with a border of the scalar `constant_values`. `paddings` has a row (before, after) for each axis."""
    input, fill = floats(input=input, constant_values=constant_values)
    widths = constant("paddings", paddings)
    shape = np.shape(paddings) if widths != [] or isinstance(paddings, np.ndarray) else (0, 2)  # a list of no pairs
    if shape != (input.ndim, 2):
        raise InvalidArgumentError(f"paddings has shape {list(shape)}, but must have [{input.ndim}, 2].")
    return risc.pad(input, np.reshape(widths, shape), constant_values=fill)


@raw_op
def RiscRandomUniform(shape: Any, seed: int = 0) -> Tensor:
    """float32 numbers in [0, 1) that depend only on `seed` and on their row-major position."""
    key = integer("seed", seed)
    if not -(2**63) <= key < 2**64:
        raise InvalidArgumentError(f"seed = {key} does not fit in 64 bits.")
    return risc.random_uniform(constant("shape", shape, rank=1), np.uint64(key % 2**64))


@raw_op
def RiscReduce(tensor: Tensor, axis: Any, reduce_type: str) -> Tensor:
    """The SUM or the MEAN along one axis or a vector of them, which are dropped."""
    function = choice("reduce_type", reduce_type, {"MEAN": risc.mean, "SUM": risc.sum})
    rank = min(index_tensor("axis", axis).ndim, 1)
    return function(checked("tensor", tensor, FLOATS), constant("axis", axis, rank))


@raw_op
def RiscReshape(tensor: Tensor, shape: Any) -> Tensor:
    """The same elements in row-major order. One entry of `shape` may be -1, to be worked out."""
    return risc.reshape(checked("tensor", tensor, FLOATS), constant("shape", shape, rank=1))


@raw_op
def RiscReverse(tensor: Tensor, axis: Any) -> Tensor:
    """`tensor` flipped along a vector of axes."""
    return risc.flip(checked("tensor", tensor, FLOATS), constant("axis", axis, rank=1))


@raw_op
def RiscScatter(indices: Any, updates: Tensor, shape: Any) -> Tensor:
    """Zeros of `shape`, to which each update is added at the coordinates on the last axis of `indices`."""
    one_dtype(indices=indices, shape=shape)
    sizes = constant("shape", shape, rank=1)
    return risc.scatter(index_tensor("indices", indices), checked("updates", updates, FLOATS), sizes)


@raw_op
def RiscShape(input: Tensor, out_type: Any = "int32") -> np.ndarray:
    """The shape, as int32 or int64. In a program it is a constant, so it may decide other shapes."""
    shape, dtype = checked("input", input, FLOATS).shape, dtype_attribute("out_type", out_type, dtypes.INDICES)
    if max(shape, default=0) > np.iinfo(dtype).max:
        raise InvalidArgumentError(f"The shape {list(shape)} does not fit in out_type = {dtype.name}.")
    return np.array(shape, dtype)


@raw_op
def RiscSlice(input: Tensor, begin: Any, size: Any) -> Tensor:
    """The block of `size` that starts at `begin`, which must lie within `input`. A size of -1 reaches the end."""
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
    """The values in ASCENDING or DESCENDING order along `axis`. NaN counts as the largest."""
    descending = choice("direction", direction, {"ASCENDING": False, "DESCENDING": True})
    return risc.sort(checked("input", input, FLOATS), scalar("axis", axis), descending=descending)


@raw_op
def RiscSqueeze(input: Tensor, squeeze_dims: Sequence[int] = ()) -> Tensor:
    """`input`, of any dtype, without the listed axes of size 1, or without all such axes if none is listed."""
    input = checked("input", input)
    axes = {normalize_axis("squeeze_dims", axis, input.ndim) for axis in integers("squeeze_dims", squeeze_dims)}
    return risc.squeeze(input, list(axes) or None)


@raw_op
def RiscTranspose(x: Tensor, perm: Any) -> Tensor:
    """`x`, of any dtype, with its axes in the order `perm`."""
    return risc.transpose(checked("x", x), constant("perm", perm, rank=1))
