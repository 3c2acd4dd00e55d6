"""Elementwise functions and reductions under NumPy's names, with its broadcasting and promotion."""

import math
from collections.abc import Callable
from typing import Any, Literal

from embedrock import dtypes
from embedrock.risc.graph import Tensor, Value, as_tensor
from embedrock.risc.ops import elementwise as ops
from embedrock.risc.ops.structure import Reduce, Reshape
from embedrock.risc.promotion import in_full_precision, promote
from embedrock.risc.scalars import is_number, is_python_scalar
from embedrock.risc.shapes import ones_like
from embedrock.risc.static import Axes, normalize_axes
from embedrock.risc.templates import named


def _unary(op: ops.Elementwise, summary: str, given: str, gives: str) -> Callable[[Tensor], Tensor]:
    """Make the public function for `op`. Its docstring's example calls it on `given`, and shows `gives`."""

    def function(x: Tensor) -> Tensor:
        """{summary}

        Args:
            x: An array or a number. If the function takes only floats, integers and bools become float64.
        Returns:
            The result for each element, in the shape of `x`.
        Raises:
            InvalidArgumentError: The function is not defined for the dtype of `x`.
        Example:
            >>> er.risc.{name}({given})
            array({gives})
        """
        return op(*promote(x, to_float=op.accepts == dtypes.FLOATS))

    return named(function, op.name, summary=summary, given=given, gives=gives)


def _binary(op: ops.Elementwise, summary: str, given: str, gives: str) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        """{summary}

        Args:
            x, y: Arrays or numbers, which are promoted and broadcast.
        Returns:
            The result for each pair of elements, in the broadcast shape.
        Raises:
            InvalidArgumentError: The shapes do not broadcast, or the function is not defined for the dtypes.
        Example:
            >>> er.risc.{name}({given})
            array({gives})
        """
        return op(*promote(x, y, to_float=op.accepts == dtypes.FLOATS))

    return named(function, op.name, summary=summary, given=given, gives=gives)


def _rounding(op: ops.Elementwise, direction: str, gives: str) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor) -> Tensor:
        """Round each element {direction} to a whole number.

        Args:
            x: An array or a number. Integers and bools keep their values.
        Returns:
            An array of the same shape and dtype.
        Raises:
            InvalidArgumentError: `x` is complex.
        Example:
            >>> er.risc.{name}([-1.5, 1.5])
            array({gives})
        """
        x = as_tensor(x)
        return astype(x, x.dtype) if x.dtype in dtypes.EXACT else op(x)

    return named(function, op.name, direction=direction, gives=gives)


def _comparison(op: ops.Elementwise, symbol: str, gives: str) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        """Test `x {symbol} y` for each element.

        Args:
            x, y: Arrays or numbers, which are promoted and broadcast.
        Returns:
            Bools of the broadcast shape.
        Raises:
            InvalidArgumentError: The shapes do not broadcast, or the dtypes cannot be compared.
        Example:
            >>> er.risc.{name}([1, 2, 3], 2)
            array({gives})
        """
        a, b = promote(x, y)
        if a.dtype != dtypes.float64 or any(is_number(z) or as_tensor(z).dtype.kind not in "iu" for z in (x, y)):
            return op(a, b)
        # Signed integers and uint64 are promoted to float64, which may round two to one value. Then compare as uint64.
        return where(ops.equal(a, b), op(astype(x, dtypes.uint64), astype(y, dtypes.uint64)), op(a, b))

    return named(function, op.name, symbol=symbol, gives=gives)


