"""The part of a batch of matrix products that one task computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from embedrock.backends.cpu.dense.steps import Settings
from embedrock.backends.cpu.llvm import Expr, Kernel, Operand


@dataclass(frozen=True)
class Matrix:
    """A matrix inside a kernel. Its strides are in bytes, and one of them is the size of an element."""

    address: Expr
    row_stride: Expr
    column_stride: Expr

    def at(self, row: Operand, column: Operand) -> "Matrix":
        """Return the submatrix that starts at this element."""
        address = self.address + row * self.row_stride + column * self.column_stride
        return Matrix(address, self.row_stride, self.column_stride)


class Tile:
    """One task's work: `c[height, width] = a[height, depth] @ b[depth, width]`, for each of a few matrices.

    The settings are the boxes, the address and three strides of a, b and c, and the bytes between copies of c: tiles
    that differ only along the depth write a copy each.
    """

    def __init__(self, k: Kernel, context: Expr, task: Expr) -> None:
        settings = Settings(k, context)
        self._k = k
        self._batch, rows, columns, inner = settings.box(task, rank=4)
        self.height, self.width, self.depth = rows.length, columns.length, inner.length
        self._operands = [(settings.address(), *settings.numbers(3)) for _ in "abc"]
        self._corners = [(rows.start, inner.start), (inner.start, columns.start), (rows.start, columns.start)]
        self._shifts: list[Operand] = [0, 0, inner.number * settings.number()]

    @contextmanager
    def matrices(self) -> Iterator[list[Matrix]]:
        """Emit a loop over the batch, and yield the matrices a, b and c."""
        with self._k.loop(self._batch.start, self._batch.stop) as i:
            operands = zip(self._operands, self._corners, self._shifts, strict=True)
            yield [
                Matrix(address + i * step + shift, *strides).at(*corner)
                for (address, step, *strides), corner, shift in operands
            ]
