"""Brings operands to one dtype, as NumPy would."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Tensor, as_tensor
from embedrock.risc.ops.control import CheckFits
from embedrock.risc.ops.elementwise import Cast
from embedrock.risc.scalars import is_number, is_python_scalar


def promote(*operands: Any, to_float: bool = False) -> list[Tensor]:
    """Convert the operands to their common dtype. A Python scalar takes the arrays' dtype where it can."""
    operands = tuple(x if is_python_scalar(x) else as_tensor(x) for x in operands)
    dtype = _common_dtype({x.dtype for x in operands if not is_number(x)}, [*filter(is_number, operands)])
    if to_float and dtype in dtypes.EXACT:
        dtype = dtypes.float64
    return [_scalar(x, dtype) if is_python_scalar(x) else _converted(x, dtype) for x in operands]


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if is_number(x) and dtype in dtypes.INTEGERS and not np.can_cast(x.dtype, dtype):  # raise instead of wrapping
        (x,) = CheckFits(dtype, x.type).record(x)
    return Cast(dtype)(x)


def _common_dtype(strong: set[DType], numbers: list[Any]) -> DType:
    if len(strong) == 1 and strong <= dtypes.FLOATS:
        return strong.pop()
    try:
        zeros = (type(x)(0) if is_python_scalar(x) else x.dtype.type(0).item() for x in numbers)
        return np.result_type(*strong, *zeros)
    except TypeError:
        raise InvalidArgumentError(f"{dtypes.names(frozenset(strong))} have no common dtype: use astype.") from None


def _scalar(x: float, dtype: DType) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return np.array(float(x) if dtype in dtypes.FLOATS else x, dtype)
    except OverflowError:
        raise InvalidArgumentError(f"{x} does not fit in {dtype.name}.") from None


def in_full_precision(function: Callable[..., Tensor], *operands: Any, to_float: bool = True) -> Tensor:
    """Call `function` on the promoted operands. 16-bit floats are computed in float32, and rounded once."""
    promoted = promote(*operands, to_float=to_float)
    dtype = promoted[0].dtype
    if dtype not in dtypes.HALVES:
        return function(*promoted)
    return Cast(dtype)(function(*map(Cast(dtypes.float32), promoted)))
