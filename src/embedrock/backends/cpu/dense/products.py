"""Matrix products: tiles of them are tasks of the native pool, and each task calls a single-threaded BLAS."""

import ctypes
import functools
import math
import os
from types import TracebackType
from typing import Any

from embedrock import dtypes
from embedrock.backends.cpu.dense import loops
from embedrock.backends.cpu.dense.steps import Native, Settings, boxes
from embedrock.backends.cpu.dense.views import View
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.dtypes import DType
from embedrock.locks import Lock
from embedrock.risc.graph import TensorType

GEMM = {dtypes.float32: "sgemm", dtypes.float64: "dgemm"}
LARGEST_SIZE = 2**31 - 1  # BLAS counts in 32 bits
TILE_SIDE = 512  # BLAS repacks its operands for each tile, which costs less the larger the tile is
TASK_WORK = 1 << 19  # multiply-adds: about ten microseconds, below which sharing does not pay
MOST_TILES = 256


def as_matrices(view: View) -> View | None:
    """The view as `[batch, rows, columns]` if BLAS can read it so: by rows or by columns, without overlap."""
    matrices = view.reshape((math.prod(view.shape[:-2]), *view.shape[-2:]))
    if matrices is None or (_leading(matrices) is None and _leading(matrices.transpose((0, 2, 1))) is None):
        return None
    return matrices


def _leading(matrices: View) -> int | None:
    """The elements from one row to the next, if each row is contiguous."""
    (_, rows, columns), (_, row_stride, stride), item = matrices.shape, matrices.strides, matrices.dtype.itemsize
    leading = row_stride // item if rows > 1 else columns
    return leading if (columns == 1 or stride == item) and columns <= leading <= LARGEST_SIZE else None


def product(a: View, b: View, result: View) -> list[Native]:
    """The steps of `result = a @ b`. All are `[batch, rows, columns]`, and `result` is contiguous."""
    (batch, m, k), n = a.shape, b.shape[2]
    sizes = (batch, m, n, k)
    counts, settings = boxes(sizes, _tile(*sizes))
    loops.prepare_total(result, "sum")
    written = result if counts[3] == 1 else View.new(TensorType(result.dtype, (counts[3], *result.shape)))

    for matrices in (a, b):
        by_rows = _leading(matrices)
        leading = by_rows or _leading(matrices.transpose((0, 2, 1))) or 0
        settings += [matrices, *matrices.strides, ord("N" if by_rows else "T"), leading]
    settings += [written, *result.strides, result.type.nbytes, _gemm_address(result.dtype)]
    step = Native(product_tile(dtype=result.dtype), math.prod(counts), settings, [a, b], [written], calls_blas=True)
    return [step] if written is result else [step, *loops.total(written, result, "sum")]


def _tile(batch: int, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """A task's extent along the batch and each side. It depends on nothing else, so neither do a result's bits."""
    sides = [m, n, k]
    tasks = batch
    while tasks < MOST_TILES:
        lengths = [sides[0], sides[1], sides[2] // 2]  # cutting the inner side costs a pass to add the parts
        if max(lengths) <= TILE_SIDE and (tasks > 1 or math.prod(sides) < 2 * TASK_WORK):
            break
        longest = lengths.index(max(lengths))
        sides[longest] = -(-sides[longest] // 32) * 16  # half, in whole vectors
        tasks *= 2
    return max(TASK_WORK // max(math.prod(sides), 1 << 12), 1), sides[0], sides[1], sides[2]


@kernel
def product_tile(k: Kernel, context: Expr, task: Expr, thread: Expr, *, dtype: DType) -> None:
    settings = Settings(k, context)
    batch, rows, columns, inner = settings.box(task, rank=4)

    def corner(i: Expr, j: Expr) -> tuple[Expr, Expr]:
        """The address of element (i, j) of the first matrix, and the bytes from one matrix to the next."""
        address, (matrix_stride, row_stride, stride) = settings.address(), settings.numbers(3)
        return address + batch.start * matrix_stride + i * row_stride + j * stride, matrix_stride

    def by_reference(value: Expr) -> Expr:
        Array(k, address := k.stack(8), value.dtype)[0] = value
        return address

    def integers(*values: Expr) -> list[Expr]:
        return [by_reference(value.astype(dtypes.int32)) for value in values]

    (a, a_step), (a_order, a_leading) = corner(rows.start, inner.start), integers(*settings.numbers(2))
    (b, b_step), (b_order, b_leading) = corner(inner.start, columns.start), integers(*settings.numbers(2))
    c, c_step = corner(rows.start, columns.start)
    c += inner.number * settings.number()
    gemm = settings.number()
    one, zero = (by_reference(k.constant(number, dtype)) for number in (1, 0))
    *sides, c_leading = integers(columns.length, rows.length, inner.length, columns.size)
    with k.loop(0, batch.length) as i:  # BLAS is column-major, so ask for Cᵀ = Bᵀ Aᵀ
        operands = b + i * b_step, b_leading, a + i * a_step, a_leading
        k.call(gemm, b_order, a_order, *sides, one, *operands, zero, c + i * c_step, c_leading)


@functools.cache
def _gemm_address(dtype: DType) -> int:
    import scipy.linalg.cython_blas  # slow to import, and only products need it

    capsule = scipy.linalg.cython_blas.__pyx_capi__[GEMM[dtype]]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule)))


class _OneBlasThread:
    """Holds BLAS to one thread while any program is inside, since its threads and ours would fight for the cores."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._inside = 0
        self._before: list[tuple[Any, int]] = []
        os.register_at_fork(after_in_child=self._forget_callers)

    @functools.cached_property
    def _libraries(self) -> list[Any]:
        import threadpoolctl

        return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside and not self._before:
                self._before = [(library, library.get_num_threads()) for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._inside += 1

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._lock:
            self._inside -= 1
            while self._before and not self._inside:
                library, threads = self._before.pop()
                library.set_num_threads(threads)

    def _forget_callers(self) -> None:
        self._inside = 0


one_blas_thread = _OneBlasThread()
