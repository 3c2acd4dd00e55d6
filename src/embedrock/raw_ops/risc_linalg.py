"""The RISC ops on matrices, signals and images."""

from collections.abc import Sequence
from typing import Any

from embedrock import dtypes, risc
from embedrock.arguments import flag
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, floats, raw_op
from embedrock.risc.checks import tensor
from embedrock.risc.graph import Tensor
from embedrock.risc.static import integers

__all__ = ["RiscCholesky", "RiscConv", "RiscDot", "RiscFft", "RiscPool", "RiscTriangularSolve"]

_TO_NHWC = {"NHWC": (0, 1, 2, 3), "NCHW": (0, 2, 3, 1)}


@raw_op
def RiscDot(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The product of two matrices, either of which may be transposed first."""
    a, b = floats(a=tensor("a", a, rank=2), b=tensor("b", b, rank=2))
    return risc.matmul(a.T if flag("transpose_a", transpose_a) else a, b.T if flag("transpose_b", transpose_b) else b)


@raw_op
def RiscCholesky(input: Tensor) -> Tensor:
    """The lower factor of each matrix, from its lower triangle. One that is not positive definite gives NaN."""
    return risc.cholesky(*floats(input=input))


@raw_op
def RiscTriangularSolve(matrix: Tensor, rhs: Tensor, lower: bool = True, adjoint: bool = False) -> Tensor:
    """Solves with one triangle of each `matrix`, or with its transpose if `adjoint`. The batch axes broadcast."""
    matrix, rhs = floats(matrix=matrix, rhs=rhs)
    if flag("adjoint", adjoint):
        matrix = risc.matrix_transpose(matrix)
    return risc.solve_triangular(matrix, rhs, lower=flag("lower", lower) != adjoint)


@raw_op
def RiscFft(input: Tensor) -> Tensor:
    """The unscaled forward Fourier transform of the last axis of complex numbers."""
    return risc.fft(tensor("input", input, dtypes.COMPLEX))


@raw_op
def RiscConv(
    input: Tensor,
    filter: Tensor,
    strides: Sequence[int],
    data_format: str = "NHWC",
    dilations: Sequence[int] = (1, 1, 1, 1),
    padding: str = "VALID",
) -> Tensor:
    """`er.risc.conv2d` on NHWC or NCHW images. `strides` and `dilations` have four entries, in that order."""
    input, filter = floats(input=tensor("input", input, rank=4), filter=filter)
    steps, gaps = _spatial("strides", strides, data_format), _spatial("dilations", dilations, data_format)
    result = risc.conv2d(_to_nhwc(input, data_format), filter, strides=steps, dilations=gaps, padding=padding)
    return _from_nhwc(result, data_format)


@raw_op
def RiscPool(
    value: Tensor,
    ksize: Sequence[int],
    strides: Sequence[int],
    pooling_type: str,
    data_format: str = "NHWC",
    padding: str = "VALID",
) -> Tensor:
    """AVG or MAX pooling of NHWC or NCHW images. `ksize` and `strides` have four entries, in that order."""
    pool = choice("pooling_type", pooling_type, {"AVG": risc.avg_pool, "MAX": risc.max_pool})
    value = tensor("value", value, dtypes.FLOATS, rank=4)
    size, steps = _spatial("ksize", ksize, data_format), _spatial("strides", strides, data_format)
    return _from_nhwc(pool(_to_nhwc(value, data_format), size, strides=steps, padding=padding), data_format)


def _spatial(name: str, attribute: Any, data_format: str) -> list[int]:
    """The height's and the width's entries out of four."""
    entries, order = integers(name, attribute), choice("data_format", data_format, _TO_NHWC)
    if len(entries) != 4 or min(entries) < 1 or entries[order[0]] != 1 or entries[order[3]] != 1:
        raise InvalidArgumentError(f"{name} = {list(entries)} must be 4 positive integers, with 1 for N and C.")
    return [entries[axis] for axis in order[1:3]]


def _to_nhwc(images: Tensor, data_format: str) -> Tensor:
    return images if data_format == "NHWC" else images.transpose(_TO_NHWC["NCHW"])


def _from_nhwc(images: Tensor, data_format: str) -> Tensor:
    return images if data_format == "NHWC" else risc.transpose(images, (0, 3, 1, 2))
