"""Checks of the arguments that cannot be traced: functions, and numbers that decide a shape."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from embedrock import arguments
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Value

Ints: TypeAlias = int | Sequence[int]
Axes: TypeAlias = Ints | None


def check_constant(what: str, x: Any) -> None:
    if isinstance(x, Value):
        raise InvalidArgumentError(f"{what} decides a shape, so it must be a constant, but it is a traced {x.type}.")


def integer(what: str, x: Any) -> int:
    """Check that `x` is a constant integer, and return it as a Python int. `what` names the argument."""
    check_constant(what, x)
    return arguments.integer(what, x[()] if isinstance(x, np.ndarray) else x)


def integers(what: str, x: Any) -> tuple[int, ...]:
    """Check one constant integer or a sequence of them, and return a tuple."""
    is_sequence = isinstance(x, list | tuple | range) or (isinstance(x, np.ndarray) and x.ndim == 1)
    return tuple(integer(what, entry) for entry in (x if is_sequence else [x]))


def dimensions(what: str, shape: Any) -> tuple[int, ...]:
    sizes = integers(what, shape)
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"{what} = {list(sizes)} has a negative entry.")
    return sizes


def normalize_axis(name: str, axis: Any, rank: int) -> int:
    """Check an axis, and return it counted from the front."""
    number = integer(f"{name}: axis", axis)
    if not -rank <= number < rank:
        raise InvalidArgumentError(f"{name}: axis = {number} is not in [{-rank}, {rank}).")
    return number % rank


def normalize_axes(name: str, axis: Axes, rank: int) -> tuple[int, ...]:
    """Check some axes, and return them in ascending order, counted from the front. None means all."""
    given = range(rank) if axis is None else integers(f"{name}: axis", axis)
    axes = {normalize_axis(name, entry, rank) for entry in given}
    if len(axes) != len(given):
        raise InvalidArgumentError(f"{name}: axis = {list(given)} names an axis twice.")
    return tuple(sorted(axes))


def check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        arguments.instance(name, function, Callable, "a function")
