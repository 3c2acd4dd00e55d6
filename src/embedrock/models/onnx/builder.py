"""Builds an ONNX graph. A tensor is known by its name."""

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSETS = {"": 20, "ai.onnx.ml": 2}  # 20 is the first with StringSplit


def element_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Builder:
    def __init__(self, reserved: Collection[str]) -> None:
        """`reserved` are the names of the inputs and outputs."""
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        self.model = helper.make_model_gen_version(
            helper.make_graph([], "model", [], []), opset_imports=opsets, producer_name="embedrock"
        )
        self._graph = self.model.graph
        self._names = (name for number in itertools.count() if (name := f"t{number}") not in reserved)

    def input(self, name: str, dtype: Any, *shape: int | None) -> str:
        if all(name != other.name for other in self._graph.input):  # a time has two features
            self._graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), ["rows", *shape]))
        return name

    def output(self, name: str, x: str, dtype: Any, *shape: int) -> None:
        self._graph.node.append(helper.make_node("Identity", [x], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), ["rows", *shape]))

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return its first output. An input that is not a tensor's name becomes a constant."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [next(self._names) for _ in range(outputs)]
        domain = "" if onnx.defs.has(op) else "ai.onnx.ml"
        self._graph.node.append(helper.make_node(op, names, results, domain=domain, **attributes))
        return results[0]

    def constant(self, values: Any) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name := next(self._names)))
        return name

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=element_type(dtype))
