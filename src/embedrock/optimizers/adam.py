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


@dataclass(frozen=True, kw_only=True)
class _TwoMoments(Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    bias_correction: bool = False

    _bounds: ClassVar = {"beta_1": DECAY_RATE, "beta_2": DECAY_RATE, "epsilon": POSITIVE}

    def _rate(self, step: Step) -> Tensor:
        if not self.bias_correction:
            return step.learning_rate
        return step.learning_rate * risc.sqrt(_weight_seen(self.beta_2, step)) / _weight_seen(self.beta_1, step)


def _weight_seen(beta: float, step: Step) -> Tensor:
    """`1 - beta**count`, without the cancellation that float32 would suffer in the first steps."""
    return -risc.expm1(step.count * (math.log(beta) if beta else -math.inf))


@dataclass(frozen=True, kw_only=True)
class Adam(_TwoMoments):
    """Adam as a TPU has it: lazy, with epsilon under the root, and without bias correction unless asked.

    With `bias_correction=True` and `sum_inside_sqrt=False` it is torch's SparseAdam.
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
    """Yogi followed by a proximal step. TensorFlow publishes no rule for it, so this is our reading."""

    epsilon: float = 1e-3
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    initial_accumulator_value: float = 1e-6

    _bounds: ClassVar = _TwoMoments._bounds | STRENGTHS | {"initial_accumulator_value": NOT_NEGATIVE}

    def slots(self) -> dict[str, Slot]:
        return {"v": Slot(fill=self.initial_accumulator_value), "m": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        m = self.beta_1 * row.m + (1 - self.beta_1) * gradient
        v = row.v + (1 - self.beta_2) * risc.sign(gradient**2 - row.v) * gradient**2
        rate = self._rate(step) / (risc.sqrt(v) + self.epsilon)
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        return row.replace(parameters=proximal(row.parameters - rate * m, rate, l1, l2), v=v, m=m)
