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
    """FTRL-Proximal. A weight is a function of its slots, and its L1 term makes many weights exactly zero."""

    learning_rate: LearningRate = 0.001
    learning_rate_power: float = -0.5
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1
    multiply_linear_by_learning_rate: bool = False
    allow_zero_accumulator: bool = False
    """Deprecated in TensorFlow, and without effect."""

    _bounds: ClassVar = STRENGTHS | {"learning_rate_power": {"at_most": 0}, "initial_accumulator_value": POSITIVE}

    @property
    def _divides_by_learning_rate(self) -> bool:
        return not self.multiply_linear_by_learning_rate

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=self.initial_accumulator_value), "linears": Slot(fill=0.0)}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        linears = row.linears
        if isinstance(self.learning_rate, DynamicLearningRate):
            linears = risc.where((linears == 0) & (1 / linears < 0), self._linears_behind(row, step), linears)
        accumulators = row.accumulators + gradient**2
        old, new = row.accumulators**-self.learning_rate_power, accumulators**-self.learning_rate_power
        per_gradient, per_weight = self._units(step)
        linears += per_gradient * gradient - per_weight * (new - old) * row.parameters
        parameters = -shrink(linears, per_gradient * self.l1_regularization_strength) / self._quadratic(new, step)
        return row.replace(parameters=parameters, accumulators=accumulators, linears=linears)

    def _resume(self, row: Row, step: Step) -> Row:
        # A dynamic rate is not known yet. No sum is ever -0.0, so that tells `update` to work the linears out.
        is_dynamic = isinstance(self.learning_rate, DynamicLearningRate)
        return row.replace(linears=-0.0 if is_dynamic else self._linears_behind(row, step))

    def _linears_behind(self, row: Row, step: Step) -> Tensor:
        """The linears that give exactly the row's parameters."""
        threshold = self._units(step)[0] * self.l1_regularization_strength
        quadratic = self._quadratic(row.accumulators**-self.learning_rate_power, step)
        return 0.0 - row.parameters * quadratic - risc.sign(row.parameters) * threshold

    def _quadratic(self, scale: Value, step: Step) -> Tensor:
        per_gradient, per_weight = self._units(step)
        return per_weight * (scale + self.beta) + per_gradient * (2 * self.l2_regularization_strength)

    def _units(self, step: Step) -> tuple[Tensor, Tensor]:
        """What a gradient and a weight are multiplied by in `linears`. Their ratio is the learning rate."""
        return (step.learning_rate, 1) if self.multiply_linear_by_learning_rate else (1, 1 / step.learning_rate)
