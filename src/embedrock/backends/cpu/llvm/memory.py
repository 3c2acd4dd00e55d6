"""Typed views of memory inside a kernel: arrays, rows and records."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from llvmlite import ir

from embedrock import dtypes
from embedrock.backends.cpu.llvm import halves
from embedrock.backends.cpu.llvm.expr import Expr, Operand, call_by_name, llvm_type, suffix, unify
from embedrock.backends.cpu.llvm.kernel import POINTER, WORD, Columns, Kernel
from embedrock.dtypes import DType, int64

CACHE_LINE = 64
_I32 = ir.IntType(32)


class Array:
    """Elements of `dtype` at an address of any alignment, indexed by position or by `Columns`.

    16-bit floats are read as float32 and rounded when written. Nothing is bounds-checked.
    """

    def __init__(self, k: Kernel, address: Operand, dtype: DType = int64, *, aligned: bool = False) -> None:
        self.k, self.address, self.dtype = k, k.word(address), dtype
        self.aligned = aligned
        """Whether the array is known to span as few cache lines as possible. Only prefetching uses it."""
        self._stored = dtypes.bits_of(dtype) if dtype in dtypes.HALVES | dtypes.BOOL else dtype

    @classmethod
    def constant(cls, k: Kernel, array: np.ndarray) -> Array:
        k.dependencies.append(array)
        return cls(k, array.ctypes.data, array.dtype)

    def __add__(self, count: Operand) -> Array:
        """Return the array that starts `count` elements later."""
        return Array(self.k, self.address + self.k.word(count) * self.dtype.itemsize, self.dtype)

    def __getitem__(self, index: Operand | Columns) -> Expr:
        return self.load(index if isinstance(index, Columns) else Columns(self.k.word(index), 1))

    def __setitem__(self, index: Operand | Columns, value: Operand) -> None:
        self.store(index if isinstance(index, Columns) else Columns(self.k.word(index), 1), value)

    def load(self, columns: Columns, mask: Expr | None = None) -> Expr:
        """Load these columns. Lanes whose `mask` is false are not read, and are 0."""
        builder, pointer = self.k.builder, self._pointer(columns.start)
        bits = self.k.constant(0, self._stored, columns.lanes)
        if mask is None:
            bits = bits.like(builder.load(pointer, align=1, typ=bits.ir.type))
        else:
            name = f"llvm.masked.load.{suffix(bits)}.p0"
            bits = bits.like(call_by_name(builder, name, bits.ir.type, pointer, _I32(1), mask.ir, bits.ir))
        return halves.widen(bits, self.dtype, self.k.target) if self.dtype in dtypes.HALVES else bits.astype(self.dtype)

    def store(self, columns: Columns, value: Operand, mask: Expr | None = None) -> None:
        """Store into these columns. Lanes whose `mask` is false are not written."""
        value, _ = unify(value, self.k.constant(0, dtypes.computed_in(self.dtype)), lanes=columns.lanes)
        is_half = self.dtype in dtypes.HALVES
        bits = halves.narrow(value, self.dtype, self.k.target) if is_half else value.astype(self._stored)
        builder, pointer = self.k.builder, self._pointer(columns.start)
        if mask is None:
            builder.store(bits.ir, pointer, align=1)
        else:
            name = f"llvm.masked.store.{suffix(bits)}.p0"
            call_by_name(builder, name, ir.VoidType(), bits.ir, pointer, _I32(1), mask.ir)

    def prefetch(self, columns: Columns, *, write: bool = False, level: int = 1) -> None:
        """Start to bring these columns into the cache of this level. It cannot fault, whatever the address."""
        offsets = set(range(0, columns.lanes, CACHE_LINE // self.dtype.itemsize))
        if not self.aligned:  # a large NumPy array starts 16 bytes into a line, so each row spans one more
            offsets.add(columns.lanes - 1)
        for offset in sorted(offsets):
            hints = _I32(int(write)), _I32(4 - level), _I32(1)
            call_by_name(
                self.k.builder, "llvm.prefetch.p0", ir.VoidType(), self._pointer(columns.start + offset), *hints
            )

    def _pointer(self, index: Operand) -> Any:
        base = self.k.builder.inttoptr(self.address.ir, POINTER)
        return self.k.builder.gep(base, [self.k.word(index).ir], source_etype=llvm_type(self._stored))


class Rows:
    """A matrix whose rows lie `stride` bytes apart. `rows[i]` is an `Array`."""

    def __init__(self, k: Kernel, address: Operand, stride: Operand, dtype: DType, *, aligned: bool = False) -> None:
        self.k, self.address, self.stride, self.dtype, self.aligned = k, address, stride, dtype, aligned

    def __getitem__(self, row: Operand) -> Array:
        return Array(self.k, self.k.word(row) * self.stride + self.address, self.dtype, aligned=self.aligned)


class Atomic:
    """An int64 that threads share. Every access is sequentially consistent."""

    def __init__(self, k: Kernel, address: Expr) -> None:
        self._k, self._pointer = k, k.builder.inttoptr(address.ir, WORD.as_pointer())

    def load(self) -> Expr:
        return Expr(self._k.builder, self._k.builder.load_atomic(self._pointer, "seq_cst", 8), int64)

    def store(self, value: Operand) -> None:
        self._k.builder.store_atomic(self._k.word(value).ir, self._pointer, "seq_cst", 8)

    def add(self, amount: Operand) -> None:
        self._k.builder.atomic_rmw("add", self._pointer, self._k.word(amount).ir, "seq_cst")

    def replace(self, old: Operand, new: Operand) -> Expr:
        """Compare and swap: store `new` if the value is `old`, and return whether it was."""
        outcome = self._k.builder.cmpxchg(self._pointer, self._k.word(old).ir, self._k.word(new).ir, "seq_cst")
        return Expr(self._k.builder, self._k.builder.extract_value(outcome, 1), dtypes.bool_)


class Field:
    """A member of a `Record`. Reading it emits a load, so a hot loop should read it once, beforehand."""

    def __init__(self, words: int = 1) -> None:
        self.words = words
        """The field's size in int64 words. With eight, the next field is on another cache line."""

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.index = owner.words
        owner.words += self.words

    def __get__(self, record: Record, owner: type) -> Expr:
        return Array(record.k, record.address)[self.index]

    def __set__(self, record: Record, value: Operand) -> None:
        Array(record.k, record.address)[self.index] = record.k.word(value)


