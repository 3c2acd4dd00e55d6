"""The builder of one function: its control flow, its variables and its calls."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from embedrock import dtypes
from embedrock.backends.cpu.llvm import expr
from embedrock.backends.cpu.llvm.expr import Expr, Operand, call_by_name, llvm_type
from embedrock.backends.cpu.llvm.target import Target
from embedrock.dtypes import DType, int64

WORD = llvm_type(int64)
POINTER = ir.PointerType()
TILE_REGISTERS = 8  # half of x86's sixteen, which leaves the rest for operands


@dataclass(frozen=True, eq=False)
class Columns:
    """The part of a row that one vector holds."""

    start: Expr | int
    lanes: int


class Variable:
    """A mutable value, which loops and branches may assign. LLVM promotes it to a register."""

    def __init__(self, pointer: Any, initial: Expr) -> None:
        self._pointer, self._initial = pointer, initial
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._initial.like(self._initial.builder.load(self._pointer))

    @value.setter
    def value(self, value: Operand) -> None:
        self._initial.builder.store(expr.unify(value, self._initial)[0].ir, self._pointer)


class Kernel:
    """Builds one function. Its arguments and its result are int64, which is also the dtype of an address."""

    def __init__(self, name: str, arity: int, target: Target) -> None:
        self.target = target
        self.module = ir.Module(name)
        self.module.triple = target.triple
        self.dependencies: list[object] = []
        """The objects whose addresses the code holds, which must stay alive as long as it does."""
        function = ir.Function(self.module, ir.FunctionType(WORD, [WORD] * arity), name)
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self._exits: list[Any] = []
        self.arguments = [Expr(self.builder, argument, int64) for argument in function.args]

    min, max = staticmethod(expr.minimum), staticmethod(expr.maximum)
    multiply_add, bit_length = staticmethod(expr.multiply_add), staticmethod(expr.bit_length)

    def constant(self, number: Any, dtype: DType = int64, lanes: int = 1) -> Expr:
        return expr.constant(self.builder, number, dtype, lanes)

    def word(self, x: Operand) -> Expr:
        return x.astype(int64) if isinstance(x, Expr) else self.constant(x)

    def iota(self, lanes: int, dtype: DType = int64) -> Expr:
        """Return the vector 0, 1, 2 and so on."""
        numbers = ir.Constant(llvm_type(dtype, lanes), list(range(lanes)) if lanes > 1 else 0)
        return Expr(self.builder, numbers, dtype, lanes)

    def variable(self, initial: Operand) -> Variable:
        initial = initial if isinstance(initial, Expr) else self.constant(initial)
        return Variable(self._entry.alloca(initial.ir.type), initial)

    def stack(self, size: int) -> Expr:
        """Allocate `size` bytes on the stack, until the function returns, and return their address."""
        memory = self._entry.alloca(ir.ArrayType(ir.IntType(8), size))
        memory.align = 64
        return Expr(self.builder, self.builder.ptrtoint(memory, WORD), int64)

    @contextmanager
    def when(self, condition: Expr, *, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.ir, likely):
            yield

    @contextmanager
    def while_(self, condition: Callable[[], Expr]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        self._exits.append(after)
        yield
        self._exits.pop()
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Expr]:
        index = self.variable(self.word(start))
        with self.while_(lambda: index.value < stop):
            yield index.value
            index.value += step

    def tiles(self, width: int, dtype: DType) -> Iterator[Columns]:
        """Split a row into tiles that fit in the registers.

        With two whole tiles or more, the caller's body is a loop.
        """
        lanes = TILE_REGISTERS * self.target.vector_bytes // max(dtypes.computed_in(dtype).itemsize, 4)
        whole = width - width % lanes
        if whole > lanes:
            with self.loop(0, whole, lanes) as start:
                yield Columns(start, lanes)
        elif whole:
            yield Columns(0, lanes)
        if width > whole:
            yield Columns(whole, width - whole)

    def strips(self, start: Operand, stop: Expr, lanes: int) -> Iterator[tuple[Columns, Expr | None]]:
        """Split a range into vectors: a loop over the whole ones, with no mask, and then the remainder with a mask."""
        whole = stop - ((stop - start) & lanes - 1)
        with self.loop(start, whole, lanes) as index:
            yield Columns(index, lanes), None
        with self.when(whole < stop):
            yield Columns(whole, lanes), self.iota(lanes) < stop - whole

    def break_(self) -> None:
        self.builder.branch(self._exits[-1])

    def return_(self, result: Operand = 0) -> None:
        self.builder.ret(self.word(result).ir)

    def address_of(self, function: Any) -> Expr:
        """Return the address of a compiled `Function`, and keep it loaded. An address is returned unchanged."""
        if isinstance(function, Expr | int):
            return self.word(function)
        self.dependencies.append(function)
        return self.word(function.address)

    def call(self, function: Any, *arguments: Operand) -> Expr:
        """Call a compiled `Function`, or the function at an address. Its arguments and result are int64."""
        signature = ir.FunctionType(WORD, [WORD] * len(arguments))
        pointer = self.builder.inttoptr(self.address_of(function).ir, signature.as_pointer())
        return Expr(self.builder, self.builder.call(pointer, [self.word(x).ir for x in arguments]), int64)

    def call_c(self, name: str, *arguments: Operand) -> Expr:
        """Call a function of the C library, or of Python's, that takes pointers and sizes."""
        return self.call(ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value, *arguments)

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.target.is_x86:
            call_by_name(self.builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:
            call_by_name(self.builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
