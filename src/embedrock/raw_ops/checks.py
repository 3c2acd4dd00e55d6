"""The argument rules that all raw ops share: nothing is promoted, and nothing is broadcast."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from embedrock import arguments, dtypes
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.checks import tensor
from embedrock.risc.graph import Tensor
from embedrock.risc.tracing import is_tracing

T = TypeVar("T")


def raw_op(function: Callable[..., T]) -> Callable[..., T]:
    """Make `function` a raw op: it takes `name=` and ignores it, and its errors start with the op's name."""
    signature, op = inspect.signature(function), function.__name__

    @functools.wraps(function)
    def checked(*args: Any, name: str | None = None, **kwargs: Any) -> T:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgumentError(f"{op}: {error}. It takes {', '.join(signature.parameters)}.") from None
        try:
            return function(*args, **kwargs)
        except InvalidArgumentError as error:
            error.args = (str(error) if str(error).startswith(op) else f"{op}: {error}",)
            raise

    return checked


def one_dtype(**inputs: Any) -> None:
    """Refuse inputs that differ in dtype. Python's integers and lists have none of their own."""
    typed = {name: x.dtype for name, x in inputs.items() if hasattr(x, "dtype")}
    if len(set(typed.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in typed.items())
        raise InvalidArgumentError(f"{found}, but they must have one dtype.")


def floats(**inputs: Any) -> list[Tensor]:
    """Check that the inputs share one floating-point dtype, and return them as tensors."""
    tensors = {name: tensor(name, x, dtypes.FLOATS) for name, x in inputs.items()}
    one_dtype(**tensors)
    return list(tensors.values())


def choice(name: str, value: Any, options: Mapping[str, T]) -> T:
    """Check a string attribute, and return the option that it names."""
    return options[arguments.choice(name, value, options)]


def text(value: Any) -> Any:
    """Decode a TensorFlow string, which arrives as bytes or as a tensor of rank 0. Return anything else unchanged."""
    value = value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def dtype_attribute(name: str, value: Any, allowed: frozenset[DType]) -> DType:
    dtype = dtypes.as_dtype(value)
    if dtype not in allowed:
        raise InvalidArgumentError(f"{name} = {dtype.name} is not one of {dtypes.names(allowed)}.")
    return dtype


def sequence(name: str, value: Any) -> list[Any]:
    arguments.instance(name, value, list | tuple, "a list")
    return list(value)


def refuse_tracing() -> None:
    if is_tracing():
        raise InvalidArgumentError("It has state, so it cannot be part of a program. Call it outside.")
