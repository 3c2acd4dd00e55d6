"""Lowers the elementwise ops of `risc` to LLVM instructions, for both row rules and fused loops."""

import operator
from collections.abc import Callable

from llvmlite import ir

from embedrock import dtypes
from embedrock.backends.cpu.llvm import halves, polynomials
from embedrock.backends.cpu.llvm.expr import Expr, call_by_name, intrinsic, maximum, minimum, suffix
from embedrock.backends.cpu.llvm.kernel import Kernel
from embedrock.dtypes import DType
from embedrock.risc.graph import Op, Value
from embedrock.risc.ops.elementwise import Cast, Select


def lower(k: Kernel, value: Value, op: Op, *operands: Expr) -> Expr:
    """Emit `value = op(*operands)`. A 16-bit float is held as a float32 that is rounded after every op."""
    if isinstance(op, Select):
        return operands[0].where(*operands[1:])
    dtype = dtypes.computed_in(value.dtype)
    result = _cast(operands[0], dtype) if isinstance(op, Cast) else LOWERINGS[op.name](*operands)
    if value.dtype in dtypes.HALVES:
        result = halves.widen(halves.narrow(result, value.dtype, k.target), value.dtype, k.target)
    return result


def _cast(x: Expr, dtype: DType) -> Expr:
    converted = x.astype(dtype)
    if x.dtype.kind != "f" or dtype not in dtypes.INTEGERS:
        return converted
    name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{suffix(converted)}.{suffix(x)}"
    return converted.like(call_by_name(x.builder, name, converted.ir.type, x.ir))


def _abs(x: Expr) -> Expr:
    return intrinsic("fabs", x) if x.dtype.kind == "f" else (x < 0).where(-x, x)


def _right_shift(x: Expr, count: Expr) -> Expr:
    width = 8 * x.dtype.itemsize
    return count.below(width).where(x >> count, x >> width - 1 >> 1)


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Compute Python's `divmod`, whose quotient rounds down. As in NumPy, dividing integers by zero gives zeros."""
    if x.dtype.kind == "f":
        rest = x % y
        quotient = (y == 0).where(x / y, (x - rest) / y)
    else:
        traps = (y == 0) | (y == -1) if x.dtype.kind == "i" else y == 0  # the lowest integer / -1 overflows
        divisor = traps.where(1, y)
        quotient, rest = traps.where(x * y, x // divisor), x % divisor
    too_high = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = too_high.where(quotient - 1, quotient)
    if x.dtype.kind == "f":  # round to nearest; adding 0.5 first would round a large odd number up
        whole = intrinsic("floor", quotient)
        quotient = (quotient - whole > 0.5).where(whole + 1, whole)
    return quotient, too_high.where(rest + y, rest)


def _intrinsic(name: str) -> Callable[..., Expr]:
    return lambda *operands: intrinsic(name, *operands)


def _libm(name: str) -> Callable[[Expr], Expr]:
    """Make a lowering that calls the C library once for each lane, where LLVM has no intrinsic."""

    def call(x: Expr) -> Expr:
        symbol, result = name + "f" * (x.dtype == dtypes.float32), x.ir
        for lane in range(x.lanes):
            element = x.slice(lane, lane + 1).ir
            element = call_by_name(x.builder, symbol, element.type, element)
            result = element if x.lanes == 1 else x.builder.insert_element(result, element, ir.IntType(32)(lane))
        return x.like(result)

    return call


def _by_precision(float32: Callable[..., Expr], float64: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda x, *others: (float32 if x.dtype == dtypes.float32 else float64)(x, *others)


_exp = _by_precision(polynomials.exp, _intrinsic("exp"))
_log1p = _by_precision(polynomials.log1p, _libm("log1p"))

LOWERINGS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "fmod": operator.mod,
    "power": _by_precision(polynomials.power, _intrinsic("pow")),
    "maximum": maximum,
    "minimum": minimum,
    "negative": operator.neg,
    "abs": _abs,
    "sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt", "sin", "cos")},
    "exp": _exp,
    "expm1": _by_precision(polynomials.expm1, _libm("expm1")),
    "log": _by_precision(polynomials.log, _intrinsic("log")),
    "log1p": _log1p,
    "tanh": _by_precision(polynomials.tanh, _intrinsic("tanh")),
    "erf": _libm("erf"),
    "sigmoid": lambda x: 1 / (1 + _exp(-x)),
    "relu": lambda x: (x < 0).where(0, x),
    "softplus": lambda x: maximum(x, 0) + _log1p(_exp(-_abs(x))),
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "isfinite": lambda x: _abs(x) < float("inf"),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "right_shift": _right_shift,
}
