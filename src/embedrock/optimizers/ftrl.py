"""Follow the regularized leader (McMahan and others, 2013)."""

from dataclasses import dataclass
from typing import ClassVar

from embedrock import risc
from embedrock.optimizers.base import DynamicLearningRate, LearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import POSITIVE, STRENGTHS
from embedrock.optimizers.formulas import shrink
from embedrock.risc import Value
from embedrock.risc.graph import Tensor


@dataclass(frozen=True, kw_only=True)
class FTRL(Optimizer):
    """FTRL-Proximal. A weight is a function of its slots, and the L1 term makes many weights exactly zero.

        old = accumulators ** -learning_rate_power
        accumulators += g**2
        new = accumulators ** -learning_rate_power
        linears += g - (new - old) * w / learning_rate
        w = -sign(linears) * max(abs(linears) - l1, 0) / ((new + beta) / learning_rate + 2 * l2)

    Args:
        learning_rate_power: How the rate falls as the accumulators grow, at most 0. With 0 it is fixed.
        l1_regularization_strength, l2_regularization_strength: `l1` and `l2`, at least 0.
        beta: Damps the first steps.
        initial_accumulator_value: The accumulators' first value, above 0.
        multiply_linear_by_learning_rate: Whether `linears` is stored times the rate, which allows a rate of 0.
        allow_zero_accumulator: Deprecated in TensorFlow, and without effect.
    Raises:
        InvalidArgumentError: A value is out of range or of the wrong type.
    Example:
        >>> optimizer = er.optimizers.FTRL(learning_rate=0.1, l1_regularization_strength=10)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[-0.   ,  0.449]], dtype=float32)
    """

    learning_rate: LearningRate = 0.001
    learning_rate_power: float = -0.5
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1
    multiply_linear_by_learning_rate: bool = False
    allow_zero_accumulator: bool = False

    _bounds: ClassVar = STRENGTHS | {"learning_rate_power": {"at_most": 0}, "initial_accumulator_value": POSITIVE}

    @property
    def _divides_by_learning_rate(self) -> bool:
        return not self.multiply_linear_by_learning_rate

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=self.initial_accumulator_value), "linears": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        linears = row.linears
        if isinstance(self.learning_rate, DynamicLearningRate):  # replace the -0.0 that `_resume` may have stored
            linears = risc.where((linears == 0) & (1 / linears < 0), self._solve_linears(row, step), linears)
        accumulators = row.accumulators + gradient**2
        old, new = row.accumulators**-self.learning_rate_power, accumulators**-self.learning_rate_power
        per_gradient, per_weight = self._units(step)
        linears += per_gradient * gradient - per_weight * (new - old) * row.parameters
        parameters = -shrink(linears, per_gradient * self.l1_regularization_strength) / self._quadratic(new, step)
        return row.replace(parameters=parameters, accumulators=accumulators, linears=linears)

    def _resume(self, row: Row, step: Step) -> Row:
        # A dynamic rate is not known yet, so store -0.0, which no sum gives. `update` then solves for the linears.
        is_dynamic = isinstance(self.learning_rate, DynamicLearningRate)
        return row.replace(linears=-0.0 if is_dynamic else self._solve_linears(row, step))

    def _solve_linears(self, row: Row, step: Step) -> Tensor:
        """Solve for the linears that give exactly the row's parameters."""
        threshold = self._units(step)[0] * self.l1_regularization_strength
        quadratic = self._quadratic(row.accumulators**-self.learning_rate_power, step)
        return 0.0 - row.parameters * quadratic - risc.sign(row.parameters) * threshold

    def _quadratic(self, scale: Value, step: Step) -> Tensor:
        per_gradient, per_weight = self._units(step)
        return per_weight * (scale + self.beta) + per_gradient * (2 * self.l2_regularization_strength)

    def _units(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return the factors of a gradient and of a weight in `linears`. Their ratio is the learning rate."""
        return (step.learning_rate, 1) if self.multiply_linear_by_learning_rate else (1, 1 / step.learning_rate)
