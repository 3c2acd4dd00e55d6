"""Turns off results too small for a normal float, each of which costs an x86 processor over a hundred cycles."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from embedrock.backends.cpu.llvm.expr import call_by_name
from embedrock.backends.cpu.llvm.kernel import POINTER, Kernel
from embedrock.backends.cpu.llvm.memory import Array
from embedrock.dtypes import int32

FLUSH_TO_ZERO = 1 << 15


@contextmanager
def flushing_subnormals(k: Kernel) -> Iterator[None]:
    """Functions called inside give zero instead. LLVM would move inline arithmetic across the change."""
    if not k.target.is_x86:
        yield
        return
    before, during = Array(k, k.stack(4), int32), Array(k, k.stack(4), int32)
    _control_register(k, "stmxcsr", before)
    during[0] = before[0] | FLUSH_TO_ZERO
    _control_register(k, "ldmxcsr", during)
    yield
    _control_register(k, "ldmxcsr", before)


def _control_register(k: Kernel, instruction: str, word: Array) -> None:
    call_by_name(k.builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), k.builder.inttoptr(word.address.ir, POINTER))