add = _binary(ops.add, "Compute `x + y`.", "[1, 2], 10", "[11, 12]")
subtract = _binary(ops.subtract, "Compute `x - y`.", "[5, 7], 2", "[3, 5]")
multiply = _binary(ops.multiply, "Compute `x * y`.", "[1, 2], 3", "[3, 6]")
divide = _binary(ops.divide, "Compute `x / y`. Integers and bools become float64.", "[1, 3], 2", "[0.5, 1.5]")
floor_divide = _binary(ops.floor_divide, "Compute `x // y`, which rounds down.", "[-7, 7], 2", "[-4,  3]")
remainder = _binary(ops.remainder, "Compute `x % y`, which has the sign of `y`.", "[-7, 7], 3", "[2, 1]")
maximum = _binary(ops.maximum, "Take the larger of `x` and `y`, or NaN if either is NaN.", "[1, 5], 3", "[3, 5]")
minimum = _binary(ops.minimum, "Take the smaller of `x` and `y`, or NaN if either is NaN.", "[1, 5], 3", "[1, 3]")
bitwise_and = _binary(ops.bitwise_and, "Compute `x & y`, for integers or bools.", "[5, 6], 3", "[1, 2]")
bitwise_or = _binary(ops.bitwise_or, "Compute `x | y`, for integers or bools.", "[4, 2], 3", "[7, 3]")
bitwise_xor = _binary(ops.bitwise_xor, "Compute `x ^ y`, for integers or bools.", "[5, 6], 3", "[6, 5]")
equal = _comparison(ops.equal, "==", "[False,  True, False]")
not_equal = _comparison(ops.not_equal, "!=", "[ True, False,  True]")
less = _comparison(ops.less, "<", "[ True, False, False]")
less_equal = _comparison(ops.less_equal, "<=", "[ True,  True, False]")
floor = _rounding(ops.floor, "down", "[-2.,  1.]")
ceil = _rounding(ops.ceil, "up", "[-1.,  2.]")
negative = _unary(ops.negative, "Compute `-x`.", "[1, -2]", "[-1,  2]")
abs = _unary(ops.absolute, "Compute the absolute value.", "[1, -2]", "[1, 2]")
sign = _unary(ops.sign, "Compute the sign: -1, 0 or 1, and NaN for NaN.", "[-5, 0, 5]", "[-1,  0,  1]")
invert = _unary(ops.invert, "Compute `~x`, for integers or bools.", "[True, False]", "[False,  True]")
isfinite = _unary(ops.isfinite, "Test whether `x` is neither NaN nor infinite.", "[1.0, np.inf]", "[ True, False]")
sqrt = _unary(ops.sqrt, "Compute the square root.", "[4.0, 9.0]", "[2., 3.]")
exp = _unary(ops.exp, "Compute e to the power `x`.", "[1.0]", "[2.71828183]")
expm1 = _unary(ops.expm1, "Compute `exp(x) - 1`, accurately even near 0.", "[1e-20]", "[1.e-20]")
log = _unary(ops.log, "Compute the natural logarithm.", "[1.0, np.e]", "[0., 1.]")
log1p = _unary(ops.log1p, "Compute `log(1 + x)`, accurately even near 0.", "[1e-20]", "[1.e-20]")
sin = _unary(ops.sin, "Compute the sine of `x` radians.", "[0.0, np.pi / 2]", "[0., 1.]")
cos = _unary(ops.cos, "Compute the cosine of `x` radians.", "[np.pi, 0.0]", "[-1.,  1.]")
tanh = _unary(ops.tanh, "Compute the hyperbolic tangent.", "[1.0]", "[0.76159416]")
erf = _unary(ops.erf, "Compute the error function.", "[1.0]", "[0.84270079]")
relu = _unary(ops.relu, "Compute `maximum(x, 0)`, as floats. The gradient at 0 is 0.", "[-1.0, 2.0]", "[0., 2.]")
sigmoid = _unary(ops.sigmoid, "Compute `1 / (1 + exp(-x))`.", "[0.0]", "[0.5]")
softplus = _unary(ops.softplus, "Compute `log(1 + exp(x))`, without overflow.", "[1000.0]", "[1000.]")
right_shift = _binary(ops.right_shift, "Compute `x >> y`, for integers.", "[4, 6], 1", "[2, 3]")  # internal


def greater(x: Tensor, y: Tensor) -> Tensor:
    """Test `x > y` for each element.

    Args:
        x, y: Arrays or numbers, which are promoted and broadcast.
    Returns:
        Bools of the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or the dtypes cannot be compared.
    Example:
        >>> er.risc.greater([1, 2, 3], 2)
        array([False, False,  True])
    """
    return less(y, x)


