"""Runs a graph on the device. No variable is written until all checks have been read, in one wait."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedrock.backends.cuda.dense.elementwise import held_as
from embedrock.backends.cuda.dense.steps import Steps
from embedrock.backends.cuda.gpu import Gpu, torch_type
from embedrock.backends.devices import Device, DeviceArray, Doubt
from embedrock.backends.protocol import Buffer
from embedrock.risc.graph import Graph
from embedrock.risc.printing import Names


class Dense:
    def __init__(self, gpu: Gpu, device: Device) -> None:
        self._gpu, self._device = gpu, device

    def compile(self, graph: Graph, updates: Mapping[int, int]) -> "Executable":
        return Executable(self._gpu, self._device, graph, updates)


class Executable:
    def __init__(self, gpu: Gpu, device: Device, graph: Graph, updates: Mapping[int, int]) -> None:
        self._gpu, self._device, self._graph, self._updates = gpu, device, graph, updates
        self._steps = Steps(gpu, device, graph)

    def __call__(self, arguments: Sequence[Buffer]) -> list[Any]:
        """Run the graph. The results are tensors if any argument is on the device, and otherwise arrays."""
        doubts: list[Doubt] = []
        with self._gpu.current(), torch.no_grad(), torch.autocast(self._gpu.device.type, enabled=False):
            inputs = [self._gpu.tensor(x).detach().view(held_as(x.dtype)) for x in arguments]
            outputs = _unshared(self._steps(doubts, *inputs), [*inputs, *self._steps.all_constants])
            self._device.settle(doubts)
            results = [x.view(torch_type(value.dtype)) for x, value in zip(outputs, self._graph.outputs, strict=True)]
            for output, number in self._updates.items():
                if isinstance(variable := arguments[number], DeviceArray):
                    with torch.inference_mode(variable.tensor.is_inference()):
                        variable.tensor.copy_(results[output])
                else:
                    variable[...] = DeviceArray(results[output])
        results = [x for number, x in enumerate(results) if number not in self._updates]
        on_device = any(isinstance(x, DeviceArray) for x in arguments)
        return results if on_device else [np.asarray(DeviceArray(x)) for x in results]

    def describe(self) -> list[str]:
        names = Names(self._graph)
        return [*names.definitions(value for value, _ in self._graph.nodes), names.ending()]


def _unshared(outputs: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    seen, results = {x.untyped_storage().data_ptr() for x in others}, []
    for x in outputs:
        is_own = x.is_contiguous() and x.untyped_storage().data_ptr() not in seen
        results.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
        seen.add(x.untyped_storage().data_ptr())
    return results
