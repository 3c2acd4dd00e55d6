"""The RISC ops that work an element at a time."""

from collections.abc import Callable
from typing import Any

from embedrock import dtypes, risc
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, dtype_attribute, raw_op
from embedrock.risc.checks import tensor
from embedrock.risc.graph import Tensor, TensorType
from embedrock.risc.templates import named

__all__ = [
    "RiscAbs",
    "RiscAdd",
    "RiscBinaryArithmetic",
    "RiscBinaryComparison",
    "RiscBitcast",
    "RiscCast",
    "RiscCeil",
    "RiscCos",
    "RiscDiv",
    "RiscExp",
    "RiscFloor",
    "RiscImag",
    "RiscIsFinite",
    "RiscLog",
    "RiscLogicalAnd",
    "RiscLogicalNot",
    "RiscLogicalOr",
    "RiscMax",
    "RiscMin",
    "RiscMul",
    "RiscNeg",
    "RiscPow",
    "RiscReal",
    "RiscRem",
    "RiscSign",
    "RiscSub",
    "RiscUnary",
]

_Function = Callable[..., Tensor]
_KINDS = {"Floats": (dtypes.FLOATS, [-1.5, 4.0], [2.0, 2.0]), "Bools": (dtypes.BOOL, [True, False], [True, True])}
"""For each kind of input, its dtypes, and the `x` and `y` of the examples."""


def _unary(name: str, function: _Function, summary: str, gives: str, kind: str = "Floats") -> _Function:
    """Make a raw op that takes one of `_KINDS`. `gives` is the result that its docstring's example shows."""
    allowed, given, _ = _KINDS[kind]

    def op(x: Tensor) -> Tensor:
        """{summary}

        Args:
            x: {kind}, of any shape.
        Returns:
            The result for each element, in the shape of `x`.
        Raises:
            InvalidArgumentError: `x` has another dtype.
        Example:
            >>> er.raw_ops.{name}({x})
            array({gives})
        """
        return function(tensor("x", x, allowed))

    return raw_op(named(op, name, summary=summary, kind=kind, x=given, gives=gives))


def _binary(name: str, function: _Function, summary: str, gives: str, kind: str = "Floats") -> _Function:
    allowed, first, second = _KINDS[kind]

    def op(x: Tensor, y: Tensor) -> Tensor:
        """{summary}

        Args:
            x, y: {kind} of one dtype and one shape.
        Returns:
            The result for each pair of elements, of that dtype and shape.
        Raises:
            InvalidArgumentError: An input has another dtype, or the two differ in dtype or shape.
        Example:
            >>> er.raw_ops.{name}({x}, {y})
            array({gives})
        """
        return function(*_alike(x, y, allowed))

    return raw_op(named(op, name, summary=summary, kind=kind, x=first, y=second, gives=gives))


def _alike(x: Tensor, y: Tensor, allowed: frozenset[DType] = dtypes.FLOATS) -> tuple[Tensor, Tensor]:
    x, y = tensor("x", x, allowed), tensor("y", y, allowed)
    if TensorType.of(x) != TensorType.of(y):
        raise InvalidArgumentError(
            f"x is {TensorType.of(x)} and y is {TensorType.of(y)}, but they must have one dtype and one shape. "
            "Use RiscCast and RiscBroadcast, or er.risc, which does both."
        )
    return x, y


