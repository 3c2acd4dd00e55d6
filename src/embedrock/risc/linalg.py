"""Matrix products, factorisations and Fourier transforms. Axes before the last two are a batch, and broadcast."""

import math

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.arithmetic import astype
from embedrock.risc.graph import Tensor, TensorType, as_tensor
from embedrock.risc.ops.linalg import Cholesky, Fft, Imag, Matmul, TriangularSolve
from embedrock.risc.ops.structure import Broadcast, broadcast_shape
from embedrock.risc.promotion import in_full_precision
from embedrock.risc.shapes import zeros_like


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices, as `a @ b` does.

    Args:
        a: `[..., n, k]`, or a vector `[k]`.
        b: `[..., k, m]`, or a vector `[k]`. The batch axes broadcast.
    Returns:
        `[..., n, m]` in the common dtype, without the axis that a vector lacks.
    Raises:
        InvalidArgumentError: The inner sizes differ, or the batch axes do not broadcast.
    Example:
        >>> er.risc.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 10.0])
        array([21., 43.])
    """
    return in_full_precision(_matmul, a, b, to_float=False)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if 0 in (a.ndim, b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise InvalidArgumentError(
            f"matmul: the columns of {TensorType.of(a)} do not match the rows of {TensorType.of(b)}."
        )
    if b.ndim <= 2:  # one tall product is faster than a batch of them
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return Matmul()(rows, b if b.ndim == 2 else b[:, None]).reshape(a.shape[:-1] + b.shape[1:])
    if a.ndim == 1:
        return _matmul(a[None], b).squeeze(-2)
    return Matmul()(*_with_one_batch("matmul", a, b))


def _with_one_batch(name: str, *matrices: Tensor) -> list[Tensor]:
    """Broadcast the batch axes of the matrices to one shape."""
    batch = broadcast_shape(name, *(x.shape[:-2] for x in matrices))
    return [x if x.shape[:-2] == batch else Broadcast(batch + x.shape[-2:])(x) for x in matrices]


def cholesky(a: Tensor) -> Tensor:
    """Compute the lower triangular L with L Lᵀ = `a`, reading only the lower triangle of `a`.

    L's triangle is NaN if `a` is not positive definite.

    Args:
        a: Symmetric matrices, `[..., n, n]`.
    Returns:
        L, as floats of the same shape.
    Raises:
        InvalidArgumentError: The matrices are not square.
    Example:
        >>> er.risc.cholesky([[4.0, 2.0], [2.0, 10.0]])
        array([[2., 0.],
               [1., 3.]])
    """
    return in_full_precision(Cholesky(), a)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool = False) -> Tensor:
    """Solve `a` X = `b` for X, where `b` is `[..., n, k]`. Only one triangle of `a` is read.

    Args:
        a: Triangular matrices, `[..., n, n]`.
        b: The right-hand sides. The batch axes broadcast.
        lower: Whether to read the lower triangle instead of the upper one.
    Returns:
        X, as floats of shape `[..., n, k]`.
    Raises:
        InvalidArgumentError: The shapes do not match.
    Example:
        >>> er.risc.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [[4.0], [5.0]], lower=True)
        array([[2.],
               [3.]])
    """
    solve = TriangularSolve(bool(lower))
    return in_full_precision(lambda a, b: solve(*_with_one_batch("solve_triangular", a, b)), a, b)


def fft(x: Tensor) -> Tensor:
    """Compute the discrete Fourier transform of the last axis, unscaled.

    Args:
        x: Real or complex numbers, of rank 1 or more.
    Returns:
        Complex numbers of the same shape: complex64 for floats of up to 32 bits, and complex128 for float64.
    Raises:
        InvalidArgumentError: `x` is a scalar.
    Example:
        >>> er.risc.fft([3.0, 1.0])
        array([4.+0.j, 2.+0.j])
    """
    x = as_tensor(x)
    return Fft()(astype(x, np.result_type(dtypes.computed_in(x.dtype), np.complex64)))


def real(x: Tensor) -> Tensor:
    """Take the real part of each element.

    Args:
        x: An array. If it is not complex, its values are kept.
    Returns:
        Real numbers of the same shape and precision.
    Example:
        >>> er.risc.real([1 + 2j])
        array([1.])
    """
    x = as_tensor(x)
    return astype(x, np.finfo(x.dtype).dtype if x.dtype in dtypes.COMPLEX else x.dtype)


def imag(x: Tensor) -> Tensor:
    """Take the imaginary part of each element.

    Args:
        x: An array. If it is not complex, the result is zeros.
    Returns:
        Real numbers of the same shape and precision.
    Example:
        >>> er.risc.imag([1 + 2j])
        array([2.])
    """
    x = as_tensor(x)
    return Imag()(x) if x.dtype in dtypes.COMPLEX else zeros_like(x)
