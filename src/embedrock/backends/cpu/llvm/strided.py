"""Gathers, scatters and transposes, for vectors whose elements are not contiguous in memory."""

from llvmlite import ir

from embedrock import dtypes
from embedrock.backends.cpu.llvm import halves
from embedrock.backends.cpu.llvm.expr import Expr, call_by_name, llvm_type, suffix
from embedrock.backends.cpu.llvm.kernel import POINTER, Kernel
from embedrock.dtypes import DType


def gather(k: Kernel, addresses: Expr, dtype: DType, mask: Expr | None) -> Expr:
    """Load one element from each address. Lanes whose `mask` is false are not read, and are 0."""
    bits = k.constant(0, dtypes.bits_of(dtype), addresses.lanes)
    name = f"llvm.masked.gather.{suffix(bits)}.v{bits.lanes}p0"
    bits = bits.like(call_by_name(k.builder, name, bits.ir.type, *_access(k, addresses, mask), bits.ir))
    if dtype in dtypes.HALVES:
        return halves.widen(bits, dtype, k.target)
    return bits != 0 if dtype == dtypes.bool_ else bits.view(dtype)


def scatter(k: Kernel, addresses: Expr, dtype: DType, value: Expr, mask: Expr | None) -> None:
    """Store one element at each address. Lanes whose `mask` is false are not written."""
    if dtype in dtypes.HALVES:
        value = halves.narrow(value, dtype, k.target)
    bits = value.astype(dtypes.bits_of(dtype)) if dtype == dtypes.bool_ else value.view(dtypes.bits_of(dtype))
    name = f"llvm.masked.scatter.{suffix(bits)}.v{bits.lanes}p0"
    call_by_name(k.builder, name, ir.VoidType(), bits.ir, *_access(k, addresses, mask))


def transpose(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors whose side is a power of two. Each round interleaves the two halves of the list."""
    side, half = len(rows), len(rows) // 2
    orders = [[start + i // 2 + i % 2 * side for i in range(side)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [
            x.like(x.builder.shuffle_vector(x.ir, y.ir, ir.Constant(llvm_type(dtypes.int32, side), order)))
            for x, y in zip(rows[:half], rows[half:], strict=True)
            for order in orders
        ]
    return rows


def _access(k: Kernel, addresses: Expr, mask: Expr | None) -> tuple[object, object, object]:
    """Return the arguments that a gather and a scatter share: the pointers, their alignment and the mask."""
    pointers = k.builder.inttoptr(addresses.ir, ir.VectorType(POINTER, addresses.lanes))
    return pointers, ir.IntType(32)(1), (k.constant(True, dtypes.bool_, addresses.lanes) if mask is None else mask).ir
