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
    """Multiply two matrices, either of which may be transposed first.

    Args:
        a, b: Float matrices of one dtype.
        transpose_a, transpose_b: Whether to transpose that matrix.
    Returns:
        The product.
    Raises:
        InvalidArgumentError: An input is not such a matrix, or the inner sizes differ.
    Example:
        >>> er.raw_ops.RiscDot([[1.0, 2.0]], [[3.0, 4.0]], transpose_b=True)
        array([[11.]])
    """
    a, b = floats(a=tensor("a", a, rank=2), b=tensor("b", b, rank=2))
    return risc.matmul(a.T if flag("transpose_a", transpose_a) else a, b.T if flag("transpose_b", transpose_b) else b)


@raw_op
def RiscCholesky(input: Tensor) -> Tensor:
    """Compute each matrix's lower Cholesky factor from its lower triangle. One that is not positive definite gives NaN.

    Args:
        input: Floats, `[..., n, n]`.
    Returns:
        The factors, of the same shape and dtype.
    Raises:
        InvalidArgumentError: `input` does not hold square float matrices.
    Example:
        >>> er.raw_ops.RiscCholesky([[4.0, 2.0], [2.0, 10.0]])
        array([[2., 0.],
               [1., 3.]])
    """
    return risc.cholesky(*floats(input=input))


@raw_op
def RiscTriangularSolve(matrix: Tensor, rhs: Tensor, lower: bool = True, adjoint: bool = False) -> Tensor:
    """Solve with one triangle of each `matrix`, or with its transpose if `adjoint`. The batch axes broadcast.

    Args:
        matrix: Floats, `[..., n, n]`.
        rhs: The right-hand sides, `[..., n, k]`, of the same dtype.
        lower: Whether to read the lower triangle of `matrix` instead of the upper one.
        adjoint: Whether to solve with the transpose of that triangle.
    Returns:
        The solutions, `[..., n, k]`.
    Raises:
        InvalidArgumentError: The dtypes or shapes do not match.
    Example:
        >>> er.raw_ops.RiscTriangularSolve([[2.0, 0.0], [1.0, 1.0]], [[4.0], [5.0]])
        array([[2.],
               [3.]])
    """
    matrix, rhs = floats(matrix=matrix, rhs=rhs)
    if flag("adjoint", adjoint):
        matrix = risc.matrix_transpose(matrix)
    return risc.solve_triangular(matrix, rhs, lower=flag("lower", lower) != adjoint)


@raw_op
def RiscFft(input: Tensor) -> Tensor:
    """Compute the unscaled forward Fourier transform of the last axis of complex numbers.

    Args:
        input: Complex numbers, of rank 1 or more.
    Returns:
        An array of the same shape and dtype.
    Raises:
        InvalidArgumentError: `input` is not complex, or is a scalar.
    Example:
        >>> er.raw_ops.RiscFft([3 + 0j, 1 + 0j])
        array([4.+0.j, 2.+0.j])
    """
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
    """Apply `er.risc.conv2d` to NHWC or NCHW images. `strides` and `dilations` have four entries, in that order.

    Args:
        input: Float images, of rank 4.
        filter: `[height, width, channels in, channels out]`, of the same dtype.
        strides, dilations: The steps between windows and between a window's taps. Those for N and C must be 1.
        data_format: "NHWC" or "NCHW".
        padding: "VALID" or "SAME".
    Returns:
        Images in the same format.
    Raises:
        InvalidArgumentError: The dtypes or channels do not match, or a "VALID" window is larger than the image.
    Example:
        >>> er.raw_ops.RiscConv(np.arange(4.0).reshape(1, 1, 4, 1), np.ones((1, 2, 1, 1)), [1, 1, 1, 1]).ravel()
        array([1., 3., 5.])
    """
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
    """Apply AVG or MAX pooling to NHWC or NCHW images. `ksize` and `strides` have four entries, in that order.

    Args:
        value: Float images, of rank 4.
        ksize, strides: The window's size, and the step between windows. The entries for N and C must be 1.
        pooling_type: "AVG" or "MAX".
        data_format: "NHWC" or "NCHW".
        padding: "VALID" or "SAME".
    Returns:
        Images in the same format.
    Raises:
        InvalidArgumentError: An attribute is not as above, or a "VALID" window is larger than the image.
    Example:
        >>> er.raw_ops.RiscPool(np.arange(8.0).reshape(1, 2, 4, 1), [1, 2, 2, 1], [1, 2, 2, 1], "MAX").ravel()
        array([5., 7.])
    """
    pool = choice("pooling_type", pooling_type, {"AVG": risc.avg_pool, "MAX": risc.max_pool})
    value = tensor("value", value, dtypes.FLOATS, rank=4)
    size, steps = _spatial("ksize", ksize, data_format), _spatial("strides", strides, data_format)
    return _from_nhwc(pool(_to_nhwc(value, data_format), size, strides=steps, padding=padding), data_format)


def _spatial(name: str, attribute: Any, data_format: str) -> list[int]:
    """Check an attribute with an entry for each of the four axes, and return those of the height and the width."""
    entries, order = integers(name, attribute), choice("data_format", data_format, _TO_NHWC)
    if len(entries) != 4 or min(entries) < 1 or entries[order[0]] != 1 or entries[order[3]] != 1:
        raise InvalidArgumentError(f"{name} = {list(entries)} must be 4 positive integers, with 1 for N and C.")
    return [entries[axis] for axis in order[1:3]]


def _to_nhwc(images: Tensor, data_format: str) -> Tensor:
    return images if data_format == "NHWC" else images.transpose(_TO_NHWC["NCHW"])


def _from_nhwc(images: Tensor, data_format: str) -> Tensor:
    return images if data_format == "NHWC" else risc.transpose(images, (0, 3, 1, 2))
