"""The RISC ops that call functions."""

from collections.abc import Callable, Sequence
from typing import Any

from embedrock import dtypes, risc
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import dtype_attribute, floats, raw_op, sequence
from embedrock.risc.checks import tensor
from embedrock.risc.graph import Tensor
from embedrock.risc.static import check_callable, integer, integers

__all__ = ["RiscCondition", "RiscWhile"]


@raw_op
def RiscCondition(
    pred: Tensor,
    input_true: Tensor,
    input_false: Tensor,
    func_true: Callable[[Tensor], Tensor],
    func_false: Callable[[Tensor], Tensor],
    DstT: Any = None,
) -> Tensor:
    """Run `func_true(input_true)` or `func_false(input_false)`, as the bool scalar `pred` says. The other does not run.

    Args:
        pred: A bool scalar.
        input_true, input_false: Floats of one dtype.
        func_true, func_false: Functions from one array to one array of floats. In a program, their results must have
            the same dtype and shape.
        DstT: The dtype that the result must have, or None for any float.
    Returns:
        What the chosen function returns.
    Raises:
        InvalidArgumentError: An input or a result has another type than these.
    Example:
        >>> er.raw_ops.RiscCondition(False, [1.0], [2.0], lambda x: x + 1, lambda x: x * 10)
        array([20.])
    """
    check_callable(func_true=func_true, func_false=func_false)
    allowed = dtypes.FLOATS if DstT is None else frozenset({dtype_attribute("DstT", DstT, dtypes.FLOATS)})

    def result_of(name: str, result: Any) -> Tensor:
        if isinstance(result, list | tuple):  # NumPy would stack it into one array
            raise InvalidArgumentError(f"{name} must return one array, but returned a {type(result).__name__}.")
        return tensor(f"The result of {name}", result, allowed)

    return risc.cond(
        pred,
        lambda x, _: result_of("func_true", func_true(x)),
        lambda _, x: result_of("func_false", func_false(x)),
        *floats(input_true=input_true, input_false=input_false),
    )


@raw_op
def RiscWhile(
    input: Sequence[Tensor],
    cond: Callable[..., Tensor],
    body: Callable[..., Any],
    output_shapes: Sequence[Sequence[int]] = (),
    parallel_iterations: int = 10,
) -> list[Tensor]:
    """Replace the list `input` by `body(*input)` for as long as `cond(*input)` holds. Dtypes and shapes must stay.

    Args:
        input: A list of arrays: the first state.
        cond: A function from the state's arrays to a bool scalar.
        body: A function from the state's arrays to the next state's.
        output_shapes: The shapes of `input`, or empty. They are only checked.
        parallel_iterations: At least 1, and without effect.
    Returns:
        The last state, as a list.
    Raises:
        InvalidArgumentError: `cond` does not return a bool scalar, or `body` changes a dtype or a shape.
    Example:
        >>> er.raw_ops.RiscWhile([0, 1.0], lambda i, x: i < 3, lambda i, x: (i + 1, x * 2))
        [array(3), array(8.)]
    """
    check_callable(cond=cond, body=body)
    state = [tensor(f"input[{i}]", x) for i, x in enumerate(sequence("input", input))]
    shapes = [integers("output_shapes", shape) for shape in sequence("output_shapes", output_shapes)]
    if shapes and shapes != (found := [x.shape for x in state]):
        raise InvalidArgumentError(f"output_shapes = {shapes} differs from the shapes of input, {found}.")
    if integer("parallel_iterations", parallel_iterations) < 1:
        raise InvalidArgumentError(f"parallel_iterations = {parallel_iterations} must be at least 1.")

    def advance(state: list[Tensor]) -> list[Tensor]:
        results = body(*state)
        return list(results) if isinstance(results, list | tuple) else [results]

    return list(risc.while_loop(lambda state: cond(*state), advance, state))
