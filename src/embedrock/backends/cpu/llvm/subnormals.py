"""Controls a thread's floating-point mode. On x86, each subnormal result costs over a hundred cycles."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from embedrock.backends.cpu.llvm.expr import Expr, call_by_name
from embedrock.backends.cpu.llvm.kernel import POINTER, Kernel
from embedrock.backends.cpu.llvm.memory import Array
from embedrock.dtypes import int32

FLUSH_TO_ZERO = 1 << 15


def float_mode(k: Kernel) -> Expr:
    """Read this thread's rounding and flushing mode. It is 0 on processors other than x86."""
    word = Array(k, k.stack(4), int32)
    word[0] = 0
    _control_register(k, "stmxcsr", word)
    return k.word(word[0])


@contextmanager
def in_float_mode(k: Kernel, mode: Expr) -> Iterator[None]:
    """Set the mode for the functions called inside. Inline arithmetic is not covered, since LLVM may move it out."""
    words = Array(k, k.stack(8), int32)
    words[0], words[1] = mode.astype(int32), float_mode(k).astype(int32)
    _control_register(k, "ldmxcsr", words)
    yield
    _control_register(k, "ldmxcsr", words + 1)


def flushing_subnormals(k: Kernel) -> AbstractContextManager[None]:
    """Make the functions called inside flush subnormal results to zero."""
    return in_float_mode(k, float_mode(k) | FLUSH_TO_ZERO)


def _control_register(k: Kernel, instruction: str, word: Array) -> None:
    if k.target.is_x86:
        call_by_name(
            k.builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), k.builder.inttoptr(word.address.ir, POINTER)
        )
