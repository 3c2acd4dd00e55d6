"""The distributions that a table's weights start from.

A weight's first value is a pure function of the seed, the table's name, its row and its column. Only exactly rounded
arithmetic is used, so it has the same bits on every machine.
"""

import abc
import math
from dataclasses import dataclass

from embedrock import arguments
from embedrock.risc.graph import Tensor

__all__ = ["Constant", "TruncatedNormal", "Uniform"]

# The quantile function of a unit normal cut at 2, as x * P(1 - x²) / Q(1 - x²) on (-1, 1). Its error is below 4e-7.
_P = (4.3077559, 53.597183, 73.988121, 24.189814, 1.9999999)
_Q = (10.541395, 54.680573, 52.117794, 13.804722, 1.0)


class Initializer(abc.ABC):
    """The base of the distributions in this module."""

    @abc.abstractmethod
    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        """A row of weights, from a row of multiples of 2⁻²⁴ in [0, 1)."""


@dataclass(frozen=True, kw_only=True)
class TruncatedNormal(Initializer):
    """A normal distribution without the values beyond two deviations. `stddev` defaults to `1 / sqrt(dim)`."""

    mean: float = 0.0
    stddev: float | None = None

    def __post_init__(self) -> None:
        arguments.check_field(self, "mean", arguments.number)
        if self.stddev is not None:
            arguments.check_field(self, "stddev", arguments.number, at_least=0)

    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        x = 2 * uniform - (1 - 2.0**-24)  # the middle of each step, so that the distribution is symmetric
        normal = x * _polynomial(_P, 1 - x * x) / _polynomial(_Q, 1 - x * x)
        return self.mean + (1 / math.sqrt(dim) if self.stddev is None else self.stddev) * normal


@dataclass(frozen=True, kw_only=True)
class Uniform(Initializer):
    """Evenly between `minval` and `maxval`."""

    minval: float = -0.05
    maxval: float = 0.05

    def __post_init__(self) -> None:
        arguments.check_field(self, "minval", arguments.number)
        arguments.check_field(self, "maxval", arguments.number, at_least=self.minval)

    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        return self.minval + (self.maxval - self.minval) * uniform


@dataclass(frozen=True)
class Constant(Initializer):
    """The same value everywhere."""

    value: float = 0.0

    def __post_init__(self) -> None:
        arguments.check_field(self, "value", arguments.number)

    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        return self.value


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    result = coefficients[0]
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result
