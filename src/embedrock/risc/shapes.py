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
    return filled(x.type, 0) if isinstance(x, Value) else np.zeros_like(as_tensor(x))


def ones_like(x: Tensor) -> Tensor:
    return filled(x.type, 1) if isinstance(x, Value) else np.ones_like(as_tensor(x))


def stop_gradient(x: Tensor) -> Tensor:
    """`x`, which differentiation treats as a constant."""
    return StopGradient()(x)


def bitcast(x: Tensor, dtype: Any) -> Tensor:
    """The same bytes as `dtype`. A narrower dtype adds a last axis, and a wider one consumes it."""
    return Bitcast(dtypes.as_dtype(dtype))(x)


def broadcast_to(x: Tensor, shape: Ints) -> Tensor:
    return Broadcast(dimensions("broadcast_to: shape", shape))(x)


def reshape(x: Tensor, shape: Ints) -> Tensor:
    x, sizes = as_tensor(x), integers("reshape: shape", shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0 and x.size % known == 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    Reshape(sizes).infer(TensorType.of(x)).check_fits(f"reshape: shape = {list(sizes)}")
    return Reshape(sizes)(x)


def expand_dims(x: Tensor, axis: Ints) -> Tensor:
    x = as_tensor(x)
    rank = x.ndim + len(integers("expand_dims: axis", axis))
    added, sizes = normalize_axes("expand_dims", axis, rank), iter(x.shape)
    return Reshape(tuple(1 if i in added else next(sizes) for i in range(rank)))(x)


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    dropped = ones if axis is None else normalize_axes("squeeze", axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise InvalidArgumentError(f"squeeze: axes {list(dropped)} of {TensorType.of(x)} must all have size 1.")
    return Reshape(tuple(size for i, size in enumerate(x.shape) if i not in dropped))(x)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    x = as_tensor(x)
    given = reversed(range(x.ndim)) if axes is None else integers("transpose: axes", axes)
    return Transpose(tuple(normalize_axis("transpose", axis, x.ndim) for axis in given))(x)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    x = as_tensor(x)
    first, second = (normalize_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return Transpose(tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim)))(x)


def matrix_transpose(x: Tensor) -> Tensor:
    return swapaxes(x, -2, -1)


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    flipped = normalize_axes("flip", axis, x.ndim)
    return Slice(tuple(range(size)[:: -1 if i in flipped else 1] for i, size in enumerate(x.shape)))(x)


def concatenate(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    parts = _some_arrays("concatenate", arrays)
    return Concat(normalize_axis("concatenate", axis, parts[0].ndim))(*parts)


def stack(arrays: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([expand_dims(part, axis) for part in _some_arrays("stack", arrays)], axis)


def _some_arrays(name: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise InvalidArgumentError(f"{name}: expected a list of at least one array, but got {arrays!r}.")
    return promote(*arrays)


def split(x: Tensor, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """`x` cut into that many equal parts, or before each of the positions listed."""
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
    x, counts = as_tensor(x), dimensions("tile: reps", reps)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = reshape(x, [length for _, size in pairs for length in (1, size)])
    return reshape(broadcast_to(spread, list(itertools.chain(*pairs))), [count * size for count, size in pairs])


def pad(x: Tensor, pad_width: Any, *, constant_values: Tensor = 0) -> Tensor:
    """`x` with a border of one value. `pad_width` is a number, a (before, after) pair, or a pair for each axis."""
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
