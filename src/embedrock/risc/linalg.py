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
    batch = broadcast_shape(name, *(x.shape[:-2] for x in matrices))
    return [x if x.shape[:-2] == batch else Broadcast(batch + x.shape[-2:])(x) for x in matrices]


def cholesky(a: Tensor) -> Tensor:
    """The lower L with L Lᵀ = `a`, from its lower triangle. L's triangle is NaN if `a` is not positive definite."""
    return in_full_precision(Cholesky(), a)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool = False) -> Tensor:
    """X with `a` X = `b`, where `b` is `[..., n, k]`. Only one triangle of `a` is read."""
    solve = TriangularSolve(bool(lower))
    return in_full_precision(lambda a, b: solve(*_with_one_batch("solve_triangular", a, b)), a, b)


def fft(x: Tensor) -> Tensor:
    """The discrete Fourier transform of the last axis, unscaled."""
    x = as_tensor(x)
    return Fft()(astype(x, np.result_type(dtypes.computed_in(x.dtype), np.complex64)))


def real(x: Tensor) -> Tensor:
    x = as_tensor(x)
    return astype(x, np.finfo(x.dtype).dtype if x.dtype in dtypes.COMPLEX else x.dtype)


def imag(x: Tensor) -> Tensor:
    x = as_tensor(x)
    return Imag()(x) if x.dtype in dtypes.COMPLEX else zeros_like(x)
