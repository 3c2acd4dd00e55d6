"""Minimum description length regularization, after Shamir (2015)."""

from dataclasses import dataclass
from typing import ClassVar

from embedrock import risc
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import LearningRate, Optimizer, Row, Slot, Step
from embedrock.optimizers.bounds import NOT_NEGATIVE, POSITIVE
from embedrock.risc import Value
from embedrock.risc.graph import Tensor


@dataclass(frozen=True, kw_only=True)
class MDLAdagradLight(Optimizer):
    """Adagrad on hidden `weights`, each scaled towards zero unless it has lowered the loss enough.

    TensorFlow publishes only the names. This rule is our reconstruction, and will not match a TPU. `cap(x, k)` clamps x
    to [-k, k] if k is positive.

        benefits = cap(benefits + cap(-g * weights, max_event_benefit), max_total_benefit)
        accumulators += g**2
        weights -= learning_rate * accumulators**lr_power * (g + l2 * weights)
        surplus = benefits - min_servable_mdl_benefit + mdl_mix_in_margin
        w = weights * max(sigmoid(mdl_benefit_rampup_coeff * surplus), mdl_min_weight)

    Args:
        initial_accumulator_value: The accumulators' first value, above 0.
        l2: The L2 penalty on `weights`, at least 0.
        lr_power: How the rate falls as the accumulators grow, at most 0.
        min_servable_mdl_benefit, mdl_mix_in_margin: The sigmoid is 1/2 where `benefits` is the first less the second.
        mdl_benefit_rampup_coeff: The sigmoid's steepness.
        mdl_min_weight: The least fraction of `weights` that `w` keeps.
        max_event_benefit, max_total_benefit: Caps on one step's benefit and on their sum. 0 is no cap.
        hard_limit_min_benefit: Whether `w` is 0 where `benefits` is below `min_servable_mdl_benefit`.
        mdl_regularize: If False, `w` is `weights` unscaled.
        benefit_revisit_scale, mdl_hard_limit: Unused, because their meaning is not known.
    Raises:
        InvalidArgumentError: `weight_decay_factor` is set, or a value is out of range.
    Example:
        >>> optimizer = er.optimizers.MDLAdagradLight(learning_rate=0.1)
        >>> ones = er.initializers.Constant(1.0)
        >>> table = er.TableConfig("items", vocabulary_size=1, dim=2, initializer=ones, optimizer=optimizer)
        >>> engine = er.Embedding({"item": er.FeatureConfig(table)})
        >>> engine.apply_gradients({"item": [0]}, np.float32([[1, -2]]))
        True
        >>> engine.retrieve("items")["parameters"].round(3)
        array([[0.243, 0.968]], dtype=float32)
    """

    learning_rate: LearningRate = 0.001
    initial_accumulator_value: float = 0.1
    l2: float = 0.0
    lr_power: float = -0.5
    min_servable_mdl_benefit: float = 0.0
    mdl_mix_in_margin: float = 0.0
    mdl_benefit_rampup_coeff: float = 1.0
    mdl_min_weight: float = 0.0
    benefit_revisit_scale: float = 0.0
    max_event_benefit: float = 0.0
    max_total_benefit: float = 0.0
    mdl_hard_limit: float = 0.0
    hard_limit_min_benefit: bool = False
    mdl_regularize: bool = True

    _bounds: ClassVar = {"initial_accumulator_value": POSITIVE, "l2": NOT_NEGATIVE, "lr_power": {"at_most": 0}}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_decay_factor:
            raise InvalidArgumentError("MDLAdagradLight does not support weight_decay_factor: use l2.")

    def slots(self) -> dict[str, Slot]:
        return {"accumulators": Slot(fill=self.initial_accumulator_value), "weights": Slot(), "benefits": Slot()}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        benefits = _cap(row.benefits + _cap(-gradient * row.weights, self.max_event_benefit), self.max_total_benefit)
        accumulators = row.accumulators + gradient**2
        weights = row.weights - step.learning_rate * accumulators**self.lr_power * (gradient + self.l2 * row.weights)
        parameters = self._gate(benefits) * weights if self.mdl_regularize else weights
        return row.replace(parameters=parameters, accumulators=accumulators, weights=weights, benefits=benefits)

    def _gate(self, benefits: Value) -> Tensor:
        surplus = benefits - self.min_servable_mdl_benefit + self.mdl_mix_in_margin
        gate = risc.maximum(risc.sigmoid(self.mdl_benefit_rampup_coeff * surplus), self.mdl_min_weight)
        return risc.where(benefits < self.min_servable_mdl_benefit, 0, gate) if self.hard_limit_min_benefit else gate

    def _start(self, row: Row) -> Row:
        return row.replace(weights=row.parameters)

    def _resume(self, row: Row, step: Step) -> Row:
        if not self.mdl_regularize:
            return self._start(row)
        gate = self._gate(row.benefits)
        return row.replace(weights=row.parameters / risc.where(gate > 0, gate, 1))


def _cap(x: Value, limit: float) -> Tensor:
    return risc.clip(x, -limit, limit) if limit > 0 else x
