"""Branches and loops that are decided when a program runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Graph, Tensor, TensorType, Value, as_tensor, as_value, unshared
from embedrock.risc.ops.control import Condition, While
from embedrock.risc.scalars import is_python_scalar
from embedrock.risc.static import check_callable
from embedrock.risc.tracing import is_tracing, trace
from embedrock.risc.trees import Tree, flatten


def cond(pred: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """Compute `if_true(*operands) if pred else if_false(*operands)`.

    Only that branch runs, though a program traces both. The two must return the same nesting, dtypes and shapes.

    Args:
        pred: A bool scalar, which may be traced.
        if_true, if_false: The branches. They may also use traced values from the enclosing function.
        *operands: Arrays, or nested lists, tuples and dicts of them.
    Returns:
        What the chosen branch returns.
    Raises:
        InvalidArgumentError: `pred` is not a bool scalar, or the traced branches return different types.
    Example:
        >>> er.risc.cond(np.array(3) > 0, lambda x: x + 1, lambda x: x - 1, np.array([10, 20]))
        array([11, 21])
    """
    check_callable(if_true=if_true, if_false=if_false)
    pred = _truth("cond: pred", pred)
    leaves, tree = flatten(operands)
    if not is_tracing():
        given = [leaf if is_python_scalar(leaf) else as_tensor(leaf) for leaf in leaves]
        results, nesting = flatten((if_true if pred else if_false)(*tree.fill(given)))
        arrays = [x for x in given if not is_python_scalar(x)]
        return nesting.fill(unshared(as_tensor(result), arrays) for result in results)

    values, nestings = [leaf if is_python_scalar(leaf) else as_value(leaf) for leaf in leaves], []

    def flat(branch: Callable[..., Any]) -> list[Tensor]:
        results, nesting = flatten(branch(*tree.fill(values)))
        nestings.append((nesting, _types(results)))
        return results

    branches, captured = _trace_closures([functools.partial(flat, if_true), functools.partial(flat, if_false)], ())
    _check_alike("cond: the branches must return the same", *nestings)
    return nestings[0][0].fill(Condition(*branches).record(as_value(pred), *captured))


def while_loop(test: Callable[[Any], Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    """Run `while test(state): state = body(state)`, and return the state. The loop has no gradient.

    The state is an array or a nesting of them, and `body` must keep its nesting, dtypes and shapes.

    Args:
        test: A function from the state to a bool scalar.
        body: A function from the state to the next state.
        state: The first state.
    Returns:
        The first state that fails the test.
    Raises:
        InvalidArgumentError: `test` does not return a bool scalar, or `body` changes the state's type.
    Example:
        >>> er.risc.while_loop(lambda x: x < 100, lambda x: x * 2, np.array(3))
        array(192)
    """
    check_callable(test=test, body=body)
    leaves, tree = flatten(state)
    initial = [as_tensor(leaf) for leaf in leaves]
    types = _types(initial)

    def flat_test(*current: Tensor) -> list[Tensor]:
        return [_truth("while_loop: the result of the test", test(tree.fill(current)))]

    def flat_body(*current: Tensor) -> list[Tensor]:
        results, nesting = flatten(body(tree.fill(current)))
        _check_alike("while_loop: the body must return what it takes", (tree, types), (nesting, _types(results)))
        return [as_tensor(result) for result in results]

    if is_tracing():
        graphs, captured = _trace_closures([flat_test, flat_body], types)
        return tree.fill(While(*graphs).record(*map(as_value, initial), *captured))
    current = initial
    while flat_test(*current)[0]:
        current = flat_body(*current)
    return tree.fill(unshared(array, initial) for array in current)


def _trace_closures(
    functions: Sequence[Callable[..., Sequence[Tensor]]], types: Sequence[TensorType]
) -> tuple[list[Graph], list[Value]]:
    """Trace each function, and find the outer values that any of them uses.

    Return the graphs and those captured values, which every graph takes as its last inputs.
    """
    start = Value(TensorType(dtypes.bool_, ())).serial
    graphs = [trace(function, *types) for function in functions]
    seen, pending = set(), [value for graph in graphs for value in graph.outputs]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.operands if value.serial > start else ()
    captured = sorted((value for value in seen if value.serial < start), key=lambda value: value.serial)
    closed = (Graph((*graph.inputs, *captured), graph.outputs) for graph in graphs)
    return [trace(graph.inline, *(value.type for value in graph.inputs)) for graph in closed], captured


def _types(tensors: Sequence[Tensor]) -> list[TensorType]:
    return [TensorType.of(as_tensor(x)) for x in tensors]


def _truth(what: str, x: Tensor) -> Tensor:
    x = as_tensor(x)
    if TensorType.of(x) != TensorType(dtypes.bool_, ()):
        raise InvalidArgumentError(f"{what} must be a bool scalar, but is {TensorType.of(x)}.")
    return x


def _check_alike(rule: str, *nestings: tuple[Tree, list[TensorType]]) -> None:
    if nestings[0] != nestings[1]:
        first, second = (tree.fill(map(str, types)) for tree, types in nestings)
        raise InvalidArgumentError(f"{rule}, but one is {first} and the other {second}.")
