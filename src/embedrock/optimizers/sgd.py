"""Gradient descent at one rate for all columns."""

from dataclasses import dataclass

from embedrock.optimizers.base import Optimizer, Row, Slot, Step
from embedrock.risc import Value


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        return row.replace(parameters=row.parameters - step.learning_rate * gradient)


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """Gradient descent with a velocity. Rows absent from a batch do not move."""

    momentum: float = 0.9
    use_nesterov: bool = False

    def slots(self) -> dict[str, Slot]:
        return {"momenta": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        momenta = self.momentum * row.momenta + gradient
        direction = gradient + self.momentum * momenta if self.use_nesterov else momenta
        return row.replace(parameters=row.parameters - step.learning_rate * direction, momenta=momenta)
