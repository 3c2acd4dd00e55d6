"""Traces an optimizer into the rules that a back end runs."""

import keyword
from collections.abc import Callable, Mapping

import numpy as np

from embedrock import risc
from embedrock.backends.rule import Rule, RuleInputs
from embedrock.dtypes import DType, float32
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import LAST_STEP, Optimizer, Row, Slot, Step
from embedrock.optimizers.rounding import round_stochastically
from embedrock.risc import Value
from embedrock.risc.graph import Tensor, as_value

_FROZEN = Optimizer()


class Rules:
    """All that an engine needs of one table's optimizer. Without one, the table has no slots and no update."""

    def __init__(self, optimizer: Optimizer | None, dim: int) -> None:
        self._optimizer = optimizer or _FROZEN
        self._slots = _slots_of(self._optimizer)
        self.widths = {"parameters": dim} | {name: slot.width or dim for name, slot in self._slots.items()}
        """The width of each of the table's arrays, in order."""
        self.counts_every_call = self._optimizer._counts_every_call
        self.divides_by_learning_rate = self._optimizer._divides_by_learning_rate
        self.initial_value = self._optimizer._initial_value

    def steps_shown(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Return the latest step that these slots record, or 0 if they record none."""
        last = arrays[LAST_STEP] if self._optimizer.prior_factor and LAST_STEP in arrays else np.zeros(0)
        return max(self._optimizer._steps_shown(arrays), int(last.max(initial=0, where=last < 2**62)))

    def update(self, dtype: DType = float32, first_row: int = 0) -> Rule | None:
        """Trace the update, for parameters stored as `dtype` in a shard that begins at `first_row`."""

        def new_row(inputs: RuleInputs[Value]) -> Row:
            row = self._optimizer._apply(self._row(inputs), inputs.gradient, Step(inputs.learning_rate, inputs.count))
            if dtype == float32:
                return row
            exact = _checked("parameters", row.parameters, self.widths["parameters"])
            return row.replace(parameters=round_stochastically(exact, dtype, inputs, first_row))

        return None if self._optimizer is _FROZEN else self._trace(new_row, self._optimizer._updates_every_row)

    def start(self, parameters: Callable[[RuleInputs[Value]], Tensor]) -> Rule:
        """Trace the rule that initialises a row, given the function that draws its parameters."""
        return self._trace(lambda inputs: self._optimizer._start(self._filled(parameters(inputs))))

    def resume(self) -> Rule:
        """Trace the rule that resets a row's slots, so that the next update continues from its parameters."""

        def new_row(inputs: RuleInputs[Value]) -> Row:
            return self._optimizer._resume(self._filled(inputs.arrays[0]), Step(inputs.learning_rate, inputs.count))

        return self._trace(new_row)

    def change(self, function: Callable[[Row, Step], Row]) -> Rule:
        """Trace a rule that takes no gradient."""
        return self._trace(lambda inputs: function(self._row(inputs), Step(inputs.learning_rate, inputs.count)))

    def _row(self, inputs: RuleInputs[Value]) -> Row:
        return Row(**dict(zip(self.widths, inputs.arrays, strict=True)))

    def _filled(self, parameters: Tensor) -> Row:
        fills = {name: as_value(float32.type(slot.fill)) for name, slot in self._slots.items()}
        return Row(parameters=parameters, **fills)

    def _trace(self, new_row: Callable[[RuleInputs[Value]], Row], every_row: bool = False) -> Rule:
        def outputs(inputs: RuleInputs[Value]) -> list[Tensor]:
            row = new_row(inputs)
            return [_checked(name, getattr(row, name), width) for name, width in self.widths.items()]

        try:
            return Rule.trace(outputs, list(self.widths.values()), every_row=every_row)
        except Exception as error:
            message = f"{type(self._optimizer).__name__}.update cannot be compiled. {error}"
            if not isinstance(error, InvalidArgumentError | AttributeError):  # these already say what to do
                message += ". A rule works on traced values: use Python's operators and er.risc, not NumPy or math."
            raise InvalidArgumentError(message) from error


def check_dim(optimizer: Optimizer | None, dim: int) -> None:
    (optimizer or _FROZEN)._check_dim(dim)


def _slots_of(optimizer: Optimizer) -> dict[str, Slot]:
    owner = type(optimizer).__name__
    try:
        slots = optimizer.slots()
    except TypeError as error:
        raise InvalidArgumentError(
            f'{owner}.slots must be a method that returns {{"name": Slot(fill=0.0)}}: {error}'
        ) from error
    if not isinstance(slots, Mapping) or not all(isinstance(slot, Slot) for slot in slots.values()):
        raise InvalidArgumentError(f"{owner}.slots() must return a dict of names to Slot(...), but gave {slots!r}.")
    for name in slots:
        if not str(name).isidentifier() or keyword.iskeyword(name) or name in ("parameters", "replace", "self"):
            raise InvalidArgumentError(f"{owner} cannot have a slot named {name!r}: it must work as `row.<name>`.")
    if optimizer.prior_factor and LAST_STEP in slots:
        raise InvalidArgumentError(f"{owner} cannot have a slot named {LAST_STEP!r}: prior_factor keeps its own there.")
    return {**slots, LAST_STEP: Slot(width=1)} if optimizer.prior_factor else dict(slots)


def _checked(name: str, new: Tensor, width: int) -> Tensor:
    """Check the shape of a rule's result. A constant may fill a row, but a computed scalar is likely a mistake."""
    new = as_value(risc.astype(new, float32))
    is_constant = new.op is not None and not new.operands
    if new.shape != (width,) and not (new.size == 1 and (width == 1 or is_constant)):
        widen = "Use er.risc.broadcast_to, or declare a slot of one value a row with Slot(width=1)."
        mend = "Reduce it, as with er.risc.mean." if width == 1 else widen
        raise InvalidArgumentError(f"The new {name} has shape {list(new.shape)}, but must have shape [{width}]. {mend}")
    return new
