"""Typed values inside a kernel, with Python's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

from embedrock import dtypes
from embedrock.dtypes import DType

Operand: TypeAlias = "Expr | float"
"""An `Expr` or a Python number. A number takes the dtype of the other operand."""


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """Return the LLVM type of `lanes` elements. 16-bit floats are held as their bits, in an integer type."""
    named = {dtypes.bool_: ir.IntType(1), dtypes.float32: ir.FloatType(), dtypes.float64: ir.DoubleType()}
    element = named.get(dtype) or ir.IntType(8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


class _Splat(ir.Constant):  # type: ignore[misc]
    """A vector of one constant. llvmlite would build, check and print each lane, which is much of a kernel's start."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.type, self.constant, self._element = ir.VectorType(element.type, lanes), [element], element

    def get_reference(self) -> str:
        return f"splat ({self._element})"


def _arithmetic(signed: str, unsigned: str, floating: str, *, reflected: bool = False) -> Callable[..., Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        x, y = unify(other, self) if reflected else unify(self, other)
        instruction = {"i": signed, "f": floating}.get(x.dtype.kind, unsigned)
        return x.like(getattr(x.builder, instruction)(x.ir, y.ir))

    return method


def _comparison(symbol: str) -> Callable[..., Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        x, y = unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"  # with a NaN, only != holds
        instruction = {"i": "icmp_signed", "f": floating}.get(x.dtype.kind, "icmp_unsigned")
        return x.like(getattr(x.builder, instruction)(symbol, x.ir, y.ir), dtypes.bool_)

    return method


class Expr:
    """A scalar, or a vector of `lanes` elements. In an operation with a vector, a scalar is broadcast.

    Integers wrap. `//` and `%` round toward zero, and a divisor of 0 kills the process.
    """

    def __init__(self, builder: Any, value: Any, dtype: DType, lanes: int = 1) -> None:
        self.builder, self.ir, self.dtype, self.lanes = builder, value, dtype, lanes

    def like(self, value: Any, dtype: DType | None = None) -> Expr:
        """Wrap an LLVM value that has as many lanes as this one."""
        return Expr(self.builder, value, self.dtype if dtype is None else dtype, self.lanes)

    def __bool__(self) -> NoReturn:
        raise TypeError("An Expr has no value while its kernel is generated: use `with k.when(...)`.")

    __add__, __radd__ = _arithmetic("add", "add", "fadd"), _arithmetic("add", "add", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "sub", "fsub"), _arithmetic("sub", "sub", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "mul", "fmul"), _arithmetic("mul", "mul", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "", "fdiv"), _arithmetic("", "", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv", "udiv", ""), _arithmetic("sdiv", "udiv", "", reflected=True)
    __lshift__, __rlshift__ = _arithmetic("shl", "shl", ""), _arithmetic("shl", "shl", "", reflected=True)
    __rshift__, __mod__ = _arithmetic("ashr", "lshr", ""), _arithmetic("srem", "urem", "frem")
    __and__, __or__ = _arithmetic("and_", "and_", ""), _arithmetic("or_", "or_", "")
    __xor__ = _arithmetic("xor", "xor", "")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Expr:
        return self.like(self.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == dtypes.bool_ else -1)

    def below(self, bound: Operand) -> Expr:
        """Test `0 <= self < bound` in one comparison. The bound must not be negative."""
        x, y = unify(self, bound)
        return x.like(x.builder.icmp_unsigned("<", x.ir, y.ir), dtypes.bool_)

    def where(self, chosen: Operand, other: Operand) -> Expr:
        """Select `chosen` where this condition holds, and `other` elsewhere."""
        x, y = unify(chosen, other, lanes=self.lanes)
        return x.like(self.builder.select(self.splat(x.lanes).ir, x.ir, y.ir))

    def splat(self, lanes: int) -> Expr:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if isinstance(self.ir, ir.Constant):
            return Expr(self.builder, _Splat(self.ir, lanes), self.dtype, lanes)
        single = ir.Constant(ir.VectorType(self.ir.type, 1), ir.Undefined)
        single = self.builder.insert_element(single, self.ir, ir.IntType(32)(0))
        repeated = self.builder.shuffle_vector(single, single, _Splat(ir.IntType(32)(0), lanes))
        return Expr(self.builder, repeated, self.dtype, lanes)

    def slice(self, start: int, stop: int) -> Expr:
        """Take the lanes from `start` up to `stop`."""
        if stop - start == self.lanes:
            return self
        if stop - start == 1:
            return Expr(self.builder, self.builder.extract_element(self.ir, ir.IntType(32)(start)), self.dtype)
        chosen = ir.Constant(llvm_type(dtypes.int32, stop - start), list(range(start, stop)))
        return Expr(self.builder, self.builder.shuffle_vector(self.ir, self.ir, chosen), self.dtype, stop - start)

    def reduce(self, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Reduce all lanes to a scalar with `combine`, in a fixed tree order."""
        if self.lanes == 1:
            return self
        half = 1 << (self.lanes - 1).bit_length() - 1
        low, high = self.slice(0, half), self.slice(half, self.lanes)
        if low.lanes == high.lanes:
            return combine(low, high).reduce(combine)
        return combine(low.reduce(combine), high.reduce(combine))

    def view(self, dtype: DType) -> Expr:
        """Read the same bits as another dtype of the same size."""
        return self.like(self.builder.bitcast(self.ir, llvm_type(dtype, self.lanes)), dtype)

    def astype(self, dtype: DType) -> Expr:
        """Convert as C does: a float that is out of an integer's range gives an undefined value."""
        if dtype == dtypes.bool_:
            return self if self.dtype == dtype else self != 0
        signed, source, target = self.dtype.kind == "i", self.ir.type, llvm_type(dtype, self.lanes)
        if source == target:
            return self.like(self.ir, dtype)
        wider = dtype.itemsize >= self.dtype.itemsize
        instruction = {
            (True, True): "fpext" if wider else "fptrunc",
            (True, False): "fptosi" if dtype.kind == "i" else "fptoui",
            (False, True): "sitofp" if signed else "uitofp",
            (False, False): ("sext" if signed else "zext") if wider else "trunc",
        }[self.dtype.kind == "f", dtype.kind == "f"]
        return self.like(getattr(self.builder, instruction)(self.ir, target), dtype)


def constant(builder: Any, number: Any, dtype: DType, lanes: int = 1) -> Expr:
    value = ir.Constant(llvm_type(dtype), float(number) if dtype.kind == "f" else int(number))
    return Expr(builder, value, dtype).splat(lanes)


def unify(*operands: Operand, lanes: int = 1) -> list[Expr]:
    """Convert the operands to one dtype and one number of lanes. Those that are `Expr` must already share a dtype."""
    typed = [x for x in operands if isinstance(x, Expr)]
    assert all(x.dtype == typed[0].dtype for x in typed), [x.dtype for x in typed]
    lanes = max(lanes, *(x.lanes for x in typed))
    return [
        x.splat(lanes) if isinstance(x, Expr) else constant(typed[0].builder, x, typed[0].dtype, lanes)
        for x in operands
    ]


def call_by_name(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function on LLVM values, declaring it on first use."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def suffix(x: Expr) -> str:
    """Return the type of `x` as it is spelt in the name of an overloaded intrinsic, such as "v8f32"."""
    element: str = llvm_type(x.dtype).intrinsic_name
    return element if x.lanes == 1 else f"v{x.lanes}{element}"


def intrinsic(name: str, *operands: Operand) -> Expr:
    """Call `llvm.<name>`, an intrinsic whose operands and result share one type."""
    x, *others = unify(*operands)
    return x.like(call_by_name(x.builder, f"llvm.{name}.{suffix(x)}", x.ir.type, x.ir, *(y.ir for y in others)))


def minimum(x: Operand, y: Operand) -> Expr:
    """Return the smaller operand, or NaN if either is NaN."""
    x, y = unify(x, y)
    return (((x < y) | (x != x)) if x.dtype.kind == "f" else x < y).where(x, y)


def maximum(x: Operand, y: Operand) -> Expr:
    """Return the larger operand, or NaN if either is NaN."""
    x, y = unify(x, y)
    return (((x > y) | (x != x)) if x.dtype.kind == "f" else x > y).where(x, y)


def multiply_add(x: Operand, y: Operand, z: Operand) -> Expr:
    """Compute `x * y + z`, with one rounding if the processor has a fused multiply-add."""
    x, y, z = unify(x, y, z)
    return intrinsic("fmuladd", x, y, z) if x.dtype.kind == "f" else x * y + z


def bit_length(x: Expr) -> Expr:
    zeros = call_by_name(x.builder, f"llvm.ctlz.{suffix(x)}", x.ir.type, x.ir, ir.IntType(1)(0))
    return 8 * x.dtype.itemsize - x.like(zeros)
