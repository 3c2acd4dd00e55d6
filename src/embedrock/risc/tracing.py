"""Turns a Python function into a graph by calling it on values."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from embedrock.risc.graph import Graph, Tensor, TensorType, Value, as_value

_tracing = contextvars.ContextVar("tracing", default=False)


def is_tracing() -> bool:
    return _tracing.get()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def trace(function: Callable[..., Sequence[Tensor]], *types: TensorType) -> Graph:
    """Record the graph of `function`, which takes one value of each type and returns a flat sequence."""
    inputs = tuple(map(Value, types))
    with tracing():
        return Graph(inputs, tuple(map(as_value, function(*inputs))))
