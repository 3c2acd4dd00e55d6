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
    """Cross-correlate images with `filters`, which are `[height, width, channels in, channels out]`.

    Args:
        x: Images, `[batch, height, width, channels in]`.
        filters: The weights. They and `x` are promoted to one float dtype.
        strides: The step between windows: one number, or one each for height and width.
        dilations: The step between a window's taps, in the same form.
        padding: "VALID" keeps each window inside the image. "SAME" pads with zeros to `ceil(size / stride)` places.
    Returns:
        Images, `[batch, new height, new width, channels out]`.
    Raises:
        InvalidArgumentError: The ranks or channels do not match, or a "VALID" window is larger than the image.
    Example:
        >>> er.risc.conv2d(np.arange(4.0).reshape(1, 1, 4, 1), np.ones((1, 2, 1, 1))).ravel()
        array([1., 3., 5.])
    """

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
    """Take the maximum of each window, or NaN if it holds one. `strides` defaults to `size`.

    Args:
        x: Images, `[batch, height, width, channels]`.
        size: The window's size: one number, or one each for height and width.
        strides: The step between windows, in the same form.
        padding: "VALID" keeps each window inside the image. "SAME" gives `ceil(size / stride)` places.
    Returns:
        Floats, `[batch, new height, new width, channels]`.
    Raises:
        InvalidArgumentError: `x` does not have rank 4, or a "VALID" window is larger than the image.
    Example:
        >>> er.risc.max_pool(np.arange(8.0).reshape(1, 2, 4, 1), 2).ravel()
        array([5., 7.])
    """
    pool = Pool("max", _pooling_window(size, strides))
    return in_full_precision(lambda x: _slide(pool, x, padding, -np.inf), x)


def avg_pool(x: Tensor, size: Ints, *, strides: Ints | None = None, padding: str = "VALID") -> Tensor:
    """Take the mean of each window, counting no cell of padding. `strides` defaults to `size`.

    Args:
        x: Images, `[batch, height, width, channels]`.
        size: The window's size: one number, or one each for height and width.
        strides: The step between windows, in the same form.
        padding: "VALID" keeps each window inside the image. "SAME" gives `ceil(size / stride)` places.
    Returns:
        Floats, `[batch, new height, new width, channels]`.
    Raises:
        InvalidArgumentError: `x` does not have rank 4, or a "VALID" window is larger than the image.
    Example:
        >>> er.risc.avg_pool(np.arange(8.0).reshape(1, 2, 4, 1), 2).ravel()
        array([2.5, 4.5])
    """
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
    """Pad the image with `fill` as `padding` asks, and apply a convolution or pooling op to it."""
    if x.ndim != 4:
        raise InvalidArgumentError(f"{op.name}: expected [batch, height, width, channels], not {TensorType.of(x)}.")
    arguments.choice(f"{op.name}: padding", padding, ("VALID", "SAME"))
    if padding == "SAME" and isinstance(op, Pool):  # a window of twice the image's size already covers all of it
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
    # An empty axis is padded to give one position, which is sliced off below.
    spans = [(max(n, 1) - 1) * stride + extent for n, (_, extent, stride) in zip(places, axes, strict=True)]
    totals = [max(span - size, 0) for span, size in zip(spans, x.shape[1:3], strict=True)]
    widths = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    result = op(pad(x, widths, constant_values=fill), *others)
    return result[:, : places[0], : places[1]] if 0 in places else result
