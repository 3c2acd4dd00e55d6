"""Adam (Kingma and Ba, 2015) and Yogi (Zaheer and others, 2018), which keep two moments of the gradient."""

import math
from dataclasses import dataclass
from typing import ClassVar

from embedrock import risc
from embedrock.optimizers.base import LearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import DECAY_RATE, NOT_NEGATIVE, POSITIVE, STRENGTHS
from embedrock.optimizers.formulas import proximal, quotient
from embedrock.risc import Value
from embedrock.risc.graph import Tensor

_MOMENT_BOUNDS = {"beta_1": DECAY_RATE, "beta_2": DECAY_RATE, "epsilon": POSITIVE}


@dataclass(frozen=True, kw_only=True)
class _TwoMoments(Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    bias_correction: bool = False

    _bounds: ClassVar = _MOMENT_BOUNDS

    def _rate(self, step: Step) -> Tensor:
        if not self.bias_correction:
            return step.learning_rate
        return step.learning_rate * risc.sqrt(bias_factor(self.beta_2, step)) / bias_factor(self.beta_1, step)


def bias_factor(beta: float, step: Step) -> Tensor:
    """Compute `1 - beta**count`, without the cancellation that float32 would suffer in the first steps."""
    return -risc.expm1(step.count * (math.log(beta) if beta else -math.inf))


@dataclass(frozen=True, kw_only=True)
class Adam(_TwoMoments):
    """Adam as on a TPU: lazy, with epsilon under the root, and without bias correction unless asked.

    With `bias_correction=True` and `sum_inside_sqrt=False` it is torch's SparseAdam.

        momenta = beta_1 * momenta + (1 - beta_1) * g
        velocities = beta_2 * velocities + (1 - beta_2) * g**2
        w -= learning_rate * momenta / sqrt(velocities + epsilon**2)

    Args:
        beta_1, beta_2: The decay of each moving average, at least 0 and below 1.
        bias_correction: Whether to scale the rate by `sqrt(1 - beta_2**t) / (1 - beta_1**t)` at the table's step t.
        epsilon: Keeps the divisor above 0.
        lazy_adam: Whether only the rows in the batch are updated. If not, each step takes time for every row.
        sum_inside_sqrt: If False, the divisor is `sqrt(velocities) + epsilon`.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.Adam(learning_rate=0.1, bias_correction=True)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.9, 1.1]], dtype=float32)
    """

    learning_rate: LearningRate = 0.001
    epsilon: float = 1e-7
    lazy_adam: bool = True
    sum_inside_sqrt: bool = True

    @property
    def _updates_every_row(self) -> bool:
        return not self.lazy_adam

    def slots(self) -> dict[str, Slot]:
        return {"momenta": Slot(fill=0.0), "velocities": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        momenta = self.beta_1 * row.momenta + (1 - self.beta_1) * gradient
        velocities = self.beta_2 * row.velocities + (1 - self.beta_2) * gradient**2
        epsilon = self.epsilon
        scale = risc.sqrt(velocities + epsilon**2) if self.sum_inside_sqrt else risc.sqrt(velocities) + epsilon
        parameters = row.parameters - quotient(self._rate(step) * momenta, scale, least=epsilon**2)
        return row.replace(parameters=parameters, momenta=momenta, velocities=velocities)


@dataclass(frozen=True, kw_only=True)
class ProximalYogi(_TwoMoments):
    """Yogi followed by a proximal step. TensorFlow publishes no rule for it, so this is our reading.

        m = beta_1 * m + (1 - beta_1) * g
        v += (1 - beta_2) * sign(g**2 - v) * g**2
        r = learning_rate / (sqrt(v) + epsilon)
        w -= r * m
        w = sign(w) * max(abs(w) - r * l1, 0) / (1 + r * l2)

    Args:
        beta_1, beta_2: The decay of `m` and of `v`, at least 0 and below 1.
        bias_correction: Whether to scale the rate by `sqrt(1 - beta_2**t) / (1 - beta_1**t)` at the table's step t.
        epsilon: Keeps the divisor above 0.
        l1_regularization_strength, l2_regularization_strength: `l1` and `l2`, at least 0.
        initial_accumulator_value: The first value of `v`, at least 0.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.ProximalYogi(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.694, 1.311]], dtype=float32)
    """

    epsilon: float = 1e-3
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    initial_accumulator_value: float = 1e-6

    _bounds: ClassVar = _MOMENT_BOUNDS | STRENGTHS | {"initial_accumulator_value": NOT_NEGATIVE}

    def slots(self) -> dict[str, Slot]:
        return {"v": Slot(fill=self.initial_accumulator_value), "m": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        m = self.beta_1 * row.m + (1 - self.beta_1) * gradient
        v = row.v + (1 - self.beta_2) * risc.sign(gradient**2 - row.v) * gradient**2
        rate = self._rate(step) / (risc.sqrt(v) + self.epsilon)
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        return row.replace(parameters=proximal(row.parameters - rate * m, rate, l1, l2), v=v, m=m)
