"""Plans fused loops: orders their axes, cuts them into a *box* for each task, and combines partial reductions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from embedrock import dtypes
from embedrock.backends.cpu.dense.loop_kernel import Body, Instruction, Load, Store, Walk, fused_loop
from embedrock.backends.cpu.dense.steps import Native, boxes
from embedrock.backends.cpu.dense.views import Axis, Buffer, View, merge_axes
from embedrock.risc.graph import TensorType

BOX_ELEMENTS = 1 << 14  # a few microseconds of work, and few enough sequential additions to keep a sum accurate
LEAST_REDUCED = 32  # a box reduces at least this many elements, so that its partial results are small beside its input
SHORTEST_ROW = 8  # axes are not split into shorter rows, which would leave most of a vector idle

POSITIONS = Buffer(0)
"""A fake buffer at address 0, so that each byte's address equals its position. `Iota` reads those addresses."""


class Addresses(View):
    """A view of which a loop reads each element's address instead of its value."""


@dataclass(frozen=True)
class Output:
    """Stores value number `source` in `view`. A reduction's view is contiguous, with size 1 on the reduced axes."""

    source: int
    view: View
    reduction: str | None = None


def loop(
    shape: tuple[int, ...], reads: Sequence[View], instructions: Sequence[Instruction], outputs: Sequence[Output]
) -> list[Native]:
    """Return the steps that compute `outputs` at every index of `shape`, to which all views broadcast."""
    views = [view.broadcast(shape) for view in (*reads, *(output.view for output in outputs))]
    plain = [output.view for output in outputs if output.reduction is None]
    guide = max(plain or views[: len(reads)], key=_elements).broadcast(shape)
    order = sorted(range(len(shape)), key=lambda axis: -(abs(guide.strides[axis]) or math.inf))
    axes = merge_axes([(shape[axis], tuple(view.strides[axis] for view in views)) for axis in order])
    axes = axes or [(1, tuple(view.dtype.itemsize for view in views))]
    gathers = any(isinstance(view, Addresses) for view in reads)  # LLVM gathers only vectors
    return _steps(axes, views[: len(reads)], instructions, outputs, is_scalar=math.prod(shape) == 1 and not gathers)


def copy(source: View, target: View) -> list[Native]:
    if 0 in target.shape:
        return []
    return loop(_bits(target).shape, [_bits(source)], [], [Output(0, _bits(target))])


def total(partials: View, target: View, reduction: str) -> list[Native]:
    """Return the steps that reduce `partials`, consecutive copies of the contiguous `target`.

    One kernel fits all shapes.
    """
    size, item = target.type.size, target.dtype.itemsize
    axes: list[Axis] = [(partials.type.size // size, (size * item, 0)), (size, (item, item))]
    return _steps(axes, [partials], [], [Output(0, target, reduction)])


def prepare_total(target: View, reduction: str) -> None:
    """Compile the kernel of `total` now, so that a later, larger batch that needs it does not wait for LLVM."""
    load, store = Load(target.dtype, Walk.CONTIGUOUS), Store(0, target.dtype, Walk.CONTIGUOUS, reduction, (0,))
    fused_loop(body=Body(rank=2, loads=(load,), instructions=(), stores=(store,)))


def _steps(
    axes: list[Axis],
    reads: Sequence[View],
    instructions: Sequence[Instruction],
    outputs: Sequence[Output],
    *,
    is_scalar: bool = False,
) -> list[Native]:
    sizes = [size for size, _ in axes]
    strides = list(zip(*(strides for _, strides in axes), strict=True))
    read_strides, write_strides = strides[: len(reads)], strides[len(reads) :]
    extents = _box(sizes, [any(along[axis] == 0 for along in write_strides) for axis in range(len(axes))])
    counts, settings = boxes(sizes, extents)

    loads, stores, writes, totals = [], [], [], []
    for view, along in zip(reads, read_strides, strict=True):
        walk = _walk(view, along) if any(along) else Walk.SCALAR
        loads.append(Load(view.dtype, Walk.ADDRESS if isinstance(view, Addresses) else walk))
        settings += [view, *along]
    for output, along in zip(outputs, write_strides, strict=True):
        view, copies, box_strides = output.view, 1, []
        if output.reduction:
            for count, stride in zip(counts, along, strict=True):
                box_strides.append(0 if stride else copies * view.type.nbytes)
                copies *= 1 if stride else count
            prepare_total(view, output.reduction)
            if copies > 1:
                view = View.new(TensorType(view.dtype, (copies, *view.shape)))
                totals += total(view, output.view, output.reduction)
        reduced = tuple(axis for axis, stride in enumerate(along[:-1]) if stride == 0)
        stores.append(Store(output.source, view.dtype, _walk(view, along), output.reduction, reduced))
        settings += [view, *along, *box_strides]
        writes.append(view)

    function = fused_loop(body=Body(len(axes), tuple(loads), tuple(instructions), tuple(stores), is_scalar))
    overwritable = tuple(output.view for output in outputs if output.reduction is None)
    return [Native(function, math.prod(counts), settings, list(reads), writes, overwritable), *totals]


def _box(sizes: list[int], is_reduced: list[bool]) -> list[int]:
    """Choose a task's extent along each axis. Inner axes are kept whole, so that the task walks memory in order."""
    extents: list[int] = []
    for size, reduced in zip(reversed(sizes), reversed(is_reduced), strict=True):
        extents.append(min(size, max(BOX_ELEMENTS // math.prod(extents), LEAST_REDUCED if reduced else 1)))
    return extents[::-1]


def _walk(view: View, strides: tuple[int, ...]) -> Walk:
    return {0: Walk.STILL, view.dtype.itemsize: Walk.CONTIGUOUS}.get(strides[-1], Walk.STRIDED)


def _elements(view: View) -> int:
    """Count the view's distinct elements, leaving out the repeats of a broadcast."""
    return math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)


def _bits(view: View) -> View:
    """View the elements as unsigned integers, so that a kernel copies their bits unchanged."""
    if view.dtype.itemsize <= 8:
        return replace(view, dtype=dtypes.bits_of(view.dtype))
    return replace(view, dtype=dtypes.uint64, shape=(*view.shape, 2), strides=(*view.strides, 8))
