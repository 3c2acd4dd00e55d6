"""Arithmetic that Triton lacks, or by default only approximates.

Transcendental functions go through float64. Those of libdevice would be faster, but the interpreter cannot run them.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# Triton chose its mode when it was imported, so ask one of its functions and not the environment.
INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))


@triton.jit
def narrow(x, TYPE: tl.constexpr):
    """Round to the nearest value of `TYPE`, with ties to even."""
    if tl.bfloat16 == TYPE:  # by hand, because the interpreter's conversion truncates
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(TYPE)
    return result


@triton.jit
def widen(x, TYPE: tl.constexpr):
    if x.dtype == tl.bfloat16:  # by hand, because the interpreter's conversion loses denormal numbers
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(TYPE)


@triton.jit
def saturate(x, TYPE: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr):
    """Convert a float to an integer, clamped from `LOW` to `HIGH`. NaN becomes 0."""
    wide = x.to(tl.float64)
    below, above = wide <= tl.full((), LOW * 1.0, tl.float64), wide >= tl.full((), HIGH + 1.0, tl.float64)
    inside = tl.where(below | above | (x != x), 0, x).to(TYPE)
    return tl.where(below, tl.full((), LOW, TYPE), tl.where(above, tl.full((), HIGH, TYPE), inside))


@triton.jit
def divide(x, y):
    if x.dtype == tl.float32:
        x, y = tl.broadcast(x, y)
        result = tl.div_rn(x, y)
    else:
        result = x / y
    return result


@triton.jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def expm1(x):
    """Compute eˣ - 1 by Kahan's method, in which the rounding error of `u` cancels in the quotient."""
    u = tl.exp(x)
    return tl.where(u == 1, x, tl.where(tl.abs(x) > 1, u - 1, (u - 1) * x / tl.log(u)))


@triton.jit
def log1p(x):
    u = 1 + x
    return tl.where(u == 1, x, tl.where(x > 1, tl.log(u), tl.log(u) * x / (u - 1)))


@triton.jit
def tanh(x):
    t = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, t, -t) / (t + 2)


@triton.jit
def softplus(x):
    return tl.where(x > 0, x, 0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def power(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, tl.exp(y * tl.log(tl.abs(x))))
    whole = tl.floor(y) == y
    odd = whole & (tl.floor(y / 2) != y / 2)
    undefined = (x < 0) & (x > -float("inf")) & ~whole
    return tl.where(undefined, float("nan"), tl.where((x < 0) & odd, -size, size))


@triton.jit
def fmod(x, y):
    """Compute C's `fmod`, exactly. The interpreter's `%` is that, but a GPU's is `x - trunc(x / y) * y`."""
    x, y = tl.broadcast(x, y)
    return x % y if INTERPRETED else libdevice.fmod(x, y)


@triton.jit
def floor_divmod(x, y):
    """Compute Python's `divmod`. As in NumPy, dividing integers by zero gives zeros."""
    if x.dtype.is_floating():
        rest = fmod(x, y)
        quotient = tl.where(y == 0, x / y, (x - rest) / y)
    else:
        trivial = (y == 0) | ((y < 0) & (y + 1 == 0))  # the least integer over -1 is undefined on a GPU too
        divisor = tl.where(trivial, 1, y)
        quotient, rest = tl.where(trivial, x * y, x // divisor), x % divisor
    too_high = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = tl.where(too_high, quotient - 1, quotient)
    if x.dtype.is_floating():  # round to nearest; adding 0.5 first would round a large odd number up
        whole = tl.floor(quotient)
        quotient = tl.where(quotient - whole > 0.5, whole + 1, whole)
    return quotient, tl.where(too_high, rest + y, rest)


@triton.jit
def negative(x):
    """Negate `x`. Triton's own negation is `0 - x`, which never gives -0.0."""
    return x * -1.0 if x.dtype.is_floating() else -x


@triton.jit
def invert(x):
    """Invert the bits of `x`. The interpreter's own `~` fails on unsigned integers."""
    return ~x if x.dtype == tl.int1 else -x - 1


@triton.jit
def right_shift(x, count):
    LAST: tl.constexpr = x.dtype.primitive_bitwidth - 1
    within = (count >= 0) & (count <= LAST)
    return tl.where(within, x >> tl.where(within, count, 0), x >> LAST >> 1)


@triton.jit
def row_max(x, inside):
    """Take each row's maximum over the columns `inside` it. Unlike `tl.max`, it propagates NaN."""
    filled = tl.where(inside, x, tl.min(x, 1, keep_dims=True))
    return (tl.max(filled, 1, keep_dims=True) + tl.sum(tl.where(filled != filled, x, 0), 1, keep_dims=True)).to(x.dtype)


@triton.jit
def row_min(x, inside):
    filled = tl.where(inside, x, tl.max(x, 1, keep_dims=True))
    return (tl.min(filled, 1, keep_dims=True) + tl.sum(tl.where(filled != filled, x, 0), 1, keep_dims=True)).to(x.dtype)