class Record:
    """A struct of int64 `Field`s. One declaration serves Python, which packs it, and the kernels that read it."""

    words: ClassVar[int] = 0

    def __init__(self, k: Kernel, address: Operand) -> None:
        self.k, self.address = k, k.word(address)

    @classmethod
    def size(cls) -> int:
        return 8 * cls.words

    @classmethod
    def at(cls, k: Kernel, address: Operand, index: Operand) -> Self:
        """Return element `index` of an array of these records."""
        return cls(k, k.word(index) * cls.size() + address)

    @classmethod
    def on_stack(cls, k: Kernel, **values: Operand) -> Self:
        return cls(k, k.stack(cls.size())).set(**values)

    @classmethod
    def pack(cls, **values: int) -> list[int]:
        """Return the words of a record that has these values, and zeros in its other fields."""
        words = [0] * cls.words
        for name, value in values.items():
            words[cls.index_of(name)] = value
        return words

    def set(self, **values: Operand) -> Self:
        for name, value in values.items():
            Array(self.k, self.address)[self.index_of(name)] = self.k.word(value)
        return self

    def address_of(self, name: str) -> Expr:
        return self.address + 8 * self.index_of(name)

    def atomic(self, name: str) -> Atomic:
        return Atomic(self.k, self.address_of(name))

    @classmethod
    def index_of(cls, name: str) -> int:
        """Return the index of a field's first word."""
        field: Field = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        return field.index
