"""Vectorised float32 exponentials and logarithms, for which LLVM would call the C library once for each lane.

Each reduces its argument to a short interval and sums a Taylor series there. NaN, infinities and overflow follow C. The
error bounds are in units in the last place (ulp), hold with or without fused multiply-add, and are tested.
"""

import math
from collections.abc import Sequence

import numpy as np

from embedrock.backends.cpu.llvm.expr import Expr, intrinsic, maximum, multiply_add, unify
from embedrock.dtypes import float32, float64, int32

LN2 = math.log(2)
LN2_HIGH = math.floor(LN2 * 2**15) / 2**15  # it has so few bits that its product with any exponent is exact
LN2_LOW = LN2 - LN2_HIGH
UNDERFLOW, OVERFLOW = -104.0, 89.0  # beyond these, exp is 0 or infinite in float32
SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
INF, NAN = math.inf, math.nan


def exp(x: Expr) -> Expr:
    """Compute eˣ to within 1.5 ulp."""
    vanishes = x < UNDERFLOW  # computing a result that underflows takes some processors a hundred cycles
    n, rest = _exp_parts(vanishes.where(0, x), degree=7)
    return vanishes.where(0, (rest + 1) * _two_to(n >> 1) * _two_to(n - (n >> 1)))  # 2ⁿ itself may be out of range


def expm1(x: Expr) -> Expr:
    """Compute eˣ - 1 to within 2.5 ulp."""
    n, rest = _exp_parts((x < -20).where(-20, x), degree=7)
    half = _two_to(n - 1)
    return (n == 0).where(rest, 2 * multiply_add(half, rest, half - 0.5))


def tanh(x: Expr) -> Expr:
    """Compute tanh(x) to within 3 ulp."""
    size = intrinsic("fabs", x)
    grown = expm1(2 * (size > 10).where(10, size))
    return intrinsic("copysign", grown / (grown + 2), x)


def log(x: Expr) -> Expr:
    """Compute log(x) to within 1 ulp."""
    n, rest = _log_parts(x)
    return _log_edges(x, multiply_add(n, LN2_HIGH, multiply_add(n, LN2_LOW, _log1p_near_zero(rest, terms=4))))


def log1p(x: Expr) -> Expr:
    """Compute log(1 + x) to within 2 ulp."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + (lost == lost).where(lost, 0)


def power(x: Expr, y: Expr) -> Expr:
    """Compute `x ** y` to within 0.51 ulp, and so exactly where the true result is a float32.

    `y log x` is computed in float64, because exp magnifies its error.
    """
    x, y = unify(x, y)
    size = intrinsic("fabs", x)
    n, rest = (part.astype(float64) for part in _log_parts(size))
    logarithm = _log_edges(size.astype(float64), multiply_add(n, LN2, _log1p_near_zero(rest, terms=7)))
    n, rest = _exp_parts(maximum(y.astype(float64) * logarithm, UNDERFLOW), degree=9)
    result = ((rest + 1) * _two_to(n)).astype(float32)

    is_whole = intrinsic("floor", y) == y
    is_odd = is_whole & (2 * intrinsic("floor", 0.5 * y) != y)
    result = ((y == 0) | (size == 1) & is_whole | (x == 1)).where(1, result)
    return ((x < 0) & (size < INF) & ~is_whole).where(NAN, is_odd.where(intrinsic("copysign", result, x), result))


def _exp_parts(x: Expr, degree: int) -> tuple[Expr, Expr]:
    """Return the integer n and the `rest` with eˣ = 2ⁿ (1 + rest). eˣ must not underflow."""
    x = (x > OVERFLOW).where(OVERFLOW, x)
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    shift = 1.5 * 2.0 ** np.finfo(x.dtype).nmant  # adding it rounds to an integer, which lands in the low bits
    shifted = multiply_add(x, 1 / LN2, shift)
    whole = shifted - shift
    r = multiply_add(whole, -LN2_LOW, multiply_add(whole, -LN2_HIGH, x))
    series = _horner(r, [1 / math.factorial(i) for i in range(2, degree + 1)])
    return shifted.view(integer) - int(np.array(shift, x.dtype).view(integer)), multiply_add(r * r, series, r)


def _two_to(n: Expr) -> Expr:
    limits = np.finfo(f"float{8 * n.dtype.itemsize}")
    return (n + (limits.maxexp - 1) << limits.nmant).view(limits.dtype)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """Return the whole number n and the `rest` with x = 2ⁿ (1 + rest), where 1 + rest is between √½ and √2."""
    is_subnormal = x < float(np.finfo(np.float32).smallest_normal)
    bits = is_subnormal.where(x * 2.0**23, x).view(int32)
    n = bits - SQRT_HALF_BITS >> 23
    return is_subnormal.where(n - 23, n).astype(float32), (bits - (n << 23)).view(float32) - 1


def _log1p_near_zero(f: Expr, terms: int) -> Expr:
    """Compute log(1 + f) as 2 atanh(f / (2 + f)), arranged so that the leading term is `f` itself, which is exact."""
    s = f / (2 + f)
    tail = s * s * _horner(s * s, [2 / (2 * i + 3) for i in range(terms)])
    half_square = 0.5 * f * f
    return f + multiply_add(s, half_square + tail, -half_square)


def _log_edges(x: Expr, logarithm: Expr) -> Expr:
    return (x < INF).where((x > 0).where(logarithm, (x < 0).where(NAN, x * 0 - INF)), x)


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = multiply_add(x, total, coefficient)
    return total
