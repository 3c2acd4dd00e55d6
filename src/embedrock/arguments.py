"""Checks of the plain Python values in configurations. Each returns the value in its ordinary type."""

import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from embedrock.errors import InvalidArgumentError

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def integer(name: str, value: Any, **bounds: float) -> int:
    """Check an integer against `bounds`, which are any of at_least, above, at_most and below."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgumentError(f"{name} must be an integer, but is {value!r}.")
    _check_bounds(name, int(value), bounds)
    return int(value)


def number(name: str, value: Any, **bounds: float) -> float:
    """Check a number that must be finite in float32. `bounds` are as for `integer`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _is_finite(value):
        raise InvalidArgumentError(f"{name} must be a finite number, but is {value!r}.")
    _check_bounds(name, float(value), bounds)
    if bounds.get("above") == 0 and np.float32(value) == 0:
        raise InvalidArgumentError(f"{name} must be above 0, but {value!r} is 0 in float32.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgumentError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, but is {value!r}.")
    return value


def instance(name: str, value: Any, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be {described}, but is {_brief(value)}.")


def check_field(config: Any, name: str, check: Callable[..., Any], **bounds: float) -> None:
    """Check a field of a frozen dataclass with `check`, such as `integer`, and store the value that it returns."""
    object.__setattr__(config, name, check(name, getattr(config, name), **bounds))


def _is_finite(value: Any) -> bool:
    return abs(value if isinstance(value, int) else float(value)) <= _LARGEST_FLOAT32  # float() overflows on a huge int


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def _check_bounds(name: str, value: float, bounds: dict[str, float]) -> None:
    if not all(_BOUNDS[kind](value, bound) for kind, bound in bounds.items()):
        wanted = " and ".join(f"{kind.replace('_', ' ')} {bound}" for kind, bound in bounds.items())
        raise InvalidArgumentError(f"{name} must be {wanted}, but is {value!r}.")
