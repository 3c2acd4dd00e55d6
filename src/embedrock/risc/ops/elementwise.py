"""Ops whose result depends, at each position, on the operands at that position. Their operands broadcast."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.dtypes import BOOL, COMPLEX, EXACT, FLOATS, INTEGERS, REAL, DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, Tensor, TensorType, Value
from embedrock.risc.ops.structure import broadcast_shape, unbroadcast


@dataclass(frozen=True)
class Elementwise(Op):
    """An op on operands of one dtype. Back ends lower it by `name`.

    `partials(g, result, *operands)` gives the operands' cotangents before broadcasting is undone.
    """

    label: str
    function: Callable[..., np.ndarray] = field(compare=False, repr=False)
    accepts: frozenset[DType] = field(compare=False, repr=False)
    partials: Callable[..., tuple[Value | None, ...]] | None = field(default=None, compare=False, repr=False)
    is_predicate: bool = field(default=False, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        if dtype not in self.accepts or any(operand.dtype != dtype for operand in operands):
            raise InvalidArgumentError(
                f"{self.name}: got {' and '.join(map(str, operands))}, "
                f"but needs one dtype out of {dtypes.names(self.accepts)}."
            )
        shape = broadcast_shape(self.name, *(operand.shape for operand in operands))
        return TensorType(dtypes.bool_ if self.is_predicate else dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result = self.function(*map(dtypes.widened, operands))
        return result if self.is_predicate else result.astype(operands[0].dtype, copy=False)

    def vjp(self, cotangent: Value, result: Value, *operands: Value) -> list[Value | None]:
        if self.partials is None:  # the op is piecewise constant
            return [None] * len(operands)
        pairs = zip(self.partials(cotangent, result, *operands), operands, strict=True)
        return [None if partial is None else unbroadcast(partial, operand.shape) for partial, operand in pairs]


@dataclass(frozen=True)
class Select(Op):
    """Takes `a` where `condition` holds and `b` elsewhere. A NaN on the side not chosen has no effect."""

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        if condition.dtype != dtypes.bool_ or a.dtype != b.dtype:
            raise InvalidArgumentError(f"where: needs a bool and two of one dtype, but got {condition}, {a} and {b}.")
        return TensorType(a.dtype, broadcast_shape("where", condition.shape, a.shape, b.shape))

    def evaluate(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def vjp(self, cotangent: Value, result: Value, condition: Value, a: Value, b: Value) -> list[Value | None]:
        return [None, *map(unbroadcast, _split(cotangent, condition), (a.shape, b.shape))]


@dataclass(frozen=True)
class Cast(Op):
    """Converts to `dtype`. Conversion to a float rounds to nearest, and conversion between integers wraps.

    A float becomes an integer by rounding toward zero and saturating, and NaN becomes 0.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.dtype in COMPLEX and self.dtype not in COMPLEX:
            x = x.real
        x = dtypes.widened(x)
        if x.dtype in FLOATS and self.dtype in INTEGERS:
            limits = np.iinfo(self.dtype)
            low, high = x <= float(limits.min), x >= float(limits.max + 1)
            inside = np.where(low | high | np.isnan(x), 0, x).astype(self.dtype)
            return np.where(low, self.dtype.type(limits.min), np.where(high, self.dtype.type(limits.max), inside))
        return x.astype(dtypes.computed_in(self.dtype)).astype(self.dtype, copy=False)

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Cast(x.dtype)(cotangent),)


def _split(g: Value, first: Tensor) -> tuple[Value, Value]:
    """Split the cotangent `g` between two operands: to the first where `first` holds, and to the second elsewhere."""
    zero = np.zeros((), g.dtype)
    return Select()(first, g, zero), Select()(first, zero, g)


