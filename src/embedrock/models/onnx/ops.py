"""Translates a traced function to ONNX, for any number of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embedrock.errors import InvalidArgumentError
from embedrock.models.onnx.builder import Builder
from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.elementwise import Cast, Elementwise, Select
from embedrock.risc.ops.indexing import Gather
from embedrock.risc.ops.layout import Concat, Identity, Slice, Transpose
from embedrock.risc.ops.linalg import Matmul
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape

_TRACED_ROWS = 2  # the fewest that do not broadcast
_ALIKE = "Abs Sign Floor Ceil Sqrt Exp Log Sin Cos Tanh Erf Sigmoid Relu Softplus Equal Less"
_ELEMENTWISE = {name.lower(): name for name in _ALIKE.split()}
_ELEMENTWISE |= {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "negative": "Neg"}
_ELEMENTWISE |= {"maximum": "Max", "minimum": "Min", "less_equal": "LessOrEqual"}
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


def translate(add: Builder, trace: Callable[[int], Graph], inputs: Sequence[str], rows: str) -> list[str]:
    """Add the graph that `trace` gives for a number of rows, and return its outputs. `rows` is an int64 of shape [1].

    A trace has fixed shapes, so the function is traced at two batch sizes. A size that differs is linear in `rows`.
    """
    graph, larger = trace(_TRACED_ROWS), trace(_TRACED_ROWS + 1)
    names = dict(zip(graph.inputs, inputs, strict=True))
    for (value, op), (_, other) in zip(graph.nodes, larger.nodes, strict=True):

        def sizes(read: Callable[[Any], Sequence[int]], op: Op = op, other: Op = other) -> Any:
            own = np.array(read(op), np.int64)
            growth = np.array(read(other), np.int64) - own
            return add("Add", add("Mul", rows, growth), own - _TRACED_ROWS * growth) if growth.any() else own

        if isinstance(op, Constant) and not np.array_equal(op.array, other.array, equal_nan=True):  # type: ignore[attr-defined]
            raise InvalidArgumentError(
                "The model has no ONNX form: one of its constants depends on the number of rows."
            )
        names[value] = _node(add, op, value, [names[operand] for operand in value.operands], sizes)
    return [names[value] for value in graph.outputs]


def _node(add: Builder, op: Op, value: Value, operands: list[str], sizes: Callable[..., Any]) -> str:
    match op:
        case Constant(array):
            return add.constant(array)
        case Identity() | Reduce(axes=()):
            return operands[0]
        case Elementwise(name) if name in _ELEMENTWISE:
            return add(_ELEMENTWISE[name], *operands)
        case Elementwise(name) if name in _LOGICAL and value.dtype == bool:
            return add(_LOGICAL[name], *operands)
        case Elementwise("not_equal"):
            return add("Not", add("Equal", *operands))
        case Elementwise("log1p"):
            return add("Log", add("Add", *operands, value.dtype.type(1)))
        case Elementwise("expm1"):
            return add("Sub", add("Exp", *operands), value.dtype.type(1))
        case Select():
            return add("Where", *operands)
        case Cast(dtype):
            return add.cast(operands[0], dtype)
        case Matmul():
            return add("MatMul", *operands)
        case Reduce(kind, axes):
            return add(f"Reduce{kind.title()}", *operands, axes, keepdims=0)
        case Reshape():
            return add("Reshape", *operands, sizes(lambda op: op.shape), allowzero=1)
        case Broadcast():
            return add("Expand", *operands, sizes(lambda op: op.shape))
        case Transpose(perm):
            return add("Transpose", *operands, perm=perm)
        case Concat(axis):
            return add("Concat", *operands, axis=axis)
        case Gather(axis, batch_dims=0):
            return add("Gather", *operands, axis=axis)
        case Slice(region):
            starts = sizes(lambda op: [part.start for part in op.region])
            stops = sizes(lambda op: [part.stop if part.stop >= 0 else -(2**62) for part in op.region])
            return add("Slice", *operands, starts, stops, range(len(region)), [part.step for part in region])
    raise InvalidArgumentError(f"The model has no ONNX form, since it uses the op {op.name}.")
