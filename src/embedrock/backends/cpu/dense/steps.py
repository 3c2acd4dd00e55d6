"""The steps of a planned program, and the settings that its kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embedrock.backends.cpu.dense.views import Buffer, View
from embedrock.backends.cpu.llvm import Array, Expr, Field, Function, Kernel, Record
from embedrock.risc.ops.control import Runner


@dataclass(frozen=True)
class Native:
    """A native step, which calls `function(Context, task, thread)` for each of `tasks` tasks and cannot fail.

    The function reads `settings` through `Settings`.
    """

    function: Function
    tasks: int
    settings: list[int | View]
    reads: list[View]
    writes: list[View]
    overwritable: tuple[View, ...] = ()
    """The writes that may share memory with a read of the same layout, because each element is read first."""
    calls_blas: bool = False

    def may_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Return whether the step still works if `old` and `new` are the same memory."""
        written = [view for view in self.writes if view.buffer is new]
        touched = written + [view for view in self.reads if view.buffer is old]
        layouts = {(view.dtype.itemsize, view.shape, view.strides, view.offset) for view in touched}
        return len(layouts) == 1 and all(view in self.overwritable for view in written)


@dataclass(frozen=True)
class Library:
    """A step that calls Python, and may raise. The arrays that it returns become the buffers of `writes`."""

    function: Runner
    reads: list[View]
    writes: list[View]


Step = Native | Library


class Context(Record):
    function = Field()
    settings = Field()
    bases = Field()  # each slot's address in this run; the settings then stay constant, and threads can share them


def boxes(sizes: Sequence[int], extents: Sequence[int]) -> tuple[list[int], list[int | View]]:
    """Cut an index space into one box for each task. Return the number of boxes along each axis, and their settings."""
    axes = list(zip(sizes, extents, strict=True))
    return [-(-size // extent) for size, extent in axes], [number for axis in axes for number in axis]


@dataclass(frozen=True)
class Span:
    """The range of box `number` along an axis of `size` elements."""

    size: Expr
    number: Expr
    start: Expr
    length: Expr

    @property
    def stop(self) -> Expr:
        return self.start + self.length


class Settings:
    """Reads a step's settings in the order that they were listed. A view is stored as a slot and an offset."""

    def __init__(self, k: Kernel, context: Expr) -> None:
        record = Context(k, context)
        self._words, self._bases, self._position = Array(k, record.settings), Array(k, record.bases), 0

    def number(self) -> Expr:
        self._position += 1
        return self._words[self._position - 1]

    def numbers(self, count: int) -> list[Expr]:
        return [self.number() for _ in range(count)]

    def address(self) -> Expr:
        return self._bases[self.number()] + self.number()

    def box(self, task: Expr, rank: int) -> list[Span]:
        """Return this task's box, as a span along each axis. It reads the settings that `boxes` made."""
        spans = []
        for size, extent in reversed([self.numbers(2) for _ in range(rank)]):
            count = (size + extent - 1) // extent
            task, number = task // count, task % count
            spans.append(Span(size, number, number * extent, Kernel.min(extent, size - number * extent)))
        return spans[::-1]


def buffers_of(step: Step) -> Iterator[Buffer]:
    return (view.buffer for view in (*step.reads, *step.writes))
