"""The RISC ops that work an element at a time."""

from collections.abc import Callable
from typing import Any

from embedrock import dtypes, risc
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, dtype_attribute, raw_op
from embedrock.risc.checks import tensor
from embedrock.risc.graph import Tensor, TensorType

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


def _unary(name: str, function: _Function, meaning: str, allowed: frozenset[DType] = dtypes.FLOATS) -> _Function:
    def op(x: Tensor) -> Tensor:
        return function(tensor("x", x, allowed))

    return _named(op, name, meaning)


def _binary(name: str, function: _Function, meaning: str, allowed: frozenset[DType] = dtypes.FLOATS) -> _Function:
    def op(x: Tensor, y: Tensor) -> Tensor:
        return function(*_alike(x, y, allowed))

    return _named(op, name, meaning)


def _named(op: _Function, name: str, meaning: str) -> _Function:
    op.__name__ = op.__qualname__ = name
    op.__doc__ = meaning
    return raw_op(op)


def _alike(x: Tensor, y: Tensor, allowed: frozenset[DType] = dtypes.FLOATS) -> tuple[Tensor, Tensor]:
    x, y = tensor("x", x, allowed), tensor("y", y, allowed)
    if TensorType.of(x) != TensorType.of(y):
        raise InvalidArgumentError(
            f"x is {TensorType.of(x)} and y is {TensorType.of(y)}, but they must have one dtype and one shape. "
            "Use RiscCast and RiscBroadcast, or er.risc, which does both."
        )
    return x, y


RiscAbs = _unary("RiscAbs", risc.abs, "The magnitude.")
RiscCeil = _unary("RiscCeil", risc.ceil, "The least whole number not below `x`.")
RiscCos = _unary("RiscCos", risc.cos, "The cosine.")
RiscExp = _unary("RiscExp", risc.exp, "e to the power `x`.")
RiscFloor = _unary("RiscFloor", risc.floor, "The greatest whole number not above `x`.")
RiscIsFinite = _unary("RiscIsFinite", risc.isfinite, "False for NaN and the infinities.")
RiscLog = _unary("RiscLog", risc.log, "The natural logarithm.")
RiscNeg = _unary("RiscNeg", risc.negative, "`-x`.")
RiscSign = _unary("RiscSign", risc.sign, "-1, 0, 1 or NaN.")
RiscLogicalNot = _unary("RiscLogicalNot", risc.logical_not, "`not x`, of bools.", dtypes.BOOL)

RiscAdd = _binary("RiscAdd", risc.add, "`x + y`.")
RiscSub = _binary("RiscSub", risc.subtract, "`x - y`.")
RiscMul = _binary("RiscMul", risc.multiply, "`x * y`.")
RiscDiv = _binary("RiscDiv", risc.divide, "`x / y`.")
RiscRem = _binary("RiscRem", risc.fmod, "The remainder that has the sign of `x`, like `fmod` in C.")
RiscPow = _binary("RiscPow", risc.power, "`x` to the power `y`, like `pow` in C.")
RiscMax = _binary("RiscMax", risc.maximum, "The larger. A NaN on either side wins.")
RiscMin = _binary("RiscMin", risc.minimum, "The smaller. A NaN on either side wins.")
RiscLogicalAnd = _binary("RiscLogicalAnd", risc.logical_and, "`x and y`, of bools.", dtypes.BOOL)
RiscLogicalOr = _binary("RiscLogicalOr", risc.logical_or, "`x or y`, of bools.", dtypes.BOOL)

_UNARY: dict[str, _Function] = {
    "ABL": risc.abs,  # sic, in TensorFlow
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
    """`op_type` is ABS (or ABL), CEIL, COS, EXP, FLOOR, IMAG, LOG, NEG, REAL or SIGN."""
    return choice("op_type", op_type, _UNARY)(tensor("x", x, dtypes.FLOATS))


@raw_op
def RiscBinaryArithmetic(x: Tensor, y: Tensor, op_type: str) -> Tensor:
    """`op_type` is ADD, SUB, MUL, DIV, REM, MIN or POW."""
    return choice("op_type", op_type, _ARITHMETIC)(*_alike(x, y))


@raw_op
def RiscBinaryComparison(x: Tensor, y: Tensor, op_type: str) -> Tensor:
    """Bools. `op_type` is EQ, NE, GE, GT, LE or LT."""
    return choice("op_type", op_type, _COMPARISONS)(*_alike(x, y))


@raw_op
def RiscCast(x: Tensor, DstT: Any) -> Tensor:
    """Between any two dtypes. A float becomes an integer by truncating and saturating, and NaN becomes 0."""
    return risc.astype(tensor("x", x), DstT)


@raw_op
def RiscBitcast(x: Tensor, DstT: Any) -> Tensor:
    """The bytes of `x` read as `DstT`; neither may be bool. A narrower dtype adds a last axis, a wider one takes it."""
    return risc.bitcast(tensor("x", x), DstT)


@raw_op
def RiscReal(input: Tensor, Tout: Any = "float32") -> Tensor:
    """The real part of complex numbers, as float32 or float64."""
    return _part(risc.real, input, Tout)


@raw_op
def RiscImag(input: Tensor, Tout: Any = "float32") -> Tensor:
    """The imaginary part of complex numbers, as float32 or float64."""
    return _part(risc.imag, input, Tout)


def _part(function: _Function, input: Tensor, Tout: Any) -> Tensor:
    dtype = dtype_attribute("Tout", Tout, dtypes.FLOATS - dtypes.HALVES)
    return risc.astype(function(tensor("input", input, dtypes.COMPLEX)), dtype)
