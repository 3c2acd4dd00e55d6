"""The kernel of a fused loop: elementwise ops, and reductions of their results, over one box of an index space.

Only the structure is compiled in. Sizes, strides and the values of scalars arrive at run time.
"""

import contextlib
import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from embedrock import dtypes
from embedrock.backends.cpu.dense.steps import Settings, Span
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.kernel import Variable
from embedrock.backends.cpu.llvm.lowering import lower
from embedrock.backends.cpu.llvm.strided import gather, scatter
from embedrock.dtypes import DType
from embedrock.risc.graph import Op, TensorType, Value

PREFETCH_BYTES = 2048  # ahead of each contiguous walk; the processor alone falls behind on several at once
COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": operator.add, "max": Kernel.max, "min": Kernel.min}


class Walk(enum.Enum):
    """How an array is accessed along the innermost axis, which is the vectorised one."""

    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    STILL = enum.auto()  # one element for each row
    SCALAR = enum.auto()  # one element for the whole loop
    ADDRESS = enum.auto()  # nothing is read: the address is the value


@dataclass(frozen=True)
class Load:
    dtype: DType
    walk: Walk


@dataclass(frozen=True)
class Instruction:
    """One op in a loop's body. `operands` are value numbers, which count first the loads and then the instructions."""

    op: Op | None
    """None means a gather: the operands are an address, an index and a stride, and it reads that element."""
    dtype: DType
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Store:
    source: int
    dtype: DType
    walk: Walk
    reduction: str | None = None
    reduced_axes: tuple[int, ...] = ()
    """The outer axes that are reduced. The innermost axis is reduced too if `walk` is `STILL`."""


