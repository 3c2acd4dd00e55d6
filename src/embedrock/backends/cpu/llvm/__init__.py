"""A thin builder over LLVM: kernels are Python functions that read like the loops they emit."""

from embedrock.backends.cpu.llvm.expr import Expr, Operand
from embedrock.backends.cpu.llvm.jit import Function, cold_kernel, kernel
from embedrock.backends.cpu.llvm.kernel import Columns, Kernel
from embedrock.backends.cpu.llvm.memory import CACHE_LINE, Array, Field, Record, Rows

__all__ = [
    "CACHE_LINE",
    "Array",
    "Columns",
    "Expr",
    "Field",
    "Function",
    "Kernel",
    "Operand",
    "Record",
    "Rows",
    "cold_kernel",
    "kernel",
]
