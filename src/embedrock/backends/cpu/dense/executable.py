"""Plans a graph for the CPU, gives each of its buffers a place in memory, and runs it."""

from collections.abc import Mapping, Sequence

import numpy as np

from embedrock import machine
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.dense import loops, memory
from embedrock.backends.cpu.dense.planner import Plan
from embedrock.backends.cpu.dense.simplify import simplify
from embedrock.backends.cpu.dense.stages import Fill, Frame, Places, stages
from embedrock.backends.cpu.dense.steps import Library
from embedrock.backends.cpu.dense.views import Buffer, View
from embedrock.risc.graph import Graph
from embedrock.risc.printing import Names

_NOTHING = np.empty(0, np.uint8)


class CpuExecutable:
    def __init__(self, graph: Graph, updates: Mapping[int, int]) -> None:
        self._graph = simplify(graph)
        plan = Plan(self._graph, updates, lambda inner: CpuExecutable(inner, {}))
        self._listing, self._variables = plan.listing, list(updates.values())
        results = [view for number, view in enumerate(plan.outputs) if number not in updates]
        returned = dict.fromkeys(v.buffer for step in plan.steps if isinstance(step, Library) for v in step.writes)
        self._to_allocate = [view for view in results if view.buffer not in returned]

        # The slots that are filled when a run starts come first.
        scratch = Buffer(0)
        later = [*plan.constants, *returned, loops.POSITIONS]
        slots = [*(view.buffer for view in (*plan.inputs, *self._to_allocate)), scratch, *later]
        places: Places = {buffer: (slot, 0) for slot, buffer in enumerate(slots)}
        self._later_arrays = [plan.constants.get(buffer, _NOTHING) for buffer in later]
        self._later_addresses = [buffers.address_of(array) if array.size else 0 for array in self._later_arrays]
        self._results = [(places[view.buffer][0], view.shape) for view in results]

        lifetimes, steps = memory.Lifetimes(plan.steps), list(plan.steps)
        for output, variable in updates.items():
            new, old = plan.outputs[output], plan.inputs[variable]
            if lifetimes.may_update(old.buffer, new.buffer):
                places[new.buffer] = places[old.buffer]
            else:
                steps += loops.copy(new, old)

        offsets, self._scratch_bytes = memory.pack(steps, places)
        machine.check_fits((self._scratch_bytes,), 1, "The program's temporary memory")
        places |= {buffer: (places[scratch][0], offset) for buffer, offset in offsets.items()}
        self._scratch = memory.Scratch.of_at_least(self._scratch_bytes)
        self._stages = stages(steps, places, temporary=returned.keys() - {view.buffer for view in results})

    def __call__(self, arguments: Sequence[np.ndarray], fill: Fill | None = None) -> list[np.ndarray]:
        """Run the program. A `fill` writes contiguous arguments first, with no return to Python in between."""
        given = [x if (flags := x.flags).c_contiguous and flags.aligned else _copy(x) for x in arguments]
        block = self._scratch.take()
        first = [*given, *map(_allocate, self._to_allocate), block]
        addresses = np.array([*map(buffers.address_of, first), *self._later_addresses], np.int64)
        frame = Frame(first + self._later_arrays, addresses)
        try:
            for stage in self._stages:
                stage(frame, fill)
                fill = None
        finally:
            self._scratch.give_back(block)
        for variable in self._variables:
            if given[variable] is not arguments[variable]:
                arguments[variable][...] = given[variable]
        return [
            array if (array := frame.arrays[slot]).shape == shape else array.reshape(shape)
            for slot, shape in self._results
        ]

    def describe(self) -> list[str]:
        names, lines = Names(self._graph), []
        for how, group in self._listing:
            definitions = names.definitions(group)
            if how.startswith("loop"):
                lines += [f"{how}:", *(f"    {line}" for line in definitions)]
            else:
                lines += [f"{line}  # {how}" for line in definitions]
        return [*lines, f"{names.ending()}  # {self._scratch_bytes:,} bytes of scratch memory"]


def _copy(argument: np.ndarray) -> np.ndarray:
    machine.check_fits(argument.shape, argument.itemsize, "Copying a strided argument")
    return argument.copy()


def _allocate(view: View) -> np.ndarray:
    return (np.empty if view.buffer.nbytes < buffers.SMALLEST_MAPPED else buffers.empty)(view.shape, view.dtype)
