"""Adagrad (Duchi, Hazan and Singer, 2011) and its relatives, which scale a step by the squared gradients so far."""

from dataclasses import dataclass
from typing import ClassVar

from embedrock import risc
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import LearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import FRACTION, NOT_NEGATIVE, POSITIVE, STRENGTHS
from embedrock.optimizers.formulas import proximal, quotient
from embedrock.risc import Value


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """Adagrad as TensorFlow has it: the accumulators start above zero, and there is no epsilon."""

    learning_rate: LearningRate = 0.001
    initial_accumulator_value: float = 0.1

    _bounds: ClassVar = {"initial_accumulator_value": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=self.initial_accumulator_value)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = row.accumulators + gradient**2
        parameters = row.parameters - step.learning_rate * gradient / risc.sqrt(accumulators)
        return row.replace(parameters=parameters, accumulators=accumulators)


@dataclass(frozen=True, kw_only=True)
class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row, which halves a table's memory."""

    epsilon: float = 1e-8
    initial_accumulator_value: float = 0.0

    _bounds: ClassVar = {"epsilon": NOT_NEGATIVE, "initial_accumulator_value": NOT_NEGATIVE}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon == self.initial_accumulator_value == 0:
            raise InvalidArgumentError(
                "RowWiseAdagrad would divide 0 by 0: epsilon or initial_accumulator_value must be above 0."
            )

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=self.initial_accumulator_value, width=1)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = row.accumulators + risc.mean(gradient**2)
        rate = step.learning_rate / (risc.sqrt(accumulators) + self.epsilon)
        return row.replace(parameters=row.parameters - rate * gradient, accumulators=accumulators)


@dataclass(frozen=True, kw_only=True)
class AdagradMomentum(Optimizer):
    """Adagrad with a velocity of its scaled gradients. With `beta2` below 1 the accumulators are a moving average."""

    learning_rate: LearningRate = 0.001
    momentum: float = 0.0
    use_nesterov: bool = False
    exponent: float = 2.0
    beta2: float = 1.0
    epsilon: float = 1e-10

    _bounds: ClassVar = {"exponent": POSITIVE, "beta2": FRACTION, "epsilon": POSITIVE}

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=0.0), "momenta": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = self.beta2 * row.accumulators + (1 if self.beta2 == 1 else 1 - self.beta2) * gradient**2
        root = (accumulators + self.epsilon) ** (1 / self.exponent)
        scaled = quotient(gradient, root, least=min(self.epsilon, 1) ** (1 / self.exponent))
        momenta = self.momentum * row.momenta + scaled
        direction = scaled + self.momentum * momenta if self.use_nesterov else momenta
        parameters = row.parameters - step.learning_rate * direction
        return row.replace(parameters=parameters, accumulators=accumulators, momenta=momenta)


@dataclass(frozen=True, kw_only=True)
class ProximalAdagrad(Adagrad):
    """Adagrad followed by a proximal step, whose L1 term makes weights exactly zero."""

    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0

    _bounds: ClassVar = Adagrad._bounds | STRENGTHS

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = row.accumulators + gradient**2
        rate = step.learning_rate / risc.sqrt(accumulators)
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        parameters = proximal(row.parameters - rate * gradient, rate, l1, l2)
        return row.replace(parameters=parameters, accumulators=accumulators)


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """Scales a gradient by the size of recent steps over that of recent gradients (Zeiler, 2012)."""

    learning_rate: LearningRate = 0.001
    rho: float = 0.95
    epsilon: float = 1e-8

    _bounds: ClassVar = {"rho": FRACTION, "epsilon": NOT_NEGATIVE}

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=0.0), "updates": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = self.rho * row.accumulators + (1 - self.rho) * gradient**2
        scaled = gradient * risc.sqrt(quotient(row.updates + self.epsilon, accumulators + self.epsilon, self.epsilon))
        updates = self.rho * row.updates + (1 - self.rho) * scaled**2
        parameters = row.parameters - step.learning_rate * scaled
        return row.replace(parameters=parameters, accumulators=accumulators, updates=updates)