RiscAbs = _unary("RiscAbs", risc.abs, "Compute the absolute value.", "[1.5, 4. ]")
RiscCeil = _unary("RiscCeil", risc.ceil, "Round up to a whole number.", "[-1.,  4.]")
RiscCos = _unary("RiscCos", risc.cos, "Compute the cosine of `x` radians.", "[ 0.0707372 , -0.65364362]")
RiscExp = _unary("RiscExp", risc.exp, "Compute e to the power `x`.", "[ 0.22313016, 54.59815003]")
RiscFloor = _unary("RiscFloor", risc.floor, "Round down to a whole number.", "[-2.,  4.]")
RiscIsFinite = _unary("RiscIsFinite", risc.isfinite, "Test whether `x` is neither NaN nor infinite.", "[ True,  True]")
RiscLog = _unary("RiscLog", risc.log, "Compute the natural logarithm.", "[       nan, 1.38629436]")
RiscNeg = _unary("RiscNeg", risc.negative, "Compute `-x`.", "[ 1.5, -4. ]")
RiscSign = _unary("RiscSign", risc.sign, "Compute the sign: -1, 0 or 1, and NaN for NaN.", "[-1.,  1.]")
RiscLogicalNot = _unary("RiscLogicalNot", risc.logical_not, "Compute `not x`, for bools.", "[False,  True]", "Bools")

RiscAdd = _binary("RiscAdd", risc.add, "Compute `x + y`.", "[0.5, 6. ]")
RiscSub = _binary("RiscSub", risc.subtract, "Compute `x - y`.", "[-3.5,  2. ]")
RiscMul = _binary("RiscMul", risc.multiply, "Compute `x * y`.", "[-3.,  8.]")
RiscDiv = _binary("RiscDiv", risc.divide, "Compute `x / y`.", "[-0.75,  2.  ]")
RiscRem = _binary("RiscRem", risc.fmod, "Compute the remainder with the sign of `x`, like C's `fmod`.", "[-1.5,  0. ]")
RiscPow = _binary("RiscPow", risc.power, "Compute `x` to the power `y`, like C's `pow`.", "[ 2.25, 16.  ]")
RiscMax = _binary("RiscMax", risc.maximum, "Take the larger of `x` and `y`, or NaN if either is NaN.", "[2., 4.]")
RiscMin = _binary("RiscMin", risc.minimum, "Take the smaller of `x` and `y`, or NaN if either is NaN.", "[-1.5,  2. ]")
RiscLogicalAnd = _binary("RiscLogicalAnd", risc.logical_and, "Compute `x and y`, for bools.", "[ True, False]", "Bools")
RiscLogicalOr = _binary("RiscLogicalOr", risc.logical_or, "Compute `x or y`, for bools.", "[ True,  True]", "Bools")

_UNARY: dict[str, _Function] = {
    "ABL": risc.abs,  # TensorFlow's misspelling of ABS
    "ABS": risc.abs,
    "CEIL": risc.ceil,
    "COS": risc.cos,
    "EXP": risc.exp,
    "FLOOR": risc.floor,
    "IMAG": risc.imag,
    "LOG": risc.log,
    "NEG": risc.negative,
    "REAL": risc.real,
    "SIGN": risc.sign,
}
_ARITHMETIC: dict[str, _Function] = {
    "ADD": risc.add,
    "SUB": risc.subtract,
    "MUL": risc.multiply,
    "DIV": risc.divide,
    "REM": risc.fmod,
    "MIN": risc.minimum,
    "POW": risc.power,
}
_COMPARISONS: dict[str, _Function] = {
    "EQ": risc.equal,
    "NE": risc.not_equal,
    "GE": risc.greater_equal,
    "GT": risc.greater,
    "LE": risc.less_equal,
    "LT": risc.less,
}


@raw_op
def RiscUnary(x: Tensor, op_type: str) -> Tensor:
    """Apply `op_type` to each element: ABS (or ABL), CEIL, COS, EXP, FLOOR, IMAG, LOG, NEG, REAL or SIGN.

    Args:
        x: Floats.
        op_type: The function's name.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: `x` is not float, or `op_type` is unknown.
    Example:
        >>> er.raw_ops.RiscUnary([-1.5, 2.5], "FLOOR")
        array([-2.,  2.])
    """
    return choice("op_type", op_type, _UNARY)(tensor("x", x, dtypes.FLOATS))


