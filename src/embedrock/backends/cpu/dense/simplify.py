"""Simplifies a graph: removes dead code and common subexpressions, and rewrites ops into ones that can be fused."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from embedrock import dtypes
from embedrock.risc.graph import Constant, Graph, Op, TensorType, Value
from embedrock.risc.ops.elementwise import Cast, Elementwise, Select, multiply
from embedrock.risc.ops.indexing import Gather, Scatter
from embedrock.risc.ops.layout import Concat, Identity, Pad, Slice, Transpose
from embedrock.risc.ops.linalg import Matmul
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


@dataclass(frozen=True)
class Pick(Op):
    """Gathers along the last axis, with a vector of indices known to be in range.

    It cannot fail, so it can be fused.
    """

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return TensorType(x.dtype, x.shape[:-1] + indices.shape)

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x.take(indices, -1)


def simplify(graph: Graph) -> Graph:
    builder = _Builder()
    new = {value: value for value in graph.inputs}
    for value, op in graph.nodes:
        new[value] = builder.make(op, *(new[operand] for operand in value.operands))
    return Graph(graph.inputs, tuple(new[value] for value in graph.outputs))


class _Builder:
    def __init__(self) -> None:
        self._made: dict[Hashable, Value] = {}

    def make(self, op: Op, *operands: Value) -> Value:
        """Return a simplified value equal to `op(*operands)`, reusing an earlier one if there is one."""
        key: Hashable = (op, *(operand.serial for operand in operands))
        if isinstance(op, Constant) and op.array.ndim == 0:
            key = (op.array.dtype, op.array.tobytes())
        if key not in self._made:
            type = op.infer(*(operand.type for operand in operands))
            simpler = self._rewrite(op, type, *operands)
            self._made[key] = Value(type, op, operands) if simpler is None else simpler
        return self._made[key]

    def _rewrite(self, op: Op, type: TensorType, *operands: Value) -> Value | None:
        make = self.make
        match op, operands:
            case Identity(), [x]:
                return x
            case Reshape() | Broadcast() | Cast(), [x] if x.type == type:
                return x
            case Slice(region), [x] if region == tuple(map(range, x.shape)):
                return x
            case Transpose(perm), [x] if perm == tuple(range(x.ndim)):
                return x
            case Reduce(axes=()), [x]:
                return x
            case Reshape(), [Value(op=Reshape(), operands=[x])]:
                return make(op, x)
            case Transpose(perm), [Value(op=Transpose(first), operands=[x])]:
                return make(Transpose(tuple(first[axis] for axis in perm)), x)
            case Reshape() | Broadcast() | Transpose() | Slice(), [x] if x.ndim and (fill := _fill(x)) is not None:
                return self._filled(type, fill)
            case Reshape(), [Value(op=Constant(array), ndim=0)]:
                return self._filled(type, array)
            case Reduce(kind="sum") | Matmul(), [x, *_] if x.size == 0 or type.size == 0:
                return self._filled(type, np.zeros((), type.dtype))
            case Reduce(), [x] if x.dtype in dtypes.HALVES:
                return make(Cast(x.dtype), make(op, make(Cast(dtypes.float32), x)))
            case Matmul(), [a, b] if 1 in (a.shape[-1], b.shape[-1]):
                return self._thin_product(a, b)
            case Pad(shape, region), [x, fill] if all(r.step == 1 or len(r) < 2 for r in region):
                return self._bordered(x, fill, shape, region)
            case Gather(axis, 0), [x, Value(op=Constant(indices))] if _can_pick(x.shape, axis, indices):
                return make(Pick(), x, make(Constant(indices.astype(np.int64))))
            case Scatter(shape, Gather(axis, 0)), [x, Value(op=Constant(indices))] if _can_pick(shape, axis, indices):
                return self._spread(x, indices, shape[-1])
            case Elementwise() | Select() | Cast(), _ if all(_fill(operand) is not None for operand in operands):
                return self._filled(type, op(*map(_fill, operands)))
        return None

    def _spread(self, x: Value, indices: np.ndarray, size: int) -> Value | None:
        """Rewrite a scatter as the inverse gather. Return None if two updates go to the same position."""
        sources = np.full(size, -1)
        sources[indices] = np.arange(len(indices))
        if np.count_nonzero(sources >= 0) < len(indices):
            return None
        picked = self.make(Pick(), x, self.make(Constant(sources.clip(0))))
        zero = self.make(Constant(np.zeros((), x.dtype)))
        return self.make(Select(), self.make(Constant(sources >= 0)), picked, zero)

    def _filled(self, type: TensorType, fill: np.ndarray) -> Value:
        return self.make(Broadcast(type.shape), self.make(Constant(np.array(fill))))

    def _thin_product(self, a: Value, b: Value) -> Value:
        """Rewrite an outer or matrix-vector product as ops that can be fused, since it is bound by memory."""
        make, last = self.make, a.ndim - 1
        if a.shape[-1] == 1:
            return make(multiply, a, b)
        row = make(Reshape((*b.shape[:-2], 1, b.shape[-2])), b)
        return make(Reshape((*a.shape[:-1], 1)), make(Reduce("sum", (last,)), make(multiply, a, row)))

    def _bordered(self, x: Value, fill: Value, shape: tuple[int, ...], region: tuple[range, ...]) -> Value:
        """Rewrite padding as concatenation, which writes each element once and lets `x` be computed in place."""
        if x.size == 0:
            return self.make(Broadcast(shape), fill)
        for axis, (size, inside) in enumerate(zip(shape, region, strict=True)):
            widths = (inside.start, size - inside.start - len(inside))
            if any(widths):
                borders = [Broadcast((*x.shape[:axis], width, *x.shape[axis + 1 :])) for width in widths]
                x = self.make(Concat(axis), self.make(borders[0], fill), x, self.make(borders[1], fill))
        return x


def _can_pick(shape: tuple[int, ...], axis: int, indices: np.ndarray) -> bool:
    is_vector = indices.ndim == 1 and indices.size > 0
    return axis == len(shape) - 1 and is_vector and indices.min() >= 0 and indices.max() < shape[-1]


def _fill(x: Value) -> np.ndarray | None:
    """Return the constant that every element of `x` is known to equal, or None."""
    x = x.operands[0] if isinstance(x.op, Broadcast) else x
    return x.op.array if isinstance(x.op, Constant) and x.ndim == 0 else None
