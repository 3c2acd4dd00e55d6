"""Turns a graph into a list of torch calls.

A check does not wait for the device: it adds a `Doubt` to the call's list, to be read later. So every op must be safe
on the values that a failed check leaves. Only a branch or a loop waits, since the host must know what to queue next.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from embedrock.backends.cuda.dense.elementwise import elementwise, held_as
from embedrock.backends.cuda.dense.ops import LOWERINGS, index_bound
from embedrock.backends.cuda.gpu import Gpu, torch_type
from embedrock.backends.devices import Device, DeviceArray, Doubt
from embedrock.dtypes import int64
from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.control import CheckFits, Condition, While
from embedrock.risc.ops.elementwise import Elementwise
from embedrock.risc.ops.indexing import check_indices
from embedrock.risc.ops.layout import Iota

Step: TypeAlias = Callable[..., Any]
"""A function that takes the call's list of doubts, and then the operands."""


@runtime_checkable
class SparseOp(Protocol):
    """An op that runs on the sparse kernels, as the segment ops do."""

    def doubts(self, device: Device, *operands: DeviceArray) -> list[Doubt]: ...

    def queue(self, device: Device, *operands: DeviceArray) -> DeviceArray: ...


class Steps:
    """Runs a whole graph as one `Step`. Its results may be views of its operands, or of `all_constants`."""

    def __init__(self, gpu: Gpu, device: Device, graph: Graph) -> None:
        self._gpu, self._device, self._graph = gpu, device, graph
        self._constants = {
            value: gpu.tensor(op.array).view(held_as(value.dtype))
            for value, op in graph.nodes
            if isinstance(op, Constant)
        }
        self.all_constants = list(self._constants.values())
        """The graph's constants, including those of its branches and loops."""
        last_use = {operand: value for value, _ in graph.nodes for operand in value.operands}
        kept, self._steps = set(graph.outputs), []
        for value, op in graph.nodes:
            if value not in self._constants:
                dead = [operand for operand in set(value.operands) - kept if last_use[operand] is value]
                self._steps.append((value, self._step(value, op), dead))

    def __call__(self, doubts: list[Doubt], *inputs: Tensor) -> list[Tensor]:
        known = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        for value, step, dead in self._steps:
            known[value] = step(doubts, *[known[operand] for operand in value.operands])
            for operand in dead:
                del known[operand]
        return [known[value] for value in self._graph.outputs]

    def _step(self, value: Value, op: Op) -> Step:
        match op:
            case Condition():
                return functools.partial(_branch, self._device, self._inner(op.if_true), self._inner(op.if_false))
            case While():
                return functools.partial(_loop, self._device, self._inner(op.test), self._inner(op.body))
            case CheckFits():
                return functools.partial(_check_fits, op)
            case SparseOp():
                return functools.partial(_sparse, self._device, op, value)
        function = _lower(self._gpu, value, op)
        if (bound := index_bound(op, value)) is None or _known_within(value.operands[-1], bound):
            return lambda _, *operands: function(*operands)
        return functools.partial(_index, function, bound, self._gpu.tensor(np.array(bound, int64)))

    def _inner(self, graph: Graph) -> "Steps":
        steps = Steps(self._gpu, self._device, graph)
        self.all_constants += steps.all_constants
        return steps


def _lower(gpu: Gpu, value: Value, op: Op) -> Callable[..., Tensor]:
    if value.size == 0:
        return lambda *_: gpu.empty(*value.shape, dtype=value.dtype).view(held_as(value.dtype))
    if isinstance(op, Iota):
        return lambda: torch.arange(value.size, device=gpu.device).reshape(value.shape)
    if isinstance(op, Elementwise):
        return elementwise(op.name, value.operands[0].dtype)
    return functools.partial(LOWERINGS[type(op)], op, value)


def _known_within(indices: Value, bound: int | tuple[int, ...]) -> bool:
    return isinstance(op := indices.op, Constant) and bool(((op.array >= 0) & (op.array < np.array(bound))).all())


def _index(
    function: Callable[..., Tensor], bound: int | tuple[int, ...], limit: Tensor, doubts: list[Doubt], *operands: Tensor
) -> Tensor:
    indices = operands[-1].long()
    is_bad = DeviceArray(((indices < 0) | (indices >= limit)).any())
    doubts.append(Doubt(is_bad, lambda: check_indices(np.asarray(DeviceArray(indices)), bound)))
    return function(*operands)


def _check_fits(op: CheckFits, doubts: list[Doubt], x: Tensor) -> list[Tensor]:
    given, wanted = np.iinfo(op.operand.dtype), np.iinfo(op.dtype)
    low, high = max(given.min, wanted.min), min(wanted.max, torch.iinfo(x.dtype).max)
    number = DeviceArray(x.view(torch_type(op.operand.dtype)))
    doubts.append(Doubt(DeviceArray((x < low) | (x > high)), lambda: op.evaluate(np.asarray(number))))
    return [x]


def _sparse(device: Device, op: SparseOp, value: Value, doubts: list[Doubt], *operands: Tensor) -> Tensor:
    arrays = [DeviceArray(x.view(torch_type(v.dtype))) for x, v in zip(operands, value.operands, strict=True)]
    doubts += op.doubts(device, *arrays)
    result: Tensor = op.queue(device, *arrays).tensor
    return result.view(held_as(value.dtype))


def _branch(
    device: Device, if_true: Steps, if_false: Steps, doubts: list[Doubt], pred: Tensor, *operands: Tensor
) -> list[Tensor]:
    return (if_true if _decide(device, doubts, pred) else if_false)(doubts, *operands)


def _loop(device: Device, test: Steps, body: Steps, doubts: list[Doubt], *operands: Tensor) -> Sequence[Tensor]:
    """Run a while loop. The operands are the state, and then the values that its graphs capture."""
    arrays = list(operands)
    while _decide(device, doubts, *test(doubts, *arrays)):
        state = body(doubts, *arrays)
        arrays[: len(state)] = state
    return arrays


def _decide(device: Device, doubts: list[Doubt], pred: Tensor) -> bool:
    """Wait for `pred`, and return it. Pending checks are read too, so that a bad index cannot steer the program."""
    (answer,) = device.settle(doubts, DeviceArray(pred))
    doubts.clear()
    return bool(answer)
