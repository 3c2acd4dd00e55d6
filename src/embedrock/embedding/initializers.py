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
    """The base class of the distributions in this module."""

    @abc.abstractmethod
    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        """See `sample`."""


@dataclass(frozen=True, kw_only=True)
class TruncatedNormal(Initializer):
    """Draws weights from a normal distribution that is cut off at two standard deviations.

    Args:
        mean: The mean.
        stddev: The standard deviation before the cut. The default is `1 / sqrt(dim)`.
    Raises:
        InvalidArgumentError: A value is not finite, or `stddev` is negative.
    Example:
        >>> start = er.initializers.TruncatedNormal(stddev=0.01)
        >>> table = er.TableConfig("t", vocabulary_size=100, dim=8, initializer=start)
        >>> bool(abs(er.Embedding({"x": er.FeatureConfig(table)}).retrieve("t")["parameters"]).max() <= 0.02)
        True
    """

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
    """Draws weights from a uniform distribution.

    Args:
        minval, maxval: The ends of the range.
    Raises:
        InvalidArgumentError: A value is not finite, or `maxval` is below `minval`.
    Example:
        >>> table = er.TableConfig("t", vocabulary_size=100, dim=8, initializer=er.initializers.Uniform(minval=0))
        >>> bool(er.Embedding({"x": er.FeatureConfig(table)}).retrieve("t")["parameters"].min() >= 0)
        True
    """

    minval: float = -0.05
    maxval: float = 0.05

    def __post_init__(self) -> None:
        arguments.check_field(self, "minval", arguments.number)
        arguments.check_field(self, "maxval", arguments.number, at_least=self.minval)

    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        return self.minval + (self.maxval - self.minval) * uniform


@dataclass(frozen=True)
class Constant(Initializer):
    """Starts every weight at the same value.

    Args:
        value: That value.
    Raises:
        InvalidArgumentError: It is not a finite number.
    Example:
        >>> table = er.TableConfig("t", vocabulary_size=1, dim=2, initializer=er.initializers.Constant(0.5))
        >>> er.Embedding({"x": er.FeatureConfig(table)}).retrieve("t")["parameters"].tolist()
        [[0.5, 0.5]]
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        arguments.check_field(self, "value", arguments.number)

    def _sample(self, uniform: Tensor, dim: int) -> Tensor:
        return self.value


def sample(initializer: Initializer, uniform: Tensor, dim: int) -> Tensor:
    """Turn a row of uniform numbers, multiples of 2⁻²⁴ in [0, 1), into a row of first weights."""
    return initializer._sample(uniform, dim)  # noqa: SLF001


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    result = coefficients[0]
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result
