"""Names and documents the public functions that a factory makes."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def named(function: _Function, name: str, **fields: object) -> _Function:
    """Give `function` its public name, and fill in `{name}` and the other fields of its docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = function.__doc__ and function.__doc__.format(name=name, **fields)  # None under `python -OO`
    return function
