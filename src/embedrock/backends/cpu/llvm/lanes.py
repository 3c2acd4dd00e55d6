"""Operations that look across the lanes of a vector."""

from llvmlite import ir

from embedrock.backends.cpu.llvm.expr import Expr, call_by_name, constant, llvm_type, suffix
from embedrock.backends.cpu.llvm.kernel import POINTER, WORD
from embedrock.dtypes import DType, bool_, int64


def bit_mask(flags: Expr) -> Expr:
    """Pack a vector of bools into an int64, with lane `i` as bit `i`."""
    bits = flags.builder.bitcast(flags.ir, ir.IntType(flags.lanes))
    return Expr(flags.builder, flags.builder.zext(bits, WORD), int64)


def lowest_bit(mask: Expr) -> Expr:
    """Return the position of an int64's lowest set bit, or 64 if it is 0."""
    return mask.like(call_by_name(mask.builder, "llvm.cttz.i64", WORD, mask.ir, ir.IntType(1)(0)))


def gather(addresses: Expr, dtype: DType) -> Expr:
    """Load one element from each lane's address, which may have any alignment."""
    builder, lanes = addresses.builder, addresses.lanes
    result = constant(builder, 0, dtype, lanes)
    pointers, every = builder.inttoptr(addresses.ir, ir.VectorType(POINTER, lanes)), constant(builder, 1, bool_, lanes)
    name = f"llvm.masked.gather.{suffix(result)}.v{lanes}p0"
    return result.like(call_by_name(builder, name, result.ir.type, pointers, ir.IntType(32)(1), every.ir, result.ir))


def split_lanes(x: Expr, dtype: DType) -> Expr:
    """Read the same bytes as the lanes of a dtype of another size."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return Expr(x.builder, x.builder.bitcast(x.ir, llvm_type(dtype, lanes)), dtype, lanes)
