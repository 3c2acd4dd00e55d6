"""Programs on the CPU.

A graph is simplified, its ops are fused into groups, the groups are planned as steps over buffers, the buffers are
packed into memory, and the steps are run in stages. There is a module for each.
"""

from collections.abc import Mapping

from embedrock.backends.cpu.dense.executable import CpuExecutable
from embedrock.risc.graph import Graph


class Dense:
    def compile(self, graph: Graph, updates: Mapping[int, int]) -> CpuExecutable:
        return CpuExecutable(graph, updates)