def greater_equal(x: Tensor, y: Tensor) -> Tensor:
    """Test `x >= y` for each element.

    Args:
        x, y: Arrays or numbers, which are promoted and broadcast.
    Returns:
        Bools of the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or the dtypes cannot be compared.
    Example:
        >>> er.risc.greater_equal([1, 2, 3], 2)
        array([False,  True,  True])
    """
    return less_equal(y, x)


def square(x: Tensor) -> Tensor:
    """Compute `x * x` for each element.

    Args:
        x: An array or a number.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: `x` is bool or complex.
    Example:
        >>> er.risc.square([-2, 3])
        array([4, 9])
    """
    return multiply(x, x)


def rsqrt(x: Tensor) -> Tensor:
    """Compute `1 / sqrt(x)` for each element.

    Args:
        x: An array or a number. Integers and bools become float64.
    Returns:
        Floats of the same shape.
    Raises:
        InvalidArgumentError: `x` is complex.
    Example:
        >>> er.risc.rsqrt([4.0, 0.0])
        array([0.5, inf])
    """
    return in_full_precision(lambda x: divide(1, sqrt(x)), x)


def fmod(x: Tensor, y: Tensor) -> Tensor:
    """Compute the remainder of `x / y` that has the sign of `x`, like `fmod` in C.

    Args:
        x, y: Integers or floats, which are promoted and broadcast.
    Returns:
        An array of the common dtype and the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or the common dtype is bool or complex.
    Example:
        >>> er.risc.fmod([7, -7], 3)
        array([ 1, -1])
    """
    x, y = promote(x, y)
    if x.dtype not in dtypes.INTEGERS:
        return ops.fmod(x, y)
    rest = remainder(x, y)  # it has the sign of y
    return where(not_equal(rest, 0) & not_equal(less(x, 0), less(y, 0)), subtract(rest, y), rest)


def logical_and(x: Tensor, y: Tensor) -> Tensor:
    """Test whether both `x` and `y` are nonzero, for each element.

    Args:
        x, y: Arrays or numbers, which are broadcast.
    Returns:
        Bools of the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or an input is complex.
    Example:
        >>> er.risc.logical_and([2, 2, 0], [1, 0, 0])
        array([ True, False, False])
    """
    return bitwise_and(_truth(x), _truth(y))


def logical_or(x: Tensor, y: Tensor) -> Tensor:
    """Test whether `x` or `y` is nonzero, for each element.

    Args:
        x, y: Arrays or numbers, which are broadcast.
    Returns:
        Bools of the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or an input is complex.
    Example:
        >>> er.risc.logical_or([2, 2, 0], [1, 0, 0])
        array([ True,  True, False])
    """
    return bitwise_or(_truth(x), _truth(y))


def logical_not(x: Tensor) -> Tensor:
    """Test whether each element is zero.

    Args:
        x: An array or a number.
    Returns:
        Bools of the same shape.
    Raises:
        InvalidArgumentError: `x` is complex.
    Example:
        >>> er.risc.logical_not([2, 0])
        array([False,  True])
    """
    return invert(_truth(x))


def _truth(x: Tensor) -> Tensor:
    """Convert `x` to bools: True where it is not zero."""
    x = as_tensor(x)
    return x if x.dtype == dtypes.bool_ else not_equal(x, 0)


