"""Reverse-mode differentiation. A gradient is made of ordinary ops, so it can be compiled or differentiated again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Graph, Value, as_value
from embedrock.risc.ops.backprop import backpropagate
from embedrock.risc.ops.layout import Identity, filled
from embedrock.risc.static import Ints, check_callable, integers
from embedrock.risc.tracing import is_tracing, tracing
from embedrock.risc.trees import flatten


def grad(fn: Callable[..., Any], argnums: Ints = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that computes the gradient of `fn`.

    Args:
        fn: A function written with operators and `er.risc`. It returns a float scalar.
        argnums: The position of the argument to differentiate by, or a tuple of positions. Each such argument is a
            float array, or nested lists, tuples and dicts of them.
        has_aux: Whether `fn` returns a pair: the scalar, and any other arrays.
    Returns:
        A function with the arguments of `fn`. It returns the gradient, nested like the argument (a tuple of gradients
        for a tuple of positions), or with `has_aux` the pair (gradient, aux).
    Raises:
        InvalidArgumentError: `fn` is not callable. The new function raises it if such an argument is not float, if the
            result is not a float scalar, or if an op has no gradient.
    Example:
        >>> er.grad(lambda x: er.risc.sum(x**2))(np.array([1.0, 3.0]))
        array([2., 6.])
    """
    both = value_and_grad(fn, argnums, has_aux=has_aux)

    @functools.wraps(fn)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(fn: Callable[..., Any], argnums: Ints = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that computes both the result of `fn` and its gradient.

    Args:
        fn: A function written with operators and `er.risc`. It returns a float scalar.
        argnums: The position of the argument to differentiate by, or a tuple of positions. Each such argument is a
            float array, or nested lists, tuples and dicts of them.
        has_aux: Whether `fn` returns a pair: the scalar, and any other arrays.
    Returns:
        A function with the arguments of `fn`. It returns the pair (what `fn` returns, the gradient). The gradient is
        nested like the argument, and a tuple of positions gives a tuple of gradients.
    Raises:
        InvalidArgumentError: As for `grad`.
    Example:
        >>> er.value_and_grad(lambda p: p["w"] * p["x"])({"w": 2.0, "x": 5.0})
        (array(10.), {'w': array(5.), 'x': array(2.)})
    """
    check_callable(fn=fn)
    numbers = integers("grad: argnums", argnums)

    @functools.wraps(fn)
    def both(*args: Any, **kwargs: Any) -> Any:
        if len({n % len(args) for n in numbers if -len(args) <= n < len(args)}) != len(numbers):
            raise InvalidArgumentError(f"grad: argnums = {argnums} must name distinct ones of {len(args)} arguments.")
        leaves, tree = flatten(tuple(args[n] for n in numbers))
        sources = [_source(leaf) for leaf in leaves]
        arguments = list(args)
        for n, argument in zip(numbers, tree.fill(sources), strict=True):
            arguments[n] = argument
        with tracing():
            result = fn(*arguments, **kwargs)
            loss = _loss(result, has_aux)
            gradients = tree.fill(backpropagate([loss], [filled(loss.type, 1)], sources))
        pair = (result, gradients if isinstance(argnums, Sequence) else gradients[0])
        if is_tracing():
            return pair
        leaves, tree = flatten(pair)
        return tree.fill(Graph((), tuple(map(as_value, leaves))).evaluate())

    return both


def _source(leaf: Any) -> Value:
    """Wrap `leaf` in a new value, so that other uses of the same array are not differentiated."""
    source: Value = Identity()(as_value(leaf))
    if source.dtype not in dtypes.INEXACT:
        raise InvalidArgumentError(f"grad: only floats have gradients, but an argument is {source.type}. Use astype.")
    return source


def _loss(result: Any, has_aux: bool) -> Value:
    """Return the float scalar that the differentiated function returned, or raise."""
    if isinstance(result, tuple | list) != has_aux or (has_aux and len(result) != 2):
        wanted = "a pair (scalar, aux)" if has_aux else "one scalar, or a pair (scalar, aux) with has_aux=True"
        raise InvalidArgumentError(f"grad: the function must return {wanted}, but returned {result!r}.")
    loss = as_value(result[0] if has_aux else result)
    if loss.dtype not in dtypes.FLOATS or loss.ndim:
        raise InvalidArgumentError(f"grad: the function must return a float scalar, but returned {loss.type}.")
    return loss