@dataclass(frozen=True)
class Body:
    rank: int
    loads: tuple[Load, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    is_scalar: bool = False


class _Cursor:
    """Tracks one array's current address through the nested loops."""

    def __init__(self, k: Kernel, settings: Settings, access: Load | Store, box: list[Span]) -> None:
        self.k, self.dtype, self.walk = k, access.dtype, access.walk
        self.address, self.strides = settings.address(), settings.numbers(len(box))
        if isinstance(access, Store) and access.reduction:  # boxes that share a result each write their own copy
            self.address = sum((span.number * settings.number() for span in box), self.address)

    def load(self, columns: Columns, mask: Expr | None) -> Expr:
        if self.walk is Walk.CONTIGUOUS:
            return Array(self.k, self.address, self.dtype).load(columns, mask)
        addresses = self._addresses(columns)
        return addresses if self.walk is Walk.ADDRESS else gather(self.k, addresses, self.dtype, mask)

    def store(self, columns: Columns, value: Expr, mask: Expr | None) -> None:
        if self.walk is Walk.CONTIGUOUS:
            Array(self.k, self.address, self.dtype).store(columns, value, mask)
        else:
            scatter(self.k, self._addresses(columns), self.dtype, value, mask)

    @property
    def element(self) -> Expr:
        return Array(self.k, self.address, self.dtype)[0]

    def _addresses(self, columns: Columns) -> Expr:
        return self.k.iota(columns.lanes) * self.strides[-1] + (self.strides[-1] * columns.start + self.address)


@kernel
def fused_loop(k: Kernel, context: Expr, task: Expr, thread: Expr, *, body: Body) -> None:
    """Run `body` over one task's box. The settings hold the boxes, and then each array's address and strides."""
    settings = Settings(k, context)
    box = settings.box(task, body.rank)
    loads = [_Cursor(k, settings, load, box) for load in body.loads]
    stores = [_Cursor(k, settings, store, box) for store in body.stores]
    lanes = 1 if body.is_scalar else k.target.vector_bytes // dtypes.float32.itemsize

    def hoist(walk: Walk) -> dict[int, Expr]:
        return {number: load.element.splat(lanes) for number, load in enumerate(loads) if load.walk is walk}

    scalars = hoist(Walk.SCALAR)
    carried = {
        number: k.variable(k.constant(0, store.dtype, lanes))
        for number, store in enumerate(body.stores)
        if body.rank - 2 in store.reduced_axes and store.walk is not Walk.STILL
    }
    with contextlib.ExitStack() as outer_loops:
        at_start = []
        for axis, span in enumerate(box[:-1]):
            index = outer_loops.enter_context(k.loop(span.start, span.stop))
            at_start.append(index == span.start)
            for cursor in (*loads, *stores):
                cursor.address += index * cursor.strides[axis]
        _Row(k, body, lanes, loads, stores, scalars | hoist(Walk.STILL), at_start, carried).emit(box[-1])


@dataclass
class _Row:
    """Emits the innermost loop."""

    k: Kernel
    body: Body
    lanes: int
    loads: list[_Cursor]
    stores: list[_Cursor]
    hoisted: dict[int, Expr]
    at_start: list[Expr]
    carried: dict[int, Variable]
    """The vector last written by each store that reduces consecutive rows into one."""

    def emit(self, span: Span) -> None:
        k = self.k
        self._totals = {
            number: k.variable(self._identity(store).splat(self.lanes))
            for number, store in enumerate(self.body.stores)
            if store.walk is Walk.STILL
        }
        self._is_long = span.length > self.lanes
        left = span.length & self.lanes - 1
        with k.loop(span.start, span.stop - left, self.lanes) as column:
            self._vector(Columns(column, self.lanes), None)
        if self.lanes > 1:
            with k.when(left != 0):
                mask = k.iota(self.lanes, dtypes.int32) < left.astype(dtypes.int32)
                self._vector(Columns(span.stop - left, self.lanes), mask)
        for number, total in self._totals.items():
            store, cursor = self.body.stores[number], self.stores[number]
            row_total = total.value.reduce(COMBINE[str(store.reduction)])
            Array(k, cursor.address, store.dtype)[0] = self._accumulated(store, cursor.element, row_total)

    def _vector(self, columns: Columns, mask: Expr | None) -> None:
        for cursor in (*self.loads, *self.stores):
            if cursor.walk is Walk.CONTIGUOUS and mask is None and self.lanes > 1:
                Array(self.k, cursor.address + PREFETCH_BYTES, cursor.dtype).prefetch(Columns(columns.start, 1))
        values = [
            self.hoisted[number] if number in self.hoisted else load.load(columns, mask)
            for number, load in enumerate(self.loads)
        ]
        for instruction in self.body.instructions:
            operands = [values[number] for number in instruction.operands]
            if instruction.op is None:
                values.append(gather(self.k, operands[0] + operands[1] * operands[2], instruction.dtype, mask))
            else:
                values.append(lower(self.k, Value(TensorType(instruction.dtype, ())), instruction.op, *operands))
        for number, (store, cursor) in enumerate(zip(self.body.stores, self.stores, strict=True)):
            value = values[store.source]
            if number in self._totals:
                value = value if mask is None else mask.where(value, self._identity(store))
                self._totals[number].value = COMBINE[str(store.reduction)](self._totals[number].value, value)
            elif last := self.carried.get(number):
                with self.k.when(self._is_long | self.at_start[-1]):  # a row of one vector need not wait for its store
                    last.value = cursor.load(columns, mask)
                last.value = self._accumulated(store, last.value, value)
                cursor.store(columns, last.value, mask)
            elif store.reduced_axes:
                cursor.store(columns, self._accumulated(store, cursor.load(columns, mask), value), mask)
            else:
                cursor.store(columns, value, mask)

    def _accumulated(self, store: Store, stored: Expr, value: Expr) -> Expr:
        """Combine `value` with what earlier rows stored. The first row ignores `stored`, which is uninitialized."""
        is_first = functools.reduce(
            operator.and_, (self.at_start[axis] for axis in store.reduced_axes), self.k.constant(True, dtypes.bool_)
        )
        return is_first.where(value, COMBINE[str(store.reduction)](stored, value))

    def _identity(self, store: Store) -> Expr:
        if store.dtype in dtypes.FLOATS:
            lowest, highest = -np.inf, np.inf
        else:
            lowest, highest = np.iinfo(store.dtype).min, np.iinfo(store.dtype).max
        return self.k.constant({"sum": 0, "max": lowest, "min": highest}[str(store.reduction)], store.dtype)
