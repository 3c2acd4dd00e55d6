"""Turns a graph into steps over buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embedrock.backends.cpu.dense import loops, products
from embedrock.backends.cpu.dense.fusion import Group, loop_shape, schedule
from embedrock.backends.cpu.dense.loop_kernel import Instruction
from embedrock.backends.cpu.dense.steps import Library, Step
from embedrock.backends.cpu.dense.views import Buffer, View
from embedrock.risc.graph import Constant, Graph, Op, Value
from embedrock.risc.ops.bundles import BundleType, Part
from embedrock.risc.ops.control import Control, Runner
from embedrock.risc.ops.layout import Concat, Iota, Slice, Transpose
from embedrock.risc.ops.linalg import Matmul
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


class Plan:
    """The steps of a graph. Each output ends up as the whole of a buffer of its own."""

    def __init__(self, graph: Graph, updates: Mapping[int, int], prepare: Callable[[Graph], Runner]) -> None:
        """`prepare` compiles the graphs inside branches and loops."""
        self.steps: list[Step] = []
        self.constants: dict[Buffer, np.ndarray] = {}
        self.inputs = [View.new(value.type) for value in graph.inputs]
        self.outputs = [View.new(value.type) for value in graph.outputs]
        self.listing: list[tuple[str, Group]] = []
        """How each group is done, for printing."""
        self._prepare = prepare
        self._views = dict(zip(graph.inputs, self.inputs, strict=True))
        self._bundles: dict[Value, list[View]] = {}
        self._homes = _homes(graph, self.outputs)

        groups = schedule(graph)
        group_of = {value: group for group in groups for value in group}
        self._stored = {x for value in group_of for x in value.operands if group_of.get(x) is not group_of[value]}
        self._stored.update(graph.outputs)
        for group in groups:
            self.listing.append((self._plan(group), group))

        unclaimed = {view.buffer for step in self.steps if isinstance(step, Library) for view in step.writes}
        for number, value in enumerate(graph.outputs):
            view = self._views[value]
            if view.buffer in unclaimed and view.is_whole and number not in updates:
                unclaimed.remove(view.buffer)
                self.outputs[number] = view
            else:
                self._move(view, self.outputs[number])

    def _plan(self, group: Group) -> str:
        value = group[0]
        if (shape := loop_shape(value)) is not None:
            self._loop(shape, group)
            return f"loop over {list(shape)}"
        if isinstance(value.op, Part):
            self._views[value] = self._bundles[value.operands[0]][value.op.number]
            return "view"
        operands = [self._views[operand] for operand in value.operands]
        match value.op:
            case Constant(array):
                self._views[value] = view = View.new(value.type)
                self.constants[view.buffer] = array
            case Reshape(shape):
                self._views[value] = self._arranged(operands[0], lambda view: view.reshape(shape))
            case Broadcast(shape):
                self._views[value] = operands[0].broadcast(shape)
            case Transpose(perm):
                self._views[value] = operands[0].transpose(perm)
            case Slice(region):
                self._views[value] = operands[0].slice(region)
            case Concat() as op:
                self._views[value] = home = self._homes[value]
                for part, region in zip(operands, op.regions(*value.operands), strict=True):
                    self._move(part, home.slice(region))
                return "copy"
            case Matmul() if (
                value.dtype in products.GEMM and max(*value.shape, *operands[0].shape) <= products.LARGEST_SIZE
            ):
                a, b = (self._arranged(operand, products.as_matrices) for operand in operands)
                result = self._arranged(self._place(value, contiguous=True), products.as_matrices)
                self.steps += products.product(a, b, result)
                return "BLAS"
            case Op() as op:
                self._library(value, op, operands)
                return "library call"
        return "view"

    def _loop(self, shape: tuple[int, ...], group: Group) -> None:
        members = set(group)
        read = {x: self._views[x] for value in group for x in value.operands if x not in members}
        read |= {value: View.new(value.type, loops.POSITIONS) for value in group if isinstance(value.op, Iota)}
        numbers = {value: number for number, value in enumerate(read)}
        instructions, outputs = [], []
        for value in group:
            operands = tuple(numbers[operand] for operand in value.operands)
            if isinstance(value.op, Reduce):
                kept = View.new(replace(value.type, shape=value.op.kept_shape(shape)))
                home = self._place(value, contiguous=True)
                outputs.append(
                    loops.Output(operands[0], replace(kept, buffer=home.buffer, offset=home.offset), value.op.kind)
                )
                continue
            if value not in numbers and value.op is not None:
                numbers[value] = len(numbers)
                instructions.append(Instruction(value.op, value.dtype, operands))
            if value in self._stored:
                outputs.append(loops.Output(numbers[value], self._place(value)))
        self.steps += loops.loop(shape, list(read.values()), instructions, outputs)

    def _library(self, value: Value, op: Op, operands: list[View]) -> None:
        if isinstance(value.type, BundleType):
            self._bundles[value] = results = [View.new(part) for part in value.type.parts]
        else:
            self._views[value] = View.new(value.type)
            results = [self._views[value]]

        def evaluate(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                return op.evaluate(*arrays) if value in self._bundles else [op.evaluate(*arrays)]

        self.steps.append(Library(op.runner(self._prepare) if isinstance(op, Control) else evaluate, operands, results))

    def _place(self, value: Value, *, contiguous: bool = False) -> View:
        """Decide where a step is to write `value`."""
        home = self._homes.get(value)
        if home is None or (contiguous and not home.is_contiguous):
            home = View.new(value.type)
        self._views[value] = home
        return home

    def _arranged(self, view: View, arrange: Callable[[View], View | None]) -> View:
        """`arrange(view)`, or if that cannot be, the same of a contiguous copy."""
        if (arranged := arrange(view)) is not None:
            return arranged
        self._move(view, copy := View.new(view.type))
        return self._arranged(copy, arrange)

    def _move(self, source: View, target: View) -> None:
        if source != target:
            self.steps += loops.copy(source, target)


def _homes(graph: Graph, outputs: list[View]) -> dict[Value, View]:
    """Where values are wanted in the end: in an output, or in a concatenation. Computing them there saves a copy."""
    homes = dict(zip(graph.outputs, outputs, strict=True))
    for value, op in reversed(graph.nodes):
        if isinstance(op, Concat):
            home = homes.setdefault(value, View.new(value.type))
            for part, region in zip(value.operands, op.regions(*value.operands), strict=True):
                homes.setdefault(part, home.slice(region))
        elif isinstance(op, Reshape) and value in homes and (reshaped := homes[value].reshape(value.operands[0].shape)):
            homes.setdefault(value.operands[0], reshaped)
    return homes
