"""Products, factorisations and Fourier transforms. Matrices are the last two axes; the others are a batch."""

from dataclasses import dataclass

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Op, Tensor, TensorType, Value
from embedrock.risc.ops.elementwise import Select
from embedrock.risc.ops.layout import Bitcast, Concat, Transpose, filled
from embedrock.risc.ops.structure import Reshape

_BLAS_DTYPES = dtypes.FLOATS - dtypes.HALVES


def _triangle(x: Value, *, lower: bool) -> Tensor:
    mask = np.tri(x.shape[-1], dtype=bool)
    return Select()(mask if lower else mask.T, x, np.zeros((), x.dtype))


def _check_square(name: str, x: TensorType) -> None:
    if x.dtype not in _BLAS_DTYPES or x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise InvalidArgumentError(f"{name}: expected square matrices of floats, but got {x}.")


@dataclass(frozen=True)
class Matmul(Op):
    """Multiplies `[..., m, k]` by `[..., k, n]`. The batch axes must be equal."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype or a.dtype not in _BLAS_DTYPES | dtypes.INTEGERS:
            raise InvalidArgumentError(f"matmul: expected integers or floats of one dtype, but got {a} and {b}.")
        if min(a.rank, b.rank) < 2 or a.shape[:-2] + a.shape[-1:] != b.shape[:-1]:
            raise InvalidArgumentError(f"matmul: the columns of {a} do not match the rows of {b}.")
        return TensorType(a.dtype, a.shape[:-1] + b.shape[-1:])

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        shape = a.shape[:-1] + b.shape[-1:]
        return np.empty(shape, a.dtype) if 0 in shape else a @ b  # NumPy would visit each empty matrix

    def vjp(self, cotangent: Value, result: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return self._laid_out_like(a, cotangent, b.mT), self._laid_out_like(b, a.mT, cotangent)

    def _laid_out_like(self, operand: Value, x: Value, y: Value) -> Tensor:
        """Compute `x @ y`.

        If `operand` is a transpose, return a transpose too: the two then cancel, and nothing is copied.
        """
        return self(y.mT, x.mT).mT if isinstance(operand.op, Transpose) else self(x, y)


@dataclass(frozen=True)
class Cholesky(Op):
    """Computes the lower triangular L with L Lᵀ = A, from A's lower triangle.

    L's triangle is NaN if A is not positive definite.
    """

    def infer(self, a: TensorType) -> TensorType:
        _check_square("cholesky", a)
        return a

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        if a.size == 0:
            return a
        failed = np.tril(np.full(a.shape[-2:], np.nan, a.dtype))
        try:
            factors = np.linalg.cholesky(a)
        except np.linalg.LinAlgError:  # NumPy does not say which matrix failed, so bisect the batch
            batch = a.reshape(-1, *a.shape[-2:])
            if len(batch) == 1:
                return failed.reshape(a.shape)
            return np.concatenate([self.evaluate(half) for half in np.array_split(batch, 2)]).reshape(a.shape)
        return np.where(np.isnan(factors).any((-2, -1), keepdims=True), failed, factors)

    def vjp(self, cotangent: Value, factor: Value, a: Value) -> tuple[Value]:
        """Follow equation 10 of Murray (2016), "Differentiation of the Cholesky decomposition"."""
        half_diagonal = 1 - np.eye(a.shape[-1], dtype=a.dtype) / 2
        solve = TriangularSolve(lower=False)
        middle = _triangle(factor.mT @ _triangle(cotangent, lower=True), lower=True) * half_diagonal
        both = solve(factor.mT, solve(factor.mT, middle).mT)
        return (_triangle(both + both.mT, lower=True) * half_diagonal,)


@dataclass(frozen=True)
class TriangularSolve(Op):
    """Solves A X = B for X, reading one triangle of A.

    The batch axes must be equal. A zero on the diagonal gives inf or NaN.
    """

    lower: bool

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        _check_square("solve_triangular", a)
        if a.dtype != b.dtype or a.shape[:-1] != b.shape[:-1]:
            raise InvalidArgumentError(f"solve_triangular: the right-hand side {b} does not fit the matrix {a}.")
        return b

    def evaluate(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        import scipy.linalg.blas  # slow to import

        trsm = scipy.linalg.blas.get_blas_funcs("trsm", dtype=a.dtype)
        x = np.empty(b.shape, b.dtype)
        for i in np.ndindex(b.shape[:-2]) if b.size else ():
            x[i] = trsm(1.0, a[i].T, b[i].T, side=1, lower=not self.lower).T  # Xᵀ Aᵀ = Bᵀ: BLAS is column-major
        return x

    def vjp(self, cotangent: Value, x: Value, a: Value, b: Value) -> tuple[Value, Value]:
        for_b = TriangularSolve(not self.lower)(a.mT, cotangent)
        return _triangle(-(for_b @ x.mT), lower=self.lower), for_b


@dataclass(frozen=True)
class Fft(Op):
    """Computes the unscaled DFT of the last axis, with kernel exp(-2πi jk/n), or its conjugate if `adjoint`."""

    adjoint: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype not in dtypes.COMPLEX or x.rank == 0:
            raise InvalidArgumentError(f"fft: expected complex numbers along at least one axis, but got {x}.")
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        import scipy.fft  # slow to import

        if x.size == 0:
            return x
        return np.asarray(scipy.fft.ifft(x, norm="forward") if self.adjoint else scipy.fft.fft(x))

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        return (Fft(not self.adjoint)(cotangent),)


@dataclass(frozen=True)
class Imag(Op):
    """Takes the imaginary part. (The real part is taken by a `Cast`.)"""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(np.finfo(x.dtype).dtype, x.shape)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.imag

    def vjp(self, cotangent: Value, result: Value, x: Value) -> tuple[Value]:
        column = Reshape((*x.shape, 1))(cotangent)
        return (Bitcast(x.dtype)(Concat(x.ndim)(filled(column.type, 0), column)),)
