"""Runs steps. Consecutive native steps run in one native call, during which no thread needs the GIL."""

import contextlib
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.dense.blas import one_blas_thread
from embedrock.backends.cpu.dense.memory import Lifetimes
from embedrock.backends.cpu.dense.steps import Context, Library, Native, Step
from embedrock.backends.cpu.dense.views import Buffer, View
from embedrock.backends.cpu.llvm import Expr, Field, Kernel, Record, kernel
from embedrock.backends.cpu.llvm.subnormals import flushing_subnormals
from embedrock.backends.cpu.pool import current_pool, parallel_for
from embedrock.errors import Error
from embedrock.risc.graph import TensorType, unshared

Places: TypeAlias = dict[Buffer, tuple[int, int]]
"""For each buffer, the slot of the `Frame` that holds it, and its offset there."""


class Frame(NamedTuple):
    """The memory of one run: a contiguous array in each slot, and the arrays' addresses."""

    arrays: list[np.ndarray]
    addresses: np.ndarray


Fill: TypeAlias = Callable[[Sequence[int]], object]
"""Writes a program's arguments, and then makes the call that it is given, if any: see `drivers.drive`."""


def stages(steps: Sequence[Step], places: Places, temporary: Set[Buffer]) -> list["_Stretch | _Call"]:
    """Group the steps into callables. `temporary` holds the library results that can be freed after their last use."""
    last = Lifetimes(steps).last
    pending = sorted(temporary, key=last.__getitem__, reverse=True)
    result: list[_Stretch | _Call] = []
    stretch: list[Native] = []
    for number, step in enumerate([*steps, None]):
        if isinstance(step, Native):
            stretch.append(step)
            continue
        if stretch:
            result.append(_Stretch(stretch, places))
            stretch = []
        if step is not None:
            dead = []
            while pending and last[pending[-1]] < number:
                dead.append(places[pending.pop()][0])
            result.append(_Call(step, places, dead))
    return result


class _Job(Record):
    function = Field()
    tasks = Field()
    settings = Field()  # an offset in bytes from the first job


@kernel
def run_jobs(k: Kernel, pool: Expr, jobs: Expr, count: Expr, bases: Expr) -> None:
    with k.loop(0, count) as number:
        job = _Job.at(k, jobs, number)
        context = Context.on_stack(k, function=job.function, settings=jobs + job.settings, bases=bases)
        parallel_for(k, pool, run_task(), context.address, job.tasks)


@kernel
def run_task(k: Kernel, context: Expr, task: Expr, thread: Expr) -> None:
    with flushing_subnormals(k):  # otherwise a dead unit's momentum would decay to subnormals, and stay there
        k.call(Context(k, context).function, context, task, thread)


class _Stretch:
    def __init__(self, steps: list[Native], places: Places) -> None:
        jobs: list[int] = []
        settings: list[int] = []
        for step in steps:
            start = _Job.size() * len(steps) + 8 * len(settings)
            jobs += _Job.pack(function=step.function.address, tasks=step.tasks, settings=start)
            for setting in step.settings:
                if isinstance(setting, View):
                    slot, offset = places[setting.buffer]
                    settings += [slot, offset + setting.offset]
                else:
                    settings.append(setting)
        self._words = np.array(jobs + settings, np.int64)
        self._functions = [step.function for step in steps]  # these references keep the code loaded
        self._run = run_jobs()
        self._limit = one_blas_thread if any(step.calls_blas for step in steps) else contextlib.nullcontext()

    def __call__(self, frame: Frame, fill: Fill | None) -> None:
        pool = current_pool()
        arguments = pool.address, address_of(self._words), len(self._functions), address_of(frame.addresses)
        with self._limit:
            if fill:
                fill((self._run.address, *arguments))
            else:
                self._run.call(*arguments)


class _Call:
    def __init__(self, step: Library, places: Places, dead_slots: list[int]) -> None:
        self._step, self._places, self._dead_slots = step, places, dead_slots

    def __call__(self, frame: Frame, fill: Fill | None) -> None:
        if fill:
            fill(())
        for slot in self._dead_slots:
            frame.arrays[slot] = np.empty(0)
        seen = [self._operand(frame, view) for view in self._step.reads]
        for view, result in zip(self._step.writes, self._step.function(seen), strict=True):
            array = np.require(unshared(result, seen), requirements=["C", "A"])
            if TensorType.of(array) != view.type:  # later kernels would read out of bounds
                raise Error(f"An op declared a result of {view.type}, but returned {TensorType.of(array)}.")
            slot, _ = self._places[view.buffer]
            frame.arrays[slot], frame.addresses[slot] = array, address_of(array)
            seen.append(array)

    def _operand(self, frame: Frame, view: View) -> np.ndarray:
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        slot, offset = self._places[view.buffer]
        return np.ndarray(view.shape, view.dtype, frame.arrays[slot], offset + view.offset, view.strides)
