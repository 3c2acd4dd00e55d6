"""Functions compiled for whatever shapes they are called with."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from embedrock.backends import get_backend
from embedrock.backends.protocol import Backend
from embedrock.dtypes import DType
from embedrock.risc.graph import TensorType, Value
from embedrock.risc.scalars import TracedNumber, is_python_scalar
from embedrock.risc.static import check_callable
from embedrock.risc.tracing import is_tracing, trace
from embedrock.risc.trees import Tree, flatten
from embedrock.runtime import keys
from embedrock.runtime.compiled import Compiled, as_arrays

CACHED_SHAPES = 32

_Kind: TypeAlias = tuple[DType, tuple[int, ...], bool]
"""All that a trace knows of an argument: its dtype, its shape, and whether it is a Python number."""


class Program:
    """A compiled function, made by `compile`. Call it like the function, or print it to see its steps.

    A call returns new arrays. Arguments of new shapes or dtypes trace and compile the function again.

    Attributes:
        key: Names the program for `execute`, at the shapes of the example arguments, until it is released.
    Example:
        >>> program = er.compile(lambda x: 2 * x + 1, np.zeros(2))
        >>> program(np.array([1.0, 2.0, 3.0]))
        array([3., 5., 7.])
        >>> er.execute(program.key, [np.array([1.0, 2.0])])
        [array([3., 5.])]
    """

    key: tuple[str, str, str]

    def __init__(self, fn: Callable[..., Any], example_args: tuple[Any, ...], backend: Backend) -> None:
        self._fn, self._backend = fn, backend
        self._specialize = functools.lru_cache(CACHED_SHAPES)(functools.partial(_specialize, fn, backend))
        leaves, tree = flatten(example_args)
        self._example, _ = self._specialize(tree, *map(_kind, leaves, as_arrays(leaves, backend)))
        self.key = keys.register(self._example)

    def __call__(self, *args: Any) -> Any:
        """Run the program, and return the function's results as new arrays. New shapes or dtypes trace it again."""
        if is_tracing():
            return self._fn(*args)
        leaves, tree = flatten(args)
        arrays = as_arrays(leaves, self._backend)
        compiled, results = self._specialize(tree, *map(_kind, leaves, arrays))
        return results.fill(compiled.executable(arrays))

    def __repr__(self) -> str:
        inputs = ", ".join(f"x{number}: {value.type}" for number, value in enumerate(self._example.graph.inputs))
        header = f"program {getattr(self._fn, '__name__', type(self._fn).__name__)}({inputs}):"
        return "\n    ".join([header, *self._example.executable.describe()])


def compile(fn: Callable[..., Any], *example_args: Any, device: str = "cpu") -> Program:
    """Trace a function, and compile it to a program.

    Args:
        fn: A function written with operators and `er.risc`. Its arguments and results are arrays, or nested lists,
            tuples and dicts of them. Arrays that it takes from elsewhere are copied in as constants.
        *example_args: Arguments for `fn`, of which only the nesting, dtypes and shapes are used.
        device: Where the program runs. With "cuda", arguments may be tensors, and then so are the results.
    Returns:
        The `Program`.
    Raises:
        InvalidArgumentError: `fn` cannot be traced, as when it passes a traced value to NumPy or to `if`, or the device
            is unknown.
    Example:
        >>> predict = er.compile(lambda w, x: er.risc.relu(x @ w), np.zeros(2), np.zeros((2, 2)))
        >>> predict(np.array([1.0, -1.0]), np.array([[3.0, 1.0], [1.0, 3.0]]))
        array([2., 0.])
    """
    check_callable(fn=fn)
    return Program(fn, example_args, get_backend(device))


def _kind(leaf: Any, array: np.ndarray) -> _Kind:
    return array.dtype, array.shape, is_python_scalar(leaf)


def _specialize(fn: Callable[..., Any], backend: Backend, arguments: Tree, *kinds: _Kind) -> tuple[Compiled, Tree]:
    results = Tree()

    def flat(*inputs: Value) -> list[Any]:
        nonlocal results
        leaves = (TracedNumber(x) if is_number else x for x, (_, _, is_number) in zip(inputs, kinds, strict=True))
        outputs, results = flatten(fn(*arguments.fill(leaves)))
        return outputs

    graph = trace(flat, *(TensorType(dtype, shape) for dtype, shape, _ in kinds))
    _ = graph.nodes  # this raises if `fn` used a value of another trace
    return Compiled(graph, backend), results