def power(x: Tensor, y: Tensor) -> Tensor:
    """Compute `x ** y` for each element.

    The Python exponents 2, 1, 0.5, -0.5 and -1 become a product, a square root or a quotient. An array of integers
    keeps its dtype under a constant Python integer of 0 or more, and otherwise becomes float.

    Args:
        x, y: The base and the exponent, which are promoted and broadcast.
    Returns:
        An array of the broadcast shape.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or an input is complex.
    Example:
        >>> er.risc.power([2, 3], 3)
        array([ 8, 27])
        >>> er.risc.power([2, 4], -1)
        array([0.5 , 0.25])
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
    """Take each element from `x` where `condition` holds, and from `y` elsewhere.

    Args:
        condition: Bools.
        x, y: Arrays or numbers, which are promoted to one dtype.
    Returns:
        An array of the shape that all three broadcast to.
    Raises:
        InvalidArgumentError: `condition` is not bool, or the shapes do not broadcast.
    Example:
        >>> er.risc.where([True, False], [1, 2], 0)
        array([1, 0])
    """
    return ops.Select()(condition, *promote(x, y))


def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    """Clamp each element between two bounds.

    Args:
        x: An array or a number.
        min, max: The bounds, which are promoted and broadcast with `x`. None leaves that side open.
    Returns:
        `minimum(max, maximum(min, x))`.
    Raises:
        InvalidArgumentError: The shapes do not broadcast, or a bound is complex.
    Example:
        >>> er.risc.clip([-5, 1, 5], 0, 2)
        array([0, 1, 2])
    """
    if min is None and max is None:
        return astype(x, as_tensor(x).dtype)
    x = x if min is None else maximum(min, x)
    return x if max is None else minimum(max, x)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """Convert to another dtype. A float becomes an integer by truncating and saturating, and NaN becomes 0.

    Args:
        x: An array or a number.
        dtype: A NumPy dtype, a scalar type, or a name such as "bfloat16".
    Returns:
        An array of the same shape.
    Raises:
        InvalidArgumentError: The dtype is not supported.
    Example:
        >>> er.risc.astype([1.9, 300.0, np.nan], "int8")
        array([  1, 127,   0], dtype=int8)
    """
    x, dtype = as_tensor(x), dtypes.as_dtype(dtype)
    return x if isinstance(x, Value) and x.dtype == dtype else ops.Cast(dtype)(x)


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Add up the elements along some axes.

    Args:
        x: An array. Bools and narrow integers are summed in 64 bits.
        axis: An axis, several axes, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    Returns:
        The sums.
    Raises:
        InvalidArgumentError: An axis is out of range or repeated.
    Example:
        >>> er.risc.sum([[1, 2], [3, 4]], axis=0)
        array([4, 6])
    """
    return _reduce("sum", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Find the largest element along some axes.

    Args:
        x: An array.
        axis: An axis, several axes, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    Returns:
        The maxima, in the dtype of `x`. A NaN among the elements gives NaN.
    Raises:
        InvalidArgumentError: An axis is out of range, repeated or empty.
    Example:
        >>> er.risc.max([[1, 2], [3, 4]], axis=1)
        array([2, 4])
    """
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Find the smallest element along some axes.

    Args:
        x: An array.
        axis: An axis, several axes, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    Returns:
        The minima, in the dtype of `x`. A NaN among the elements gives NaN.
    Raises:
        InvalidArgumentError: An axis is out of range, repeated or empty.
    Example:
        >>> er.risc.min([[1, 2], [3, 4]], axis=1)
        array([1, 3])
    """
    return _reduce("min", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Average the elements along some axes.

    Args:
        x: An array. Integers and bools become float64.
        axis: An axis, several axes, or None for all.
        keepdims: Whether the reduced axes stay, with size 1.
    Returns:
        The means.
    Raises:
        InvalidArgumentError: An axis is out of range or repeated.
    Example:
        >>> er.risc.mean([[1, 2], [3, 4]], axis=1, keepdims=True)
        array([[1.5],
               [3.5]])
    """
    (x,) = promote(x, to_float=True)
    count = math.prod(x.shape[axis] for axis in normalize_axes("mean", axis, x.ndim))
    return astype(divide(sum(astype(x, dtypes.computed_in(x.dtype)), axis, keepdims=keepdims), count), x.dtype)


def _reduce(kind: Literal["sum", "max", "min"], x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    if kind == "sum" and x.dtype in dtypes.EXACT and x.dtype.itemsize < 8:
        x = astype(x, dtypes.uint64 if x.dtype.kind == "u" else dtypes.int64)
    op = Reduce(kind, normalize_axes(kind, axis, x.ndim))
    return Reshape(op.kept_shape(x.shape))(op(x)) if keepdims else op(x)
