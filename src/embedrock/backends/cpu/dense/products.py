"""Plans matrix products as tiles, each a task of the native pool."""

import math

from embedrock import dtypes
from embedrock.backends.cpu.dense import blas, gemm, loops
from embedrock.backends.cpu.dense.steps import Native, boxes
from embedrock.backends.cpu.dense.views import View
from embedrock.backends.cpu.llvm import jit
from embedrock.backends.threads import get_num_threads
from embedrock.risc.graph import TensorType

TILE_SIDE = 512  # a tile's part of the left operand then stays in the second-level cache
TASK_WORK = 1 << 19  # multiply-adds; this takes tens of microseconds, and smaller tasks are not worth sharing
MOST_TILES = 256
STRIP_WIDTH = 64  # a whole number of the panels of `gemm`
PACKING_ROWS = 24  # packing a strip takes as long as computing this many of its rows
SHARED_ELEMENTS = 1 << 20  # a left operand of this size stays in the last-level cache


def can_multiply(a: View, b: View) -> bool:
    return a.dtype in blas.GEMM and max(*a.shape[-2:], b.shape[-1]) <= blas.LARGEST_SIZE


def as_matrices(view: View) -> View | None:
    """Reshape a view to `[batch, rows, columns]`.

    Return None unless each matrix is row- or column-major, without overlap.
    """
    matrices = view.reshape((math.prod(view.shape[:-2]), *view.shape[-2:]))
    return None if matrices is None or _strides(matrices) is None else matrices


def _strides(matrices: View) -> tuple[int, int, int] | None:
    """Return the strides in a form that BLAS accepts, or None if there is none.

    One stride must be one element, and the other at least a whole row or column, even along an axis of size 1.
    """
    _, rows, columns = matrices.shape
    step, down, across = matrices.strides
    item = matrices.dtype.itemsize
    if rows == 1:
        down = columns * item if across == item else item
    for unit, leading, length in ((across, down, columns), (down, across, rows)):
        if unit == item and max(length, 2) <= leading // item <= blas.LARGEST_SIZE:
            return step, down, across
    return None


def can_write(result: View, depth: int) -> bool:
    """Return whether writing a product into this view, whose rows may have gaps, gives the usual bits."""
    matrices = as_matrices(result)
    if matrices is None or _calls_blas(result) or matrices.strides[-1] != result.dtype.itemsize:
        return False
    batch, m, n = matrices.shape
    return _tile(batch, m, n, depth)[-1] == depth  # partial products are summed only into a contiguous result


def _calls_blas(result: View) -> bool:
    return result.dtype != dtypes.float32 or not gemm.suits(jit.host())


def product(a: View, b: View, result: View) -> list[Native]:
    """Return the steps of `result = a @ b`.

    All three come from `as_matrices` and have 2 columns or more, and `result` is contiguous or passes `can_write`.
    """
    sizes = (*result.shape, a.shape[2])
    calls_blas = _calls_blas(result)
    batch, height, width, depth = _tile(*sizes)
    if not calls_blas:  # the bits of our kernel depend only on a tile's depth, but those of BLAS on every side
        height, width = _as_strip(height, width, *sizes[1:])
    counts, settings = boxes(sizes, (batch, height, width, depth))
    loops.prepare_total(result, "sum")
    written = result if counts[3] == 1 else View.new(TensorType(result.dtype, (counts[3], *result.shape)))
    for place, matrices in ((a, a), (b, b), (written, result)):
        settings += [place, *(_strides(matrices) or ())]
    settings.append(result.type.nbytes)

    is_plain = b.strides[2] == b.dtype.itemsize and math.gcd(width, sizes[2]) % STRIP_WIDTH == 0
    function = blas.blas_tile(dtype=result.dtype) if calls_blas else gemm.gemm_tile(is_plain=is_plain)
    step = Native(function, math.prod(counts), settings, [a, b], [written], calls_blas=calls_blas)
    return [step] if written is result else [step, *loops.total(written, result, "sum")]


def _tile(batch: int, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Choose a task's extent along the batch and each side.

    It depends only on the shapes, so results repeat bit for bit.
    """
    sides = [m, n, k]
    tasks = batch
    while tasks < MOST_TILES:
        lengths = [2 * sides[0], sides[1], sides[2] // 2]  # splitting rows is free; splitting the depth costs a pass
        if max(lengths) <= TILE_SIDE:
            if tasks > 1 or math.prod(sides) < 2 * TASK_WORK:
                break
            lengths.pop()  # the depth stays whole, so that a row has the same bits among few rows as among many
        longest = lengths.index(max(lengths))
        sides[longest] = -(-sides[longest] // 32) * 16  # half, rounded up to whole vectors
        tasks *= 2
    return max(TASK_WORK // max(math.prod(sides), 1 << 12), 1), sides[0], sides[1], sides[2]


def _as_strip(height: int, width: int, m: int, n: int, k: int) -> tuple[int, int]:
    """Make a tile tall and narrow, if the left operand is cheap to read again.

    Each tile packs its columns of the right operand, so the rows are cut only to keep the threads evenly busy.
    """
    if height == m or m * k > SHARED_ELEMENTS:
        return height, width
    most, strips, threads = math.ceil(m / height), math.ceil(n / STRIP_WIDTH), get_num_threads()
    # Strips make no fewer tasks than tiles would, in case threads are added later.
    least = min(math.ceil(most * math.ceil(n / width) / strips), most)
    cuts = min(range(least, most + 1), key=lambda cuts: math.ceil(cuts * strips / threads) * (m / cuts + PACKING_ROWS))
    return math.ceil(m / cuts), STRIP_WIDTH
