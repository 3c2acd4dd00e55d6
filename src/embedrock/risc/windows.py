"""Convolution and pooling of images `[batch, height, width, channels]`.

With `padding="VALID"` a window stays inside the image. With "SAME" there are `ceil(size / stride)` places along an
axis, and the image is padded evenly to make room for them, with an odd cell at the end.
"""

from dataclasses import replace

import numpy as np

from embedrock import arguments
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Tensor, TensorType
from embedrock.risc.ops.windows import Conv, Pool, Window
from embedrock.risc.promotion import in_full_precision
from embedrock.risc.shapes import broadcast_to, pad
from embedrock.risc.static import Ints, integers


def conv2d(x: Tensor, filters: Tensor, *, strides: Ints = 1, dilations: Ints = 1, padding: str = "VALID") -> Tensor:
    """The cross-correlation with `filters`, which are `[height, width, channels in, channels out]`."""

    def convolve(x: Tensor, filters: Tensor) -> Tensor:
        if filters.ndim != 4 or x.shape[3:] != filters.shape[2:3] or 0 in filters.shape[:3]:
            raise InvalidArgumentError(
                f"conv2d: the image is {TensorType.of(x)} and the filter {TensorType.of(filters)}, but they must be "
                "[batch, height, width, c] and [height, width, c, channels out], with at least one tap and channel."
            )
        window = Window(filters.shape[:2], _pair("conv2d: strides", strides), _pair("conv2d: dilations", dilations))
        return _slide(Conv(window), x, padding, 0, filters)

    return in_full_precision(convolve, x, filters)


def max_pool(x: Tensor, size: Ints, *, strides: Ints | None = None, padding: str = "VALID") -> Tensor:
    """The maximum of each window, or NaN if it holds one. `strides` defaults to `size`."""
    pool = Pool("max", _pooling_window(size, strides))
    return in_full_precision(lambda x: _slide(pool, x, padding, -np.inf), x)


def avg_pool(x: Tensor, size: Ints, *, strides: Ints | None = None, padding: str = "VALID") -> Tensor:
    """The mean of each window, which counts no cell of padding. `strides` defaults to `size`."""
    pool = Pool("sum", _pooling_window(size, strides))

    def average(x: Tensor) -> Tensor:
        totals = _slide(pool, x, padding, 0)
        if totals.size == 0:
            return totals
        return totals / _slide(pool, broadcast_to(np.ones((), x.dtype), (1, *x.shape[1:3], 1)), padding, 0)

    return in_full_precision(average, x)


def _pooling_window(size: Ints, strides: Ints | None) -> Window:
    return Window(_pair("pool: size", size), _pair("pool: strides", size if strides is None else strides), (1, 1))


def _pair(what: str, x: Ints) -> tuple[int, ...]:
    numbers = integers(what, x)
    if len(numbers) not in (1, 2) or min(numbers) < 1:
        raise InvalidArgumentError(f"{what} must be one or two positive integers, but is {x}.")
    return numbers[0], numbers[-1]


def _slide(op: Conv | Pool, x: Tensor, padding: str, fill: float, *others: Tensor) -> Tensor:
    """`op` of the padded image."""
    if x.ndim != 4:
        raise InvalidArgumentError(f"{op.name}: expected [batch, height, width, channels], not {TensorType.of(x)}.")
    arguments.choice(f"{op.name}: padding", padding, ("VALID", "SAME"))
    if padding == "SAME" and isinstance(op, Pool):  # at twice the image's size, a window covers it from every place
        sizes = tuple(min(size, 2 * length or 1) for size, length in zip(op.window.size, x.shape[1:3], strict=True))
        op = replace(op, window=replace(op.window, size=sizes))
    axes = list(zip(x.shape[1:3], op.window.extent, op.window.strides, strict=True))
    if padding == "VALID":
        if any(extent > size for size, extent, _ in axes):
            raise InvalidArgumentError(
                f"{op.name}: the window spans {list(op.window.extent)}, but the image is only {list(x.shape[1:3])}."
            )
        return op(x, *others)
    places = [-(-size // stride) for size, _, stride in axes]
    # An axis without cells is padded for one place, which is dropped again.
    totals = [
        max((max(n, 1) - 1) * stride + extent - size, 0) for n, (size, extent, stride) in zip(places, axes, strict=True)
    ]
    widths = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    result = op(pad(x, widths, constant_values=fill), *others)
    return result[:, : places[0], : places[1]] if 0 in places else result
