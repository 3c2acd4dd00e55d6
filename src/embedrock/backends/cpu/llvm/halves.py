"""Conversions between float32 and the bits of 16-bit floats.

They use integer arithmetic wherever LLVM would call a helper function that the process may not have.
"""

from llvmlite import ir

from embedrock import dtypes
from embedrock.backends.cpu.llvm.expr import Expr, minimum
from embedrock.backends.cpu.llvm.target import Target
from embedrock.dtypes import DType, float32, uint16, uint32

_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23


def widen(bits: Expr, dtype: DType, target: Target) -> Expr:
    """Convert the 16 bits of a `dtype` value to float32."""
    if dtype == dtypes.bfloat16:
        return (bits.astype(uint32) << 16).view(float32)
    if target.converts_float16:
        half = bits.builder.bitcast(bits.ir, _vector(ir.HalfType(), bits.lanes))
        return bits.like(bits.builder.fpext(half, _vector(ir.FloatType(), bits.lanes)), float32)
    bits = bits.astype(uint32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.view(dtypes.int32).astype(float32) * 2.0**-24).view(uint32)
    others = (magnitude >= 0x7C00).where(magnitude << 13 | _INFINITY, (magnitude << 13) + _REBIAS)
    return ((magnitude < 0x400).where(subnormal, others) | (bits & 0x8000) << 16).view(float32)


def narrow(x: Expr, dtype: DType, target: Target) -> Expr:
    """Round the float32 `x` to the nearest `dtype` value, with ties to even, and return its 16 bits."""
    bits = x.view(uint32)
    if dtype == dtypes.bfloat16:
        return (x != x).where(0x7FC0, _drop_bits(bits, 16)).astype(uint16)
    if target.converts_float16:
        half = x.builder.fptrunc(x.ir, _vector(ir.HalfType(), x.lanes))
        return x.like(half).view(uint16)
    magnitude = bits & 0x7FFFFFFF
    # The last bit of 0.5 is worth float16's smallest step, so adding it rounds a subnormal into place.
    subnormal = (magnitude.view(float32) + 0.5).view(uint32) - 0x3F000000
    normal = minimum(_drop_bits(magnitude - _REBIAS, 13), 0x7C00)
    result = (x != x).where(0x7E00, (magnitude < _REBIAS + (1 << 23)).where(subnormal, normal))
    return (result | (bits >> 16) & 0x8000).astype(uint16)


def _drop_bits(bits: Expr, count: int) -> Expr:
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _vector(element: object, lanes: int) -> object:
    return element if lanes == 1 else ir.VectorType(element, lanes)
