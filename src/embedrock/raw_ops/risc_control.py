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
    """`func_true(input_true)` or `func_false(input_false)`, as the bool scalar `pred` says. The other does not run."""
    check_callable(func_true=func_true, func_false=func_false)
    allowed = dtypes.FLOATS if DstT is None else frozenset({dtype_attribute("DstT", DstT, dtypes.FLOATS)})

    def result_of(name: str, result: Any) -> Tensor:
        if isinstance(result, list | tuple):  # which NumPy would stack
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
    """Replaces the list `input` by `body(*input)` for as long as `cond(*input)` holds. Dtypes and shapes must stay."""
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
