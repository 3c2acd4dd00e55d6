"""The trainer's own rule, which keeps a moving average of each row without touching the others."""

import math
from dataclasses import dataclass

from embedrock import risc
from embedrock.optimizers.adam import bias_factor
from embedrock.optimizers.base import Optimizer, Row, Slot, Step
from embedrock.risc import Value
from embedrock.risc.graph import Tensor

_BETA_2 = 0.999


@dataclass(frozen=True, kw_only=True)
class AveragedAdam(Optimizer):
    """Adam without momentum. It needs a `prior_factor`, whose slot says when a row was last touched.

    At step k, the new weights get the share `2 / (min(k, span) + 1)` of the average. The slot `lags` is the average
    minus the weights, as of the row's last update. Between updates the weights are constant, so the lag only decays.

    The prior grows to its full strength over `warm_up` steps. From the start, it would hold at zero the vectors of
    columns that predict nothing on their own.
    """

    epsilon: float
    span: float
    warm_up: float
    start: int = 0  # the step count of the model that is continued, from which a new average starts

    def slots(self) -> dict[str, Slot]:
        return {"velocities": Slot(), "lags": Slot()}

    def update(self, row: Row, gradient: Value, step: Step) -> Row:
        velocities = _BETA_2 * row.velocities + (1 - _BETA_2) * gradient**2
        rate = step.learning_rate * risc.sqrt(bias_factor(_BETA_2, step))
        delta = rate * gradient / risc.sqrt(velocities + self.epsilon**2)
        lags = self._lags(row, step) + self.fading(step.count - self.start - 1, step.count - self.start) * delta
        return row.replace(parameters=row.parameters - delta, velocities=velocities, lags=lags)

    def shift(self, row: Row, step: Step) -> Row:
        """Move a row to its average if the rate is 1, and back if it is -1."""
        return row.replace(parameters=row.parameters + step.learning_rate * self._lags(row, step))

    def fading(self, start: Tensor, stop: Tensor) -> Tensor:
        """Compute the share that the average after step `start` has in the one after step `stop`."""
        first, last = risc.minimum(start, self.span), risc.minimum(stop, self.span)
        steady = risc.exp((stop - last - (start - first)) * math.log1p(-2 / (self.span + 1)))
        return first * (first + 1) / (last * (last + 1)) * steady

    def _prior(self, step: Step) -> Tensor:
        return self.prior_factor * risc.minimum(risc.square(step.count / self.warm_up), 1.0)

    def _lags(self, row: Row, step: Step) -> Tensor:
        return self.fading(risc.maximum(row.last_step - self.start, 0.0), step.count - self.start) * row.lags
