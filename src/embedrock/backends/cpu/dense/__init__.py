"""Programs on the CPU.

`executable` takes a graph through `simplify`, `fusion` into groups, and the `planner`, which makes `steps` over `views`
of buffers. `memory` packs the buffers, and `stages` runs the steps. A native step is a fused loop (`loops`,
`loop_kernel`) or a matrix product (`products`), whose `tiles` are computed by `gemm` or by `blas`.
"""

from collections.abc import Mapping

from embedrock.backends.cpu.dense.executable import CpuExecutable
from embedrock.risc.graph import Graph


class Dense:
    def compile(self, graph: Graph, updates: Mapping[int, int]) -> CpuExecutable:
        return CpuExecutable(graph, updates)
