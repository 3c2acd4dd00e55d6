"""Elementwise functions and reductions under NumPy's names, with its broadcasting and promotion."""

import math
from collections.abc import Callable
from typing import Any, Literal

from embedrock import dtypes
from embedrock.risc.graph import Tensor, Value, as_tensor
from embedrock.risc.ops import elementwise as ops
from embedrock.risc.ops.structure import Reduce, Reshape
from embedrock.risc.promotion import promote
from embedrock.risc.scalars import is_python_scalar
from embedrock.risc.static import Axes, normalize_axes


def _unary(op: ops.Elementwise, meaning: str | None = None) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return op(*promote(x, to_float=op.accepts == dtypes.FLOATS))

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = meaning
    return function


def _binary(op: ops.Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        return op(*promote(x, y, to_float=op.accepts == dtypes.FLOATS))

    function.__name__ = function.__qualname__ = op.name
    return function


add, subtract, multiply, divide = map(_binary, (ops.add, ops.subtract, ops.multiply, ops.divide))
fmod, maximum, minimum = map(_binary, (ops.fmod, ops.maximum, ops.minimum))
equal, not_equal, less, less_equal = map(_binary, (ops.equal, ops.not_equal, ops.less, ops.less_equal))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor))
floor_divide, remainder, right_shift = map(_binary, (ops.floor_divide, ops.remainder, ops.right_shift))
negative, abs, sign, floor, ceil = map(_unary, (ops.negative, ops.absolute, ops.sign, ops.floor, ops.ceil))
sqrt, exp, expm1, log, log1p = map(_unary, (ops.sqrt, ops.exp, ops.expm1, ops.log, ops.log1p))
sin, cos, tanh, isfinite, invert = map(_unary, (ops.sin, ops.cos, ops.tanh, ops.isfinite, ops.invert))
erf = _unary(ops.erf, "The error function.")
relu = _unary(ops.relu, "`maximum(x, 0)`, of floats. Its gradient at 0 is 0.")
sigmoid = _unary(ops.sigmoid, "`1 / (1 + exp(-x))`.")
softplus = _unary(ops.softplus, "`log(1 + exp(x))`, without overflow.")


def greater(x: Tensor, y: Tensor) -> Tensor:
    return less(y, x)


def greater_equal(x: Tensor, y: Tensor) -> Tensor:
    return less_equal(y, x)


def square(x: Tensor) -> Tensor:
    return multiply(x, x)


def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return divide(1, sqrt(x))


def logical_and(x: Tensor, y: Tensor) -> Tensor:
    return bitwise_and(astype(x, bool), astype(y, bool))


def logical_or(x: Tensor, y: Tensor) -> Tensor:
    return bitwise_or(astype(x, bool), astype(y, bool))


def logical_not(x: Tensor) -> Tensor:
    return invert(astype(x, bool))


def power(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y`. The Python exponents 2, 1, 0.5, -0.5 and -1 become a product, a square root or a quotient."""
    if is_python_scalar(y) and y in _CHEAP_POWERS:
        return _CHEAP_POWERS[y](promote(x, y)[0])
    return ops.power(*promote(x, y, to_float=True))


_CHEAP_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    2: square,
    1: lambda x: multiply(x, 1),
    0.5: sqrt,
    -0.5: rsqrt,
    -1: lambda x: divide(1, x),
}


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ops.Select()(condition, *promote(x, y))


def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """`x` held between the bounds. None leaves that side open."""
    if min is None and max is None:
        return astype(x, as_tensor(x).dtype)
    x = x if min is None else maximum(min, x)
    return x if max is None else minimum(max, x)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """A float becomes an integer by truncating and saturating, and NaN becomes 0."""
    x, dtype = as_tensor(x), dtypes.as_dtype(dtype)
    return x if isinstance(x, Value) and x.dtype == dtype else ops.Cast(dtype)(x)


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum, in the dtype of `x`: integers wrap. Bools are counted as int64."""
    return _reduce("sum", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("min", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    (x,) = promote(x, to_float=True)
    count = math.prod(x.shape[axis] for axis in normalize_axes("mean", axis, x.ndim))
    return astype(divide(sum(astype(x, dtypes.computed_in(x.dtype)), axis, keepdims=keepdims), count), x.dtype)


def _reduce(kind: Literal["sum", "max", "min"], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    if kind == "sum" and x.dtype == dtypes.bool_:
        x = astype(x, dtypes.int64)
    op = Reduce(kind, normalize_axes(kind, axis, x.ndim))
    return Reshape(op.kept_shape(x.shape))(op(x)) if keepdims else op(x)
