"""Arithmetic that several rules share."""

import numpy as np

from embedrock import risc
from embedrock.risc import Value
from embedrock.risc.graph import Tensor


def quotient(numerator: Value, denominator: Value, least: float) -> Tensor:
    """Divide by a denominator that is at least `least`. If `least` is 0 in float32, 0 / 0 gives 0 and not NaN."""
    result = numerator / denominator
    return result if least >= np.finfo(np.float32).tiny else risc.where(numerator == 0, 0, result)


def shrink(x: Value, threshold: Tensor) -> Tensor:
    """Move `x` towards zero: `sign(x) * max(|x| - threshold, 0)`."""
    return x - risc.clip(x, -threshold, threshold)


def proximal(parameters: Value, rate: Value, l1: float, l2: float) -> Tensor:
    """Apply the proximal step of elastic-net regularization."""
    parameters = shrink(parameters, rate * l1) if l1 else parameters
    return parameters / (1 + rate * l2) if l2 else parameters