@raw_op
def RiscBinaryArithmetic(x: Tensor, y: Tensor, op_type: str) -> Tensor:
    """Apply `op_type` to each pair of elements: ADD, SUB, MUL, DIV, REM, MIN or POW.

    Args:
        x, y: Floats of one dtype and one shape.
        op_type: The operation's name.
    Returns:
        An array of that shape and dtype.
    Raises:
        InvalidArgumentError: The inputs are not such floats, or `op_type` is unknown.
    Example:
        >>> er.raw_ops.RiscBinaryArithmetic([1.0, 2.0], [3.0, 4.0], "MUL")
        array([3., 8.])
    """
    return choice("op_type", op_type, _ARITHMETIC)(*_alike(x, y))


@raw_op
def RiscBinaryComparison(x: Tensor, y: Tensor, op_type: str) -> Tensor:
    """Compare each pair of elements by `op_type`, giving bools: EQ, NE, GE, GT, LE or LT.

    Args:
        x, y: Floats of one dtype and one shape.
        op_type: The comparison's name.
    Returns:
        Bools of that shape.
    Raises:
        InvalidArgumentError: The inputs are not such floats, or `op_type` is unknown.
    Example:
        >>> er.raw_ops.RiscBinaryComparison([1.0, 5.0], [3.0, 4.0], "LT")
        array([ True, False])
    """
    return choice("op_type", op_type, _COMPARISONS)(*_alike(x, y))


@raw_op
def RiscCast(x: Tensor, DstT: Any) -> Tensor:
    """Convert between any two dtypes. A float becomes an integer by truncating and saturating, and NaN becomes 0.

    Args:
        x: An array.
        DstT: The new dtype.
    Returns:
        An array of the same shape.
    Raises:
        InvalidArgumentError: The dtype is not supported.
    Example:
        >>> er.raw_ops.RiscCast([1.9, 300.0], "int8")
        array([  1, 127], dtype=int8)
    """
    return risc.astype(tensor("x", x), DstT)


@raw_op
def RiscBitcast(x: Tensor, DstT: Any) -> Tensor:
    """Read the bytes of `x` as `DstT`; neither may be bool. A narrower dtype adds a last axis, a wider one takes it.

    Args:
        x: An array.
        DstT: The new dtype.
    Returns:
        An array of that dtype.
    Raises:
        InvalidArgumentError: A dtype is bool, or the last axis does not make exactly one wider element.
    Example:
        >>> er.raw_ops.RiscBitcast(np.float32([1.0]), "int32")
        array([1065353216], dtype=int32)
    """
    return risc.bitcast(tensor("x", x), DstT)


@raw_op
def RiscReal(input: Tensor, Tout: Any = "float32") -> Tensor:
    """Take the real part of complex numbers, as float32 or float64.

    Args:
        input: Complex numbers.
        Tout: The result's dtype.
    Returns:
        Floats of the same shape.
    Raises:
        InvalidArgumentError: `input` is not complex, or `Tout` is another dtype.
    Example:
        >>> er.raw_ops.RiscReal([1 + 2j])
        array([1.], dtype=float32)
    """
    return _part(risc.real, input, Tout)


@raw_op
def RiscImag(input: Tensor, Tout: Any = "float32") -> Tensor:
    """Take the imaginary part of complex numbers, as float32 or float64.

    Args:
        input: Complex numbers.
        Tout: The result's dtype.
    Returns:
        Floats of the same shape.
    Raises:
        InvalidArgumentError: `input` is not complex, or `Tout` is another dtype.
    Example:
        >>> er.raw_ops.RiscImag([1 + 2j])
        array([2.], dtype=float32)
    """
    return _part(risc.imag, input, Tout)


def _part(function: _Function, input: Tensor, Tout: Any) -> Tensor:
    dtype = dtype_attribute("Tout", Tout, dtypes.FLOATS - dtypes.HALVES)
    return risc.astype(function(tensor("input", input, dtypes.COMPLEX)), dtype)
