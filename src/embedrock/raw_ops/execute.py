"""TensorFlow's ops that run a compiled program."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import raw_op, refuse_tracing, sequence
from embedrock.runtime import keys

__all__ = ["TPUExecute", "TPUExecuteAndUpdateVariables"]


@raw_op
def TPUExecute(args: Sequence[Any], key: keys.Key, Tresults: Sequence[Any]) -> list[np.ndarray]:
    """Run a program, as `er.execute` does. `Tresults` lists the dtypes of the results.

    Args:
        args: A flat list of arrays, of exactly the dtypes and shapes that were compiled.
        key: The `key` of a program from `er.compile`.
        Tresults: The dtype of each output.
    Returns:
        A list of the outputs, as new arrays.
    Raises:
        InvalidArgumentError: The key is unknown, or `args` or `Tresults` does not match the program.
    Example:
        >>> program = er.compile(lambda x: x + 1, np.zeros(2))
        >>> er.raw_ops.TPUExecute([np.array([1.0, 2.0])], program.key, ["float64"])
        [array([2., 3.])]
    """
    refuse_tracing()
    _check_results(Tresults, keys.result_dtypes(key))
    return keys.execute(key, args)


@raw_op
def TPUExecuteAndUpdateVariables(
    args: Sequence[Any],
    key: keys.Key,
    Tresults: Sequence[Any],
    device_var_reads_indices: Sequence[int],
    device_var_updates_indices: Sequence[int],
) -> list[np.ndarray]:
    """Run a program and overwrite its variables, as `er.execute_and_update_variables` does.

    `Tresults` lists the dtypes of the results that go to no variable.

    Args:
        args, key: As for `TPUExecute`.
        Tresults: The dtype of each output that is returned.
        device_var_reads_indices: The position in `args` of each variable.
        device_var_updates_indices: For each variable, the output that overwrites it, or a negative number for none.
    Returns:
        A list of the outputs that overwrite nothing.
    Raises:
        InvalidArgumentError: As for `er.execute_and_update_variables`, or `Tresults` does not match the program.
    Example:
        >>> count = np.zeros(2)
        >>> program = er.compile(lambda x: x + 1, count)
        >>> er.raw_ops.TPUExecuteAndUpdateVariables([count], program.key, [], [0], [0])
        []
        >>> count
        array([1., 1.])
    """
    refuse_tracing()
    _check_results(Tresults, keys.result_dtypes(key, device_var_reads_indices, device_var_updates_indices))
    return keys.execute_and_update_variables(key, args, device_var_reads_indices, device_var_updates_indices)


def _check_results(Tresults: Any, actual: list[dtypes.DType]) -> None:
    given = [dtypes.as_dtype(dtype) for dtype in sequence("Tresults", Tresults)]
    if given != actual:
        raise InvalidArgumentError(
            f"Tresults is {[dtype.name for dtype in given]}, but the results are {[dtype.name for dtype in actual]}."
        )
