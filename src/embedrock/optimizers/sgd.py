"""Gradient descent at one rate for all columns."""

from dataclasses import dataclass

from embedrock.optimizers.base import Optimizer, Row, Slot, Step
from embedrock.risc import Value


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Plain gradient descent. A row `w` with gradient `g` takes this step:

        w -= learning_rate * g

    Raises:
        InvalidArgumentError: As for `Optimizer`.
    Example:
        >>> optimizer = er.optimizers.SGD(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.9, 1.2]], dtype=float32)
    """

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        return row.replace(parameters=row.parameters - step.learning_rate * gradient)


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """Gradient descent with a velocity. Rows absent from a batch do not move.

        momenta = momentum * momenta + g
        w -= learning_rate * momenta

    Args:
        momentum: The fraction of the velocity that is kept at each step.
        use_nesterov: Whether to step along `g + momentum * momenta` instead.
    Raises:
        InvalidArgumentError: As for `Optimizer`.
    Example:
        >>> optimizer = er.optimizers.Momentum(learning_rate=0.1, use_nesterov=True)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.81, 1.38]], dtype=float32)
    """

    momentum: float = 0.9
    use_nesterov: bool = False

    def slots(self) -> dict[str, Slot]:
        return {"momenta": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        momenta = self.momentum * row.momenta + gradient
        direction = gradient + self.momentum * momenta if self.use_nesterov else momenta
        return row.replace(parameters=row.parameters - step.learning_rate * direction, momenta=momenta)
