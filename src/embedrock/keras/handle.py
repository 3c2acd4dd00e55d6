"""Carries gradients from Keras' backward passes to the moment at which its optimizer steps.

The layer has one trainable vector, its *handle*, which is always zeros. A backward pass keeps the ids and gradients on
the host, and gives the handle a gradient that is a *ticket*: a tiny one-hot vector whose index names that pass. Keras'
optimizer assigns the sum of the tickets to the handle, and that is when the tables step. So a step applies just the
passes that the optimizer was given, each scaled as its ticket was.
"""

import inspect
import warnings
from typing import Any

import keras
import numpy as np

from embedrock.binding.callbacks import CallbackRecorder
from embedrock.binding.recorder import Record
from embedrock.dtypes import float32
from embedrock.errors import InvalidArgumentError

PLACES = 512
_UNIT = 2.0**-40  # too small to count in a norm of all gradients
_LARGEST_FACTOR = 1024  # a ticket that is normalised, or has noise added, grows far more
_HOW_TO_STEP = "Only a Keras optimizer can step them: use model.fit, or pass their layer's weights to optimizer.apply."
_ONLY_SCALE = "It may be summed and scaled. Leave `handle` out of anything else, such as normalising, noise or a cast."


class Tickets:
    """The backward passes that wait for a step. Its methods run on the host."""

    def __init__(self, recorder: CallbackRecorder) -> None:
        self._recorder, self._records = recorder, dict[int, Record]()
        self.next = 0
        """The place of the next ticket. It is saved, since the optimizer saves the tickets that it has accumulated."""

    def check(self, handle: np.ndarray) -> None:
        if handle.any():
            raise InvalidArgumentError(
                f"The tables are not training: something else has changed their weight. {_HOW_TO_STEP}"
            )

    def keep(self, record: Record) -> np.ndarray:
        if len(self._records) == PLACES:
            self._records.clear()
            raise InvalidArgumentError(f"{PLACES} gradients have reached the tables without a step. {_HOW_TO_STEP}")
        place, self.next = self.next, (self.next + 1) % PLACES
        self._records[place] = record
        ticket = np.zeros(PLACES + 1, float32)
        ticket[place] = _UNIT
        matrices = [x.reshape(1, -1) for x in record.gradients.values()]
        if not self._recorder.engine.state.backend.all_finite(matrices):
            ticket[PLACES] = np.nan  # so that loss scaling skips the whole step
        return ticket

    def step(self, arrays: list[np.ndarray], _: Any) -> None:
        tickets, divisor, accumulates, *rate = arrays
        places = np.flatnonzero(tickets[:PLACES]).tolist()
        if not places:
            if self._records and not accumulates:
                warnings.warn(
                    f"The tables did not train: their weight's gradient was zeroed. {_ONLY_SCALE}", stacklevel=1
                )
            return
        records, self._records = self._records, {}
        factors = {place: float(tickets[place]) / _UNIT / float(divisor) for place in places}
        if any(abs(factor) > _LARGEST_FACTOR for factor in factors.values()):
            raise InvalidArgumentError(
                f"The tables cannot follow what was done to their weight's gradient. {_ONLY_SCALE}"
            )
        kept = [place for place in records if place in factors]
        if len(kept) < len(places):
            warnings.warn(
                "The tables no longer have some of the gradients that this step was given, as after loading a model "
                "that was accumulating. The others stand in for them.",
                stacklevel=1,
            )
        given = [records[place]._replace(factor=factors[place] * len(places) / len(kept)) for place in kept]
        self._recorder.step(given, self._recorder.engine.state.rates.resolve(rate))


class Handle(keras.Variable):  # type: ignore[misc]
    def __init__(self, host: Any, tickets: Tickets, takes_rate: bool) -> None:
        super().__init__("zeros", (PLACES + 1,), "float32", autocast=False, name="handle")
        self.overwrite_with_gradient = True
        self._host, self._tickets, self._takes_rate = host, tickets, takes_rate

    def assign(self, value: Any) -> Any:
        if not (optimizers := _running_optimizers()):
            return super().assign(keras.ops.zeros_like(value))
        rate = [optimizers[0].learning_rate] if self._takes_rate else []
        given = value, _divisor(optimizers), float(bool(optimizers[0].gradient_accumulation_steps)), *rate
        tensors = [keras.ops.convert_to_tensor(x, "float32") for x in given]
        self._host.call(self._tickets.step, [], tensors)
        return value


def _running_optimizers() -> list[Any]:
    """Find the optimizers that are assigning to the handle, innermost first. Keras shows them only on the stack."""
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_code.co_name in ("apply", "stateless_apply") and frame.f_locals.get("self")
        if isinstance(caller, keras.Optimizer) and caller not in found:
            found.append(caller)
    return found


def _divisor(optimizers: list[Any]) -> Any:
    """Return what the optimizers divide other gradients by, or refuse what they do that the tables cannot follow."""
    inner, outer = optimizers[0], optimizers[-1]
    steps, is_dynamic = inner.gradient_accumulation_steps or 1, isinstance(outer, keras.optimizers.LossScaleOptimizer)
    usual = keras.optimizers.LossScaleOptimizer if is_dynamic else keras.Optimizer
    if type(outer).scale_loss is not usual.scale_loss or len(optimizers) > 1 + is_dynamic:
        raise InvalidArgumentError(
            f"The tables cannot undo what {type(outer).__name__} does to the loss or the gradients."
        )
    if is_dynamic and steps > 1:
        raise InvalidArgumentError(
            "The tables cannot undo a loss scale that changes while gradients are accumulated. Use a fixed "
            "loss_scale_factor with auto_scale_loss=False, or leave out gradient_accumulation_steps."
        )
    if inner.global_clipnorm:
        raise InvalidArgumentError(
            "global_clipnorm would leave the tables out of its norm. Use clipnorm, and clipvalue in their optimizer."
        )
    if inner.use_ema:
        raise InvalidArgumentError("use_ema would average the dense weights, and not the tables that they go with.")
    return steps * (_present_value(outer.dynamic_scale) if is_dynamic else inner.loss_scale_factor or 1.0)


def _present_value(variable: Any) -> Any:
    """Read a variable of an outer optimizer. On JAX, its value is in a `StatelessScope` outside the current one."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        pass
    while scope := scope.original_scope:
        if (value := scope.get_current_value(variable)) is not None:
            return value
    return variable.value
