"""Operations that look across the lanes of a vector."""

from llvmlite import ir

from embedrock.backends.cpu.llvm.expr import Expr, call_by_name, llvm_type
from embedrock.backends.cpu.llvm.kernel import WORD
from embedrock.dtypes import DType, int64


def bit_mask(flags: Expr) -> Expr:
    """Pack a vector of bools into an int64, with lane `i` as bit `i`."""
    bits = flags.builder.bitcast(flags.ir, ir.IntType(flags.lanes))
    return Expr(flags.builder, flags.builder.zext(bits, WORD), int64)


def lowest_bit(mask: Expr) -> Expr:
    """Return the position of an int64's lowest set bit, or 64 if it is 0."""
    return mask.like(call_by_name(mask.builder, "llvm.cttz.i64", WORD, mask.ir, ir.IntType(1)(0)))


def split_lanes(x: Expr, dtype: DType) -> Expr:
    """Read the same bytes as more lanes of a narrower dtype."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return Expr(x.builder, x.builder.bitcast(x.ir, llvm_type(dtype, lanes)), dtype, lanes)
