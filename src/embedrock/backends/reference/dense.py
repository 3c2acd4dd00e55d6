"""Runs a program op by op, each by its NumPy definition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from embedrock.risc.graph import Graph
from embedrock.risc.printing import Names


@dataclass(frozen=True)
class Interpreter:
    graph: Graph
    updates: Mapping[int, int]

    def __call__(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self.graph.evaluate(*arguments)
        for output, variable in self.updates.items():
            arguments[variable][...] = outputs[output]
        return [array for number, array in enumerate(outputs) if number not in self.updates]

    def describe(self) -> list[str]:
        names = Names(self.graph)
        return [*names.definitions(value for value, _ in self.graph.nodes), names.ending()]


class Dense:
    def compile(self, graph: Graph, updates: Mapping[int, int]) -> Interpreter:
        return Interpreter(graph, updates)
