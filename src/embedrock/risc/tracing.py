"""Turns a Python function into a graph by calling it on values."""

import contextvars
from collections.abc import Callable, Sequence

from embedrock.risc.graph import Graph, Tensor, TensorType, Value, as_value

_tracing = contextvars.ContextVar("tracing", default=False)


def is_tracing() -> bool:
    return _tracing.get()


def trace(function: Callable[..., Sequence[Tensor]], *types: TensorType) -> Graph:
    """The graph of `function`, which takes one value of each type and returns a flat sequence."""
    inputs = tuple(map(Value, types))
    token = _tracing.set(True)
    try:
        return Graph(inputs, tuple(map(as_value, function(*inputs))))
    finally:
        _tracing.reset(token)
