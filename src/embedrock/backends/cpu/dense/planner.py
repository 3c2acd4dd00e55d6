"""Turns a graph into steps over buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embedrock.backends.cpu.dense import loops, products
from embedrock.backends.cpu.dense.fusion import Group, loop_shape, schedule
from embedrock.backends.cpu.dense.homes import borrowed_homes, final_homes
from embedrock.backends.cpu.dense.loop_kernel import Instruction
from embedrock.backends.cpu.dense.simplify import Pick
from embedrock.backends.cpu.dense.steps import Library, Step
from embedrock.backends.cpu.dense.views import Buffer, View, splits
from embedrock.risc.graph import Constant, Graph, Op, TensorType, Value
from embedrock.risc.ops.bundles import BundleType, Part
from embedrock.risc.ops.control import Control, Runner
from embedrock.risc.ops.layout import Concat, Iota, Slice, Transpose
from embedrock.risc.ops.linalg import Matmul
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape


class Plan:
    """The steps that compute a graph. Each output fills a buffer of its own."""

    def __init__(self, graph: Graph, updates: Mapping[int, int], prepare: Callable[[Graph], Runner]) -> None:
        """Plan the graph. `prepare` compiles the graphs inside branches and loops."""
        self.steps: list[Step] = []
        self.constants: dict[Buffer, np.ndarray] = {}
        self.inputs = [View.new(value.type) for value in graph.inputs]
        self.outputs = [View.new(value.type) for value in graph.outputs]
        self.listing: list[tuple[str, Group]] = []
        """Each group with the way it is computed, for printing."""
        self._prepare = prepare
        self._views = dict(zip(graph.inputs, self.inputs, strict=True))
        self._unshaped: dict[Value, View] = {}
        """The operand of each reshape that needs a copy. The copy is put off, since a loop may do without it."""
        self._bundles: dict[Value, list[View]] = {}

        groups = schedule(graph)
        self._homes = final_homes(graph, self.outputs)
        self._borrowed = borrowed_homes(graph, groups, self._homes, {self.outputs[n].buffer for n in updates})
        group_of = {value: group for group in groups for value in group}
        self._stored = {x for value in group_of for x in value.operands if group_of.get(x) is not group_of[value]}
        self._stored.update(graph.outputs)
        for group in groups:
            self.listing.append((self._plan(group), group))

        unclaimed = {view.buffer for step in self.steps if isinstance(step, Library) for view in step.writes}
        for number, value in enumerate(graph.outputs):
            view = self._view(value)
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
        operands = [self._view(operand) for operand in value.operands]
        match value.op:
            case Constant(array):
                self._views[value] = self._constant(array)
            case Reshape() if reshaped := operands[0].reshape(value.shape):
                self._views[value] = reshaped
            case Reshape():
                self._unshaped[value] = operands[0]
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
            case Matmul() if products.can_multiply(*operands):
                a, b = (self._arranged(operand, products.as_matrices) for operand in operands)
                result = self._arranged(self._place(value, contiguous=True), products.as_matrices)
                self.steps += products.product(a, b, result)
                return "tiled product"
            case Op() as op:
                self._library(value, op, operands)
                return "library call"
        return "view"

    def _loop(self, shape: tuple[int, ...], group: Group) -> None:
        members, walked = set(group), self._walked_shape(shape, group)
        sources = {value: self._sources(value, members, walked) for value in group}
        reads = list(dict.fromkeys(x for listed in sources.values() for x in listed if isinstance(x, View)))
        numbers: dict[View | Value, int] = {view: number for number, view in enumerate(reads)}
        instructions: list[Instruction] = []
        outputs = []
        for value in group:
            op, operands = value.op, tuple(numbers[source] for source in sources[value])
            if isinstance(op, Reduce):
                home = self._place(value, contiguous=True)
                kept = View.new(replace(value.type, shape=op.kept_shape(shape)), home.buffer)
                outputs.append(loops.Output(operands[0], replace(kept, offset=home.offset), op.kind))
                continue
            numbers[value] = operands[0] if isinstance(op, Iota) else len(reads) + len(instructions)
            if not isinstance(op, Iota):
                instructions.append(Instruction(None if isinstance(op, Pick) else op, value.dtype, operands))
            if value in self._stored:
                outputs.append(loops.Output(numbers[value], self._place(value).split(walked)))
        self.steps += loops.loop(walked, reads, instructions, outputs)

    def _walked_shape(self, shape: tuple[int, ...], group: Group) -> tuple[int, ...]:
        """Split the axes of a loop, if it can then read the operand of a reshape in place of a copy."""
        if any(isinstance(value.op, Reduce | Iota | Pick) for value in group):  # these depend on the axes
            return shape
        operands = (x for value in group for x in value.operands if x in self._unshaped and x.shape == shape)
        shapes = (self._unshaped[x].shape for x in operands)
        return next((finer for finer in shapes if splits(shape, finer) and finer[-1] >= loops.SHORTEST_ROW), shape)

    def _sources(self, value: Value, members: set[Value], walked: tuple[int, ...]) -> Sequence[View | Value]:
        """Return the inputs of `value` in its loop: views of memory, and earlier members of its group."""
        if isinstance(value.op, Iota):
            positions = View.new(replace(value.type, dtype=np.dtype(np.uint8)))
            return [loops.Addresses(loops.POSITIONS, value.dtype, value.shape, positions.strides)]
        if isinstance(value.op, Pick):
            x, indices = (self._view(operand) for operand in value.operands)
            rows = loops.Addresses(x.buffer, x.dtype, value.shape, (*x.strides[:-1], 0), x.offset)
            return [rows, indices, self._constant(np.array(x.strides[-1], np.int64))]
        shape = loop_shape(value) or ()
        return [x if x in members else self._read(x, shape, walked) for x in value.operands]

    def _read(self, value: Value, shape: tuple[int, ...], walked: tuple[int, ...]) -> View:
        """Return the view through which a loop over `shape`, with its axes split to `walked`, reads a value."""
        if walked == shape:
            return self._view(value)
        if (source := self._unshaped.get(value)) and (value.shape, source.shape) == (shape, walked):
            return source
        return self._view(value).broadcast(shape).split(walked)

    def _view(self, value: Value) -> View:
        """Return the view of a value that is already planned, making the copy that its reshape may have put off."""
        if source := self._unshaped.pop(value, None):
            self._views[value] = self._arranged(source, lambda view: view.reshape(value.shape))
        return self._views[value]

    def _constant(self, array: np.ndarray) -> View:
        view = View.new(TensorType.of(array))
        self.constants[view.buffer] = array
        return view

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
            home = self._borrowed.get(value) or View.new(value.type)
        self._views[value] = home
        return home

    def _arranged(self, view: View, arrange: Callable[[View], View | None]) -> View:
        """Return `arrange(view)`. If that gives None, arrange a contiguous copy of the view instead."""
        if (arranged := arrange(view)) is not None:
            return arranged
        self._move(view, copy := View.new(view.type))
        return self._arranged(copy, arrange)

    def _move(self, source: View, target: View) -> None:
        if source != target:
            self.steps += loops.copy(source, target)
