"""The element types, and how they relate."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from embedrock.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float16 = np.dtype(np.float16)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)

BOOL: frozenset[DType] = frozenset({bool_})
INDICES: frozenset[DType] = frozenset({int32, int64})
INTEGERS: frozenset[DType] = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
HALVES: frozenset[DType] = frozenset({float16, bfloat16})
FLOATS: frozenset[DType] = HALVES | {float32, float64}
COMPLEX: frozenset[DType] = frozenset({np.dtype(np.complex64), np.dtype(np.complex128)})
EXACT = BOOL | INTEGERS
INEXACT = FLOATS | COMPLEX
REAL = INTEGERS | FLOATS
ANY = EXACT | INEXACT


def as_dtype(name: Any) -> DType:
    """Convert a NumPy dtype, a scalar type or a name such as "bfloat16" to a supported dtype, or raise."""
    try:
        dtype: DType | None = None if name is None else np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype not in ANY:
        raise InvalidArgumentError(f"{name!r} is not a supported dtype. Use one of {names(ANY)}.")
    return dtype


def computed_in(dtype: DType) -> DType:
    """Return the dtype that arithmetic on `dtype` uses: float32 for 16-bit floats, and otherwise itself."""
    return float32 if dtype in HALVES else dtype


def bits_of(dtype: DType) -> DType:
    """Return the unsigned integer dtype of the same size."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


def widened(array: np.ndarray) -> np.ndarray:
    """Convert 16-bit floats to float32. Any other array is returned without a copy."""
    return array.astype(computed_in(array.dtype), copy=False)


def names(dtypes: frozenset[DType]) -> str:
    return ", ".join(sorted(dtype.name for dtype in dtypes))
