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
    """`er.execute`. `Tresults` lists the dtypes of the results."""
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
    """`er.execute_and_update_variables`. `Tresults` lists the dtypes of the results that go to no variable."""
    refuse_tracing()
    _check_results(Tresults, keys.result_dtypes(key, device_var_reads_indices, device_var_updates_indices))
    return keys.execute_and_update_variables(key, args, device_var_reads_indices, device_var_updates_indices)


def _check_results(Tresults: Any, actual: list[dtypes.DType]) -> None:
    given = [dtypes.as_dtype(dtype) for dtype in sequence("Tresults", Tresults)]
    if given != actual:
        raise InvalidArgumentError(
            f"Tresults is {[dtype.name for dtype in given]}, but the results are {[dtype.name for dtype in actual]}."
        )
