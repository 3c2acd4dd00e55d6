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
    """Adagrad as in TensorFlow: the accumulators start above zero, and there is no epsilon.

        accumulators += g**2
        w -= learning_rate * g / sqrt(accumulators)

    Args:
        initial_accumulator_value: The accumulators' first value, above 0.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.Adagrad(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.905, 1.099]], dtype=float32)
    """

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
    """Adagrad with one accumulator a row, which halves a table's memory.

        accumulators += mean(g**2)
        w -= learning_rate * g / (sqrt(accumulators) + epsilon)

    Args:
        epsilon: Keeps the divisor above 0.
        initial_accumulator_value: The accumulators' first value.
    Raises:
        InvalidArgumentError: One of the two is negative, or both are 0.
    Example:
        >>> optimizer = er.optimizers.RowWiseAdagrad(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.937, 1.126]], dtype=float32)
    """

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
    """Adagrad with momentum on its scaled gradients.

        accumulators = beta2 * accumulators + (1 - beta2) * g**2    # or += g**2, if beta2 is 1
        s = g / (accumulators + epsilon) ** (1 / exponent)
        momenta = momentum * momenta + s
        w -= learning_rate * momenta

    Args:
        momentum: The fraction of the velocity that is kept at each step.
        use_nesterov: Whether to step along `s + momentum * momenta` instead.
        exponent: Which root of the accumulators divides the gradient, above 0.
        beta2: From 0 to 1. Below 1, the accumulators are a moving average instead of a sum.
        epsilon: Keeps the divisor above 0.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.AdagradMomentum(learning_rate=0.1, momentum=0.9)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.9, 1.1]], dtype=float32)
    """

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
    """Adagrad followed by a proximal step, whose L1 term makes weights exactly zero.

        accumulators += g**2
        r = learning_rate / sqrt(accumulators)
        w -= r * g
        w = sign(w) * max(abs(w) - r * l1, 0) / (1 + r * l2)

    Args:
        initial_accumulator_value: The accumulators' first value, above 0.
        l1_regularization_strength, l2_regularization_strength: `l1` and `l2`, at least 0.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.ProximalAdagrad(learning_rate=0.1, l1_regularization_strength=10)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.   , 0.605]], dtype=float32)
    """

    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0

    _bounds: ClassVar = {"initial_accumulator_value": POSITIVE} | STRENGTHS

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        accumulators = row.accumulators + gradient**2
        rate = step.learning_rate / risc.sqrt(accumulators)
        l1, l2 = self.l1_regularization_strength, self.l2_regularization_strength
        parameters = proximal(row.parameters - rate * gradient, rate, l1, l2)
        return row.replace(parameters=parameters, accumulators=accumulators)


@dataclass(frozen=True, kw_only=True)
class Adadelta(Optimizer):
    """Adadelta (Zeiler, 2012), which scales a gradient by the size of recent steps over that of recent gradients.

        accumulators = rho * accumulators + (1 - rho) * g**2
        s = g * sqrt((updates + epsilon) / (accumulators + epsilon))
        updates = rho * updates + (1 - rho) * s**2
        w -= learning_rate * s

    Args:
        rho: The decay of both moving averages, from 0 to 1.
        epsilon: Keeps the divisor above 0, and sets the size of the first steps.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.Adadelta(learning_rate=1.0, epsilon=1e-4)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.955, 1.045]], dtype=float32)
    """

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