def _power_partials(g: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
    one = np.ones((), x.dtype)  # substituted where the true partial is 0 but its formula would give 0 * inf
    return g * y * power(x, Select()(y == 0, one, y - 1)), g * z * log(Select()(x == 0, one, x))


def _erf(x: np.ndarray) -> Any:
    import scipy.special  # slow to import, and rarely needed

    return scipy.special.erf(x)


add = Elementwise("add", np.add, REAL | COMPLEX, lambda g, z, x, y: (g, g))
subtract = Elementwise("subtract", np.subtract, REAL | COMPLEX, lambda g, z, x, y: (g, -g))
multiply = Elementwise("multiply", np.multiply, REAL, lambda g, z, x, y: (g * y, g * x))
divide = Elementwise("divide", np.divide, FLOATS, lambda g, z, x, y: (g / y, -g * z / y))
fmod = Elementwise("fmod", np.fmod, FLOATS, lambda g, z, x, y: (g, g * (z - x) / y))
floor_divide = Elementwise("floor_divide", np.floor_divide, REAL)
remainder = Elementwise("remainder", np.remainder, REAL, lambda g, z, x, y: (g, -g * floor_divide(x, y)))
power = Elementwise("power", np.power, FLOATS, _power_partials)
maximum = Elementwise("maximum", np.maximum, REAL, lambda g, z, x, y: _split(g, x > y))
minimum = Elementwise("minimum", np.minimum, REAL, lambda g, z, x, y: _split(g, x < y))

negative = Elementwise("negative", np.negative, REAL | COMPLEX, lambda g, z, x: (-g,))
absolute = Elementwise("abs", np.abs, REAL, lambda g, z, x: (g * sign(x),))
sign: Elementwise = Elementwise("sign", np.sign, REAL)
floor = Elementwise("floor", np.floor, FLOATS)
ceil = Elementwise("ceil", np.ceil, FLOATS)
sqrt = Elementwise("sqrt", np.sqrt, FLOATS, lambda g, z, x: (g / (2 * z),))
exp = Elementwise("exp", np.exp, FLOATS, lambda g, z, x: (g * z,))
expm1 = Elementwise("expm1", np.expm1, FLOATS, lambda g, z, x: (g * exp(x),))
log = Elementwise("log", np.log, FLOATS, lambda g, z, x: (g / x,))
log1p = Elementwise("log1p", np.log1p, FLOATS, lambda g, z, x: (g / (1 + x),))
sin = Elementwise("sin", np.sin, FLOATS, lambda g, z, x: (g * cos(x),))
cos: Elementwise = Elementwise("cos", np.cos, FLOATS, lambda g, z, x: (-g * sin(x),))
tanh = Elementwise("tanh", np.tanh, FLOATS, lambda g, z, x: (g * (1 - z * z),))
sigmoid = Elementwise("sigmoid", lambda x: 1 / (1 + np.exp(-x)), FLOATS, lambda g, z, x: (g * z * (1 - z),))
relu = Elementwise("relu", lambda x: np.maximum(x, 0), FLOATS, lambda g, z, x: _split(g, z > 0)[:1])
softplus = Elementwise("softplus", lambda x: np.logaddexp(x, 0), FLOATS, lambda g, z, x: (g * sigmoid(x),))
erf = Elementwise("erf", _erf, FLOATS, lambda g, z, x: (g * (2 / math.sqrt(math.pi)) * exp(-x * x),))

equal = Elementwise("equal", np.equal, REAL | BOOL, is_predicate=True)
not_equal = Elementwise("not_equal", np.not_equal, REAL | BOOL, is_predicate=True)
less = Elementwise("less", np.less, REAL, is_predicate=True)
less_equal = Elementwise("less_equal", np.less_equal, REAL, is_predicate=True)
isfinite = Elementwise("isfinite", np.isfinite, FLOATS, is_predicate=True)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, EXACT)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, EXACT)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, EXACT)
invert = Elementwise("invert", np.invert, EXACT)
right_shift = Elementwise("right_shift", np.right_shift, INTEGERS)
