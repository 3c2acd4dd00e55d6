"""Prints graphs as text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.elementwise import Elementwise


class Names:
    """Names a graph's inputs x0, x1 and so on, and its results v0, v1 and so on. Constants are spelt out."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        self._names = {value: f"x{number}" for number, value in enumerate(graph.inputs)}
        results = (value for value, op in graph.nodes if not isinstance(op, Constant))
        self._names |= {value: f"v{number}" for number, value in enumerate(results)}

    def __getitem__(self, value: Value) -> str:
        if isinstance(value.op, Constant):
            return f"constant {value.type}" if value.ndim else str(value.op.array[()])
        return self._names[value]

    def definitions(self, values: Iterable[Value]) -> list[str]:
        """Return a line such as `v3: float32[8] = add(v2, x0)` for each value that an op computes."""
        return [
            f"{self[value]}: {value.type} = {_call(value.op, [self[operand] for operand in value.operands])}"
            for value in values
            if value.op is not None and not isinstance(value.op, Constant)
        ]

    def ending(self) -> str:
        return f"return {', '.join(self[value] for value in self._outputs)}".strip()


def _call(op: Op, operands: list[str]) -> str:
    fields = {} if isinstance(op, Elementwise) else vars(op)
    attributes = [f"{name}={_attribute(value)}" for name, value in fields.items()]
    return f"{op.name}({', '.join(operands + attributes)})"


def _attribute(x: Any) -> str:
    match x:
        case tuple():
            return f"[{', '.join(map(_attribute, x))}]"
        case range():
            return f"{x.start}:{x.stop if x.stop >= 0 else ''}" + (f":{x.step}" if x.step != 1 else "")
        case Graph():
            return f"<{len(x.nodes)} ops>"
        case np.dtype():
            return x.name
    return str(x)
