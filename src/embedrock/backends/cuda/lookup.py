"""Plans lookups, with one launch for all tables that have the same dtype and quantization."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from embedrock.backends.cuda import tiling
from embedrock.backends.cuda.gpu import Gpu, triton_type
from embedrock.backends.cuda.kernels.chunks import CHUNK
from embedrock.backends.cuda.kernels.lookup import combine
from embedrock.backends.cuda.kernels.records import ROUTE_WORDS
from embedrock.backends.cuda.ledger import CudaLedger
from embedrock.backends.cuda.plan import WORD, Call, CudaPlan, Kernels
from embedrock.backends.cuda.printing import print_transform
from embedrock.backends.cuda.tiling import Tiling, vector_of
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer, Route
from embedrock.dtypes import DType


class _Group(NamedTuple):
    """Routes that one kernel serves."""

    start: int
    """The offset in bytes of their first record."""
    routes: int
    dim: int
    vector: int
    of_chunks: Kernels
    of_bags: Kernels


class LookupPlan(CudaPlan):
    def __init__(self, gpu: Gpu, routes: Sequence[Route], dtype: DType, ledger: CudaLedger | None) -> None:
        alike = defaultdict(list)
        for number, route in enumerate(routes):
            alike[route.table.arrays[0].dtype, route.table.transform].append(number)
        order = [number for numbers in alike.values() for number in numbers]
        super().__init__(gpu, routes, dtype, ledger, order, [-1] * len(routes))
        self._ragged = any(route.format.offsets is not None for route in routes)
        self._longest_sequence = max(1, *(route.sequence_length for route in routes))
        self._groups = []
        for (stored, transform), numbers in alike.items():
            parameters = [routes[number].table.arrays[0] for number in numbers]
            constants = self.types | {
                "ROW": triton_type(stored),
                "OUT": triton_type(dtype),
                "TRANSFORM": transform and print_transform(transform),
                "UNROLL": tiling.UNROLL if self._ragged else 1,
            }
            self._groups.append(
                _Group(
                    start=order.index(numbers[0]) * ROUTE_WORDS.value * WORD,
                    routes=len(numbers),
                    dim=max(array.shape[1] for array in parameters),
                    vector=vector_of(parameters, (routes[number].column for number in numbers)),
                    of_chunks=Kernels(gpu, combine, **constants, CHUNKS=True, CLEARS=False),
                    of_bags=Kernels(gpu, combine, **constants, CHUNKS=False, CLEARS=ledger is not None),
                )
            )
        self._widths = [Tiling.of(1, group.dim).width for group in self._groups]

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        gpu, groups = self.gpu, self._groups
        with gpu.current():
            results = [x if type(x) is DeviceArray else DeviceArray(gpu.empty(*x.shape, dtype=x.dtype)) for x in outs]
            call, widest = Call(self, parts, results), vector_of(results)

            def launch(group: _Group, kernels: Kernels, lanes: int, subtotals: int, subdivisors: int) -> None:
                cut = Tiling.of(lanes, group.dim)
                arguments = call.routes + group.start, call.status, call.tallies, subtotals, subdivisors
                gpu.launch(kernels[cut, min(group.vector, widest)], cut.grid(lanes, group.routes), *arguments)

            scratch = [0, 0] * len(groups)
            if self._ragged and call.largest_part >= CHUNK.value:  # the launch that sums chunks checks too
                chunks = call.id_count // CHUNK.value * self.total.itemsize
                scratch = call.scratch(*[size for width in self._widths for size in (chunks * width, chunks)])
                lanes = max(call.largest_part, call.size) // CHUNK.value
                for number, group in enumerate(groups):
                    launch(group, group.of_chunks, lanes, *scratch[2 * number : 2 * number + 2])
            else:
                self._launch_check(call)
            call.checked()
            for number, group in enumerate(groups):
                launch(group, group.of_bags, call.size * self._longest_sequence, *scratch[2 * number : 2 * number + 2])
            dropped = call.finish()
        for out, result in zip(outs, results, strict=True):
            if out is result:  # tell autograd, so that it refuses a backward pass that needs the old values
                torch.autograd.graph.increment_version(result.tensor)
            else:
                out[...] = np.asarray(result)
        return dropped
