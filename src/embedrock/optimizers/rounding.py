"""Stochastic rounding to 16-bit floats, in ordinary ops, so that every back end has it.

Rounding to the nearest would lose every update smaller than half a step. A value goes to either neighbour, with the
probability that makes the mean exact.
"""

import ml_dtypes

from embedrock import risc
from embedrock.backends.rule import RuleInputs
from embedrock.dtypes import DType, float32, int32, int64, uint32
from embedrock.risc import Value
from embedrock.risc.arithmetic import right_shift
from embedrock.risc.graph import Tensor
from embedrock.risc.random import random_bits

# A number times its dtype's epsilon times this is 0.625 to 1.25 of the gap to either neighbouring float.
_TO_NEIGHBOUR = 0.625


def round_stochastically(x: Tensor, dtype: DType, inputs: RuleInputs[Value], first_row: int) -> Tensor:
    """Round a float32 row at random to values that `dtype` holds exactly. The result is still float32."""
    limits, nearest = ml_dtypes.finfo(dtype), _nearest(x, dtype)  # type: ignore[no-untyped-call]
    gap = risc.maximum(risc.abs(nearest) * (_TO_NEIGHBOUR * float(limits.eps)), float(limits.smallest_subnormal))
    other = _nearest(nearest + risc.where(x < nearest, -gap, gap), dtype)
    return risc.where(_uniform(inputs, first_row) * risc.abs(other - nearest) < risc.abs(x - nearest), other, nearest)


def _nearest(x: Tensor, dtype: DType) -> Tensor:
    return risc.astype(risc.astype(x, dtype), float32)


def _uniform(inputs: RuleInputs[Value], first_row: int) -> Tensor:
    """Draw a number in [0, 1) for each column, from one good hash of the step and the row.

    `a * column + b` makes the columns pairwise independent.
    """
    step = random_bits(-1 - inputs.key, risc.astype(inputs.count, int64))
    bits = random_bits(step, inputs.row + first_row)
    a, b, column = (risc.astype(x, uint32) for x in (bits, right_shift(bits, 32), inputs.column))
    return risc.astype(risc.astype(right_shift(a * column + b, 8), int32), float32) * 2.0**-24
