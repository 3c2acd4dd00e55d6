"""Compiles and runs programs on the CPU.

`executable` drives the passes. `simplify` rewrites the graph, `fusion` groups its ops, and the `planner` turns the
groups into `steps` over `views` of buffers, writing values into their `homes` where it can. `memory` packs the buffers,
and `stages` runs the steps. A native step is a fused loop (`loops`, `loop_kernel`) or a matrix product (`products`),
whose `tiles` are computed by `gemm` or `blas`.
"""

from collections.abc import Mapping

from embedrock.backends.cpu.dense.executable import CpuExecutable
from embedrock.risc.graph import Graph


class Dense:
    def compile(self, graph: Graph, updates: Mapping[int, int]) -> CpuExecutable:
        return CpuExecutable(graph, updates)
