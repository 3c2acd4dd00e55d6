"""The argument rules that all raw ops share: nothing is promoted, and nothing is broadcast."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from embedrock import dtypes
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Tensor, TensorType, Value, as_tensor
from embedrock.risc.tracing import is_tracing

T = TypeVar("T")


def raw_op(function: Callable[..., T]) -> Callable[..., T]:
    """Makes `function` an op: it takes `name=` and ignores it, and its errors say which op they come from."""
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
            error.args = (f"{op}: {error}",)
            raise

    return checked


def tensor(name: str, x: Any, allowed: frozenset[DType] = dtypes.ANY, rank: int | None = None) -> Tensor:
    """The input called `name`, as an array or a traced value."""
    try:
        x = as_tensor(x)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None
    if x.dtype not in allowed:
        raise InvalidArgumentError(f"{name} is {TensorType.of(x)}, but its dtype must be {dtypes.names(allowed)}.")
    if rank is not None and x.ndim != rank:
        raise InvalidArgumentError(f"{name} is {TensorType.of(x)}, but must have rank {rank}.")
    return x


def index_tensor(name: str, x: Any, rank: int | None = None) -> Tensor:
    """An int32 or int64 input. Python's integers and lists are int64, empty lists too."""
    if isinstance(x, list | tuple | range) and (array := tensor(name, x)).size == 0:
        x = array.astype(np.int64)
    return tensor(name, x, dtypes.INDICES, rank)


def constant(name: str, x: Any, rank: int | None = None) -> Any:
    """An int32 or int64 input that decides a shape, as a Python integer or nested lists of them."""
    if isinstance(x, Value):
        raise InvalidArgumentError(f"{name} decides a shape, so it must be a constant, but it is a traced {x.type}.")
    return index_tensor(name, x, rank).tolist()


def scalar(name: str, x: Any) -> int:
    """An int32 or int64 scalar that decides a shape."""
    return int(constant(name, x, rank=0))


def one_dtype(**inputs: Any) -> None:
    """Refuse inputs that differ in dtype. Python's integers and lists have none of their own."""
    typed = {name: x.dtype for name, x in inputs.items() if hasattr(x, "dtype")}
    if len(set(typed.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in typed.items())
        raise InvalidArgumentError(f"{found}, but they must have one dtype.")


def floats(**inputs: Any) -> list[Tensor]:
    """Inputs that share one floating-point dtype."""
    tensors = {name: tensor(name, x, dtypes.FLOATS) for name, x in inputs.items()}
    one_dtype(**tensors)
    return list(tensors.values())


def choice(name: str, value: Any, options: Mapping[str, T]) -> T:
    """What a string attribute selects."""
    if not isinstance(value, str) or value not in options:
        raise InvalidArgumentError(f"{name} = {value!r} is not one of {', '.join(options)}.")
    return options[value]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgumentError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def dtype_attribute(name: str, value: Any, allowed: frozenset[DType] = dtypes.ANY) -> DType:
    dtype = dtypes.as_dtype(value)
    if dtype not in allowed:
        raise InvalidArgumentError(f"{name} = {dtype.name} is not one of {dtypes.names(allowed)}.")
    return dtype


def sequence(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidArgumentError(f"{name} must be a list, but is a {type(value).__name__}.")
    return list(value)


def refuse_tracing(op: str) -> None:
    if is_tracing():
        raise InvalidArgumentError(f"{op} has state, so it cannot be part of a program. Call it outside.")
