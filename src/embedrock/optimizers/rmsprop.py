"""RMSProp (Tieleman and Hinton, 2012), which scales a step by a moving average of squared gradients."""

from dataclasses import dataclass
from typing import ClassVar

from embedrock import risc
from embedrock.optimizers.base import LearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import FRACTION, NOT_NEGATIVE
from embedrock.optimizers.formulas import quotient
from embedrock.risc import Value


@dataclass(frozen=True, kw_only=True)
class RMSProp(Optimizer):
    """RMSProp with momentum.

        ms = rho * ms + (1 - rho) * g**2
        mom = momentum * mom + learning_rate * g / sqrt(ms + epsilon)
        w -= mom

    Args:
        rho: The decay of the moving average, from 0 to 1.
        momentum: The fraction of the last step that is kept.
        epsilon: Keeps the divisor above 0.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.RMSProp(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.684, 1.316]], dtype=float32)
    """

    learning_rate: LearningRate = 0.001
    rho: float = 0.9
    momentum: float = 0.0
    epsilon: float = 1e-10

    _bounds: ClassVar = {"rho": FRACTION, "epsilon": NOT_NEGATIVE}

    def slots(self) -> dict[str, Slot]:
        return {"ms": Slot(fill=0.0), "mom": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        ms = self.rho * row.ms + (1 - self.rho) * gradient**2
        scale = risc.sqrt(ms + self.epsilon)
        mom = self.momentum * row.mom + quotient(step.learning_rate * gradient, scale, least=self.epsilon)
        return row.replace(parameters=row.parameters - mom, ms=ms, mom=mom)


@dataclass(frozen=True, kw_only=True)
class CenteredRMSProp(RMSProp):
    """RMSProp that scales by the gradient's variance (Graves, 2013). `ms` starts at 1.

        ms = rho * ms + (1 - rho) * g**2
        mg = rho * mg + (1 - rho) * g
        mom = momentum * mom + learning_rate * g / sqrt(ms - mg**2 + epsilon)
        w -= mom

    Args:
        rho: The decay of both moving averages, from 0 to 1.
        momentum: The fraction of the last step that is kept.
        epsilon: Keeps the divisor above 0. It replaces a variance that rounds to 0 or less.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.CenteredRMSProp(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.899, 1.178]], dtype=float32)
    """

    def slots(self) -> dict[str, Slot]:
        return {"ms": Slot(fill=1.0), "mom": Slot(fill=0.0), "mg": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        ms = self.rho * row.ms + (1 - self.rho) * gradient**2
        mg = self.rho * row.mg + (1 - self.rho) * gradient
        variance = ms - mg**2 + self.epsilon
        variance = risc.where(variance <= 0, self.epsilon, variance)  # under a steady gradient it rounds below zero
        mom = self.momentum * row.mom + quotient(step.learning_rate * gradient, risc.sqrt(variance), least=self.epsilon)
        return row.replace(parameters=row.parameters - mom, ms=ms, mom=mom, mg=mg)
