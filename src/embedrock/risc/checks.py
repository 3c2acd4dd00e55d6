"""Strict checks of tensor arguments, for functions that convert nothing."""

from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Tensor, TensorType, as_tensor
from embedrock.risc.static import check_constant


def tensor(name: str, x: Any, allowed: frozenset[DType] = dtypes.ANY, rank: int | None = None) -> Tensor:
    """Return the argument called `name` as an array or a traced value, after checking its dtype and rank."""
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
    """Check an int32 or int64 argument. Python's integers and lists become int64, empty lists too."""
    if isinstance(x, list | tuple | range) and (array := tensor(name, x)).size == 0:
        x = array.astype(np.int64)
    return tensor(name, x, dtypes.INDICES, rank)


def constant(name: str, x: Any, rank: int | None = None) -> Any:
    """Check an int32 or int64 argument that decides a shape, and return it as a Python int or nested lists."""
    check_constant(name, x)
    return index_tensor(name, x, rank).tolist()


def scalar(name: str, x: Any) -> int:
    """Check an int32 or int64 scalar that decides a shape, and return it as a Python int."""
    return int(constant(name, x, rank=0))
