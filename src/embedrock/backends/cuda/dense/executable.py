"""Runs a graph op by op. Indices are checked on the device, and the verdicts are read together at the end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from embedrock.backends.cuda.dense.elementwise import elementwise, held_as
from embedrock.backends.cuda.dense.ops import LOWERINGS, index_bound
from embedrock.backends.cuda.gpu import Gpu, torch_type
from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Backend, Buffer
from embedrock.dtypes import int64
from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.control import Control
from embedrock.risc.ops.elementwise import Elementwise
from embedrock.risc.ops.indexing import check_indices
from embedrock.risc.ops.layout import Iota
from embedrock.risc.printing import Names


@runtime_checkable
class SparseOp(Protocol):
    """An op that runs on a back end's sparse kernels, as the segment ops do."""

    def run(self, backend: Backend, *operands: Buffer) -> Buffer: ...


class Dense:
    def __init__(self, gpu: Gpu, device: Device) -> None:
        self.gpu, self.device = gpu, device

    def compile(self, graph: Graph, updates: Mapping[int, int]) -> "Executable":
        return Executable(self, graph, updates)


class Executable:
    def __init__(self, dense: Dense, graph: Graph, updates: Mapping[int, int]) -> None:
        self._gpu, self._graph, self._updates = dense.gpu, graph, updates
        self._steps = _Steps(dense, graph)

    def __call__(self, arguments: Sequence[Buffer]) -> list[Any]:
        """The results are tensors if any argument is on the device, and otherwise arrays."""
        with self._gpu.current(), torch.autocast(self._gpu.device.type, enabled=False):
            inputs = [self._gpu.tensor(x).detach().view(held_as(x.dtype)) for x in arguments]
            outputs = _unshared(self._steps(inputs), [*inputs, *self._steps.constants.values()])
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


class _Steps:
    """A graph as a function from tensors to tensors, which may be views of its operands."""

    def __init__(self, dense: Dense, graph: Graph) -> None:
        self._dense, self._graph, gpu = dense, graph, dense.gpu
        self.constants = {
            value: gpu.tensor(op.array).view(held_as(value.dtype))
            for value, op in graph.nodes
            if isinstance(op, Constant)
        }
        last_use = {operand: value for value, _ in graph.nodes for operand in value.operands}
        kept, self._steps = set(graph.outputs), []
        for value, op in graph.nodes:
            if value not in self.constants:
                bound = index_bound(op, value)
                limits = None if bound is None else (bound, gpu.tensor(np.array(bound, int64)))
                dead = [operand for operand in set(value.operands) - kept if last_use[operand] is value]
                self._steps.append((value, self._lower(value, op), limits, isinstance(op, Control | SparseOp), dead))

    def _lower(self, value: Value, op: Op) -> Callable[..., Any]:
        dense = self._dense
        if isinstance(op, Control):
            runner = op.runner(functools.partial(_Steps, dense))  # type: ignore[arg-type]
            return lambda *operands: runner(operands)
        if isinstance(op, SparseOp):
            return lambda *operands: _run_sparse(dense.device, op, value, operands)
        if value.size == 0:
            return lambda *_: dense.gpu.empty(*value.shape, dtype=value.dtype).view(held_as(value.dtype))
        if isinstance(op, Iota):
            return lambda: torch.arange(value.size, device=dense.gpu.device).reshape(value.shape)
        if isinstance(op, Elementwise):
            return elementwise(op.name, value.operands[0].dtype)
        return functools.partial(LOWERINGS[type(op)], op, value)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        known = self.constants | dict(zip(self._graph.inputs, inputs, strict=True))
        doubts: list[tuple[Tensor, Tensor, Any]] = []
        for value, function, limits, waits, dead in self._steps:
            operands = [known[operand] for operand in value.operands]
            if limits is not None:
                indices = operands[-1].long()
                doubts.append((((indices < 0) | (indices >= limits[1])).any(), indices, limits[0]))
            if waits:  # what a bad index gave must not steer a loop, or be blamed in its place
                _settle(doubts)
            known[value] = function(*operands)
            for operand in dead:
                del known[operand]
        _settle(doubts)
        return [known[value] for value in self._graph.outputs]


def _run_sparse(device: Device, op: SparseOp, value: Value, operands: Sequence[Tensor]) -> Tensor:
    arrays = (DeviceArray(x.view(torch_type(v.dtype))) for x, v in zip(operands, value.operands, strict=True))
    result: Tensor = op.run(device, *arrays).tensor
    return result.view(held_as(value.dtype))


def _settle(doubts: list[tuple[Tensor, Tensor, Any]]) -> None:
    if doubts and torch.stack([is_bad for is_bad, _, _ in doubts]).any():
        for _, indices, bound in doubts:
            check_indices(np.asarray(DeviceArray(indices)), bound)
    doubts.clear()
