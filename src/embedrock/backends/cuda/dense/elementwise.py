"""The elementwise ops as torch calls.

torch has hardly any arithmetic on uint16, uint32 and uint64, so a program holds their bits in the signed dtypes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from embedrock import dtypes
from embedrock.backends.cuda.gpu import torch_type
from embedrock.dtypes import DType

_DISGUISED = {np.dtype(f"uint{bits}"): np.dtype(f"int{bits}") for bits in (16, 32, 64)}


def held_as(dtype: DType) -> torch.dtype:
    return torch_type(_DISGUISED.get(dtype, dtype))


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def ordered(x: Tensor, dtype: DType) -> Tensor:
    """Map values so that torch's signed comparison orders them as `dtype` does. The map is its own inverse."""
    return x ^ torch.iinfo(x.dtype).min if dtype in _DISGUISED else x


def cast(x: Tensor, source: DType, target: DType) -> Tensor:
    x = x.view(torch_type(source))
    x = widened(x.real if x.is_complex() and target not in dtypes.COMPLEX else x)
    if x.is_floating_point() and target in dtypes.INTEGERS:
        limits = np.iinfo(target)
        low, high = x <= float(limits.min), x >= float(limits.max + 1)
        inside = x.masked_fill(low | high | x.isnan(), 0).to(torch_type(target)).view(held_as(target))
        lowest, highest = np.array([limits.min, limits.max], target).view(_DISGUISED.get(target, target)).tolist()
        return inside.masked_fill(low, lowest).masked_fill(high, highest)
    return x.to(held_as(dtypes.computed_in(target))).to(held_as(target))


def elementwise(name: str, dtype: DType) -> Callable[..., Tensor]:
    """Return the torch function for the elementwise op `name`, on operands of `dtype`."""
    table = _ANY | (_INTEGER if dtype in dtypes.INTEGERS else {}) | (_UNSIGNED if dtype in _DISGUISED else {})
    function = table.get(name) or getattr(torch, name)
    if dtype not in dtypes.HALVES:
        return function

    def in_float32(*operands: Tensor) -> Tensor:
        result = function(*map(widened, operands))
        return result if result.dtype == torch.bool else result.to(operands[0].dtype)

    return in_float32


def _divmod(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the integer quotient and remainder. As in NumPy, dividing by zero gives zeros."""
    traps = (y == 0) | (y == -1) if y.is_signed() else y == 0  # the lowest integer / -1 overflows
    divisor = y.masked_fill(traps, 1)
    return torch.where(traps, x * y, x // divisor), x % divisor


def _right_shift(x: Tensor, count: Tensor) -> Tensor:
    last = 8 * x.element_size() - 1
    return torch.where((count >= 0) & (count <= last), x >> count.clamp(0, last), x >> last >> 1)


def _below(x: Tensor, y: Tensor) -> Tensor:
    return (x < y) ^ (x < 0) ^ (y < 0)


def _halved(x: Tensor) -> Tensor:
    return (x >> 1) & torch.iinfo(x.dtype).max


def _unsigned_divmod(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Divide unsigned integers held as signed.

    `x / 2` has no sign bit, and twice its quotient is at most 1 too small.
    """
    quotient = torch.where(y > 0, _halved(x) // y.clamp(min=1) * 2, 0)
    quotient = quotient + ~_below(x - quotient * y, y)
    return torch.where(y == 0, 0, quotient), torch.where(y == 0, 0, x - quotient * y)


_Table = dict[str, Callable[..., Tensor]]
# Ops that are not listed have the same name and meaning in torch.
_ANY: _Table = {
    "power": torch.pow,
    "sign": lambda x: torch.where(x != x, x, x.sign()),
    "softplus": lambda x: torch.logaddexp(x, x.new_zeros(())),
    "equal": torch.eq,
    "invert": torch.bitwise_not,
    # torch computes `a + alpha * b`, in which an infinite part of a complex number makes the other part NaN.
    "add": lambda x, y: torch.complex(x.real + y.real, x.imag + y.imag) if x.is_complex() else x + y,
    "subtract": lambda x, y: torch.complex(x.real - y.real, x.imag - y.imag) if x.is_complex() else x - y,
}
_INTEGER: _Table = {
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "right_shift": _right_shift,
}
_UNSIGNED: _Table = {
    "abs": lambda x: x,
    "sign": lambda x: (x != 0).to(x.dtype),
    "less": _below,
    "less_equal": lambda x, y: ~_below(y, x),
    "maximum": lambda x, y: torch.where(_below(x, y), y, x),
    "minimum": lambda x, y: torch.where(_below(x, y), x, y),
    "floor_divide": lambda x, y: _unsigned_divmod(x, y)[0],
    "remainder": lambda x, y: _unsigned_divmod(x, y)[1],
    "right_shift": lambda x, count: torch.where(count == 0, x, _right_shift(_halved(x), count - 1)),
}
