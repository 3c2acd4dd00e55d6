"""Plans lookups, with one launch for all tables that have the same dtype and quantization."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from embedrock.backends.cuda.gpu import Gpu, triton_type
from embedrock.backends.cuda.plan import Call, CudaPlan, Routes
from embedrock.backends.cuda.printing import print_transform
from embedrock.backends.cuda.tiling import vector_of
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer, Route
from embedrock.dtypes import DType


class _Launch(NamedTuple):
    members: range
    dim: int
    vector: int
    constants: dict[str, Any]


class LookupPlan(CudaPlan):
    def __init__(self, gpu: Gpu, routes: Sequence[Route], dtype: DType) -> None:
        groups = defaultdict(list)
        for number, route in enumerate(routes):
            groups[route.table.arrays[0].dtype, route.table.transform].append(number)
        order: list[int] = []
        self._launches = []
        for (stored, transform), numbers in groups.items():
            parameters = [routes[number].table.arrays[0] for number in numbers]
            self._launches.append(
                _Launch(
                    members=range(len(order), len(order) + len(numbers)),
                    dim=max(array.shape[1] for array in parameters),
                    vector=vector_of(parameters, (routes[number].column for number in numbers)),
                    constants={"ROW": triton_type(stored), "TRANSFORM": transform and print_transform(transform)},
                )
            )
            order += numbers
        self._places = np.argsort(order)
        super().__init__(gpu, Routes([routes[number] for number in order], dtype, [-1] * len(routes)))

    def lookup(self, parts: Sequence[Bags], outs: Sequence[Buffer]) -> np.ndarray | None:
        gpu = self._gpu
        with gpu.current():
            results = [
                x if isinstance(x, DeviceArray) else DeviceArray(gpu.empty(*x.shape, dtype=x.dtype)) for x in outs
            ]
            call, widest = Call(gpu, self._routes, parts, results), vector_of(results)
            for members, dim, vector, constants in self._launches:
                call.combine(members, dim, VECTOR=min(vector, widest), **constants)
            dropped = call.finish()
        for out, result in zip(outs, results, strict=True):
            if out is result:  # tell autograd, so that it refuses a backward pass that needs the old values
                torch.autograd.graph.increment_version(result.tensor)
            else:
                out[...] = np.asarray(result)
        return dropped[self._places] if dropped.any() else None
