"""Computes a tile of a matrix product with one call of SciPy's BLAS."""

import ctypes
import functools
import os
from types import TracebackType
from typing import Any

from embedrock import dtypes, lazy
from embedrock.backends.cpu.dense.tiles import Matrix, Tile
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.dtypes import DType
from embedrock.locks import Lock

GEMM = {dtypes.float32: "sgemm", dtypes.float64: "dgemm"}
LARGEST_SIZE = 2**31 - 1  # BLAS takes sizes as 32-bit integers


@kernel
def blas_tile(k: Kernel, context: Expr, task: Expr, thread: Expr, *, dtype: DType) -> None:
    tile = Tile(k, context, task)

    def by_reference(value: Expr, dtype: DType = dtypes.int32) -> Expr:
        Array(k, address := k.stack(8), dtype)[0] = value.astype(dtype)
        return address

    def is_by_rows(matrix: Matrix) -> Expr:
        return matrix.column_stride == dtype.itemsize

    def operand(matrix: Matrix) -> tuple[Expr, Expr]:
        leading = is_by_rows(matrix).where(matrix.row_stride, matrix.column_stride) // dtype.itemsize
        return matrix.address, by_reference(leading)

    one, zero = (by_reference(k.constant(number), dtype) for number in (1, 0))
    sides = [by_reference(side) for side in (tile.width, tile.height, tile.depth)]
    with tile.matrices() as (a, b, c):  # BLAS is column-major, so ask for Cᵀ = Bᵀ Aᵀ
        orders = [by_reference(is_by_rows(matrix).where(k.constant(ord("N")), ord("T"))) for matrix in (b, a)]
        k.call(_gemm_address(dtype), *orders, *sides, one, *operand(b), *operand(a), zero, *operand(c))


@functools.cache
def _gemm_address(dtype: DType) -> int:
    import scipy.linalg.cython_blas  # slow to import, and only products need it

    capsule = scipy.linalg.cython_blas.__pyx_capi__[GEMM[dtype]]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule)))


class _OneBlasThread:
    """Limits BLAS to one thread while any program is using it, since its threads would compete with ours for cores."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._inside = 0
        self._before: list[tuple[Any, int]] = []
        os.register_at_fork(after_in_child=self._forget_callers)

    @lazy.attribute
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
