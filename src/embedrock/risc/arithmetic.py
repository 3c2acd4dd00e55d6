"""Elementwise functions and reductions under NumPy's names, with its broadcasting and promotion."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from embedrock import dtypes
from embedrock.risc.graph import Tensor, Value, as_tensor
from embedrock.risc.ops import elementwise as ops
from embedrock.risc.ops.structure import Reduce, Reshape
from embedrock.risc.promotion import in_full_precision, promote
from embedrock.risc.scalars import is_number, is_python_scalar
from embedrock.risc.shapes import ones_like
from embedrock.risc.static import Axes, normalize_axes

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _unary(op: ops.Elementwise, meaning: str | None = None) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        return op(*promote(x, to_float=op.accepts == dtypes.FLOATS))

    return _named(function, op, meaning)


def _binary(op: ops.Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        return op(*promote(x, y, to_float=op.accepts == dtypes.FLOATS))

    return _named(function, op)


def _rounding(op: ops.Elementwise) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        x = as_tensor(x)
        return astype(x, x.dtype) if x.dtype in dtypes.EXACT else op(x)

    return _named(function, op)


def _comparison(op: ops.Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        a, b = promote(x, y)
        if a.dtype != dtypes.float64 or any(is_number(z) or as_tensor(z).dtype.kind not in "iu" for z in (x, y)):
            return op(a, b)
        # A signed integer and a uint64 meet in float64, which may round them to one number: then their bits decide.
        return where(ops.equal(a, b), op(astype(x, dtypes.uint64), astype(y, dtypes.uint64)), op(a, b))

    return _named(function, op)


def _named(function: _Function, op: ops.Elementwise, meaning: str | None = None) -> _Function:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = meaning
    return function


add, subtract, multiply, divide = map(_binary, (ops.add, ops.subtract, ops.multiply, ops.divide))
maximum, minimum = map(_binary, (ops.maximum, ops.minimum))
equal, not_equal, less, less_equal = map(_comparison, (ops.equal, ops.not_equal, ops.less, ops.less_equal))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor))
floor_divide, remainder, right_shift = map(_binary, (ops.floor_divide, ops.remainder, ops.right_shift))
negative, abs, sign = map(_unary, (ops.negative, ops.absolute, ops.sign))
floor, ceil = map(_rounding, (ops.floor, ops.ceil))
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
    return in_full_precision(lambda x: divide(1, sqrt(x)), x)


def fmod(x: Tensor, y: Tensor) -> Tensor:
    x, y = promote(x, y)
    if x.dtype not in dtypes.INTEGERS:
        return ops.fmod(x, y)
    rest = remainder(x, y)  # which has the sign of y
    return where(not_equal(rest, 0) & not_equal(less(x, 0), less(y, 0)), subtract(rest, y), rest)


def logical_and(x: Tensor, y: Tensor) -> Tensor:
    return bitwise_and(_truth(x), _truth(y))


def logical_or(x: Tensor, y: Tensor) -> Tensor:
    return bitwise_or(_truth(x), _truth(y))


def logical_not(x: Tensor) -> Tensor:
    return invert(_truth(x))


def _truth(x: Tensor) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype == dtypes.bool_ else not_equal(x, 0)


def power(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y`. The Python exponents 2, 1, 0.5, -0.5 and -1 become a product, a square root or a quotient.

    An array of integers keeps its dtype under a constant Python integer of 0 or more, and otherwise becomes float.
    """
    if is_python_scalar(y) and y in _CHEAP_POWERS:
        return _CHEAP_POWERS[y](promote(x, y)[0])
    if type(y) is int and y >= 0 and not is_number(x) and (x := as_tensor(x)).dtype in dtypes.INTEGERS:
        result = x if y else ones_like(x)
        for bit in f"{y:b}"[1:]:
            result = multiply(square(result), x) if bit == "1" else square(result)
        return result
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
    if kind == "sum" and x.dtype in dtypes.EXACT and x.dtype.itemsize < 8:
        x = astype(x, dtypes.uint64 if x.dtype.kind == "u" else dtypes.int64)
    op = Reduce(kind, normalize_axes(kind, axis, x.ndim))
    return Reshape(op.kept_shape(x.shape))(op(x)) if keepdims else op(x)
