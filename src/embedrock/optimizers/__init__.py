"""Sparse optimizers. Each is a frozen dataclass with an update rule for one row, which is compiled into the kernel."""

from typing import TYPE_CHECKING

from embedrock import lazy
from embedrock.optimizers.base import Optimizer, Row, Slot, Step

if TYPE_CHECKING:
    from embedrock.optimizers.adagrad import Adadelta, Adagrad, AdagradMomentum, ProximalAdagrad, RowWiseAdagrad
    from embedrock.optimizers.adam import Adam, ProximalYogi
    from embedrock.optimizers.frequency import FrequencyEstimator
    from embedrock.optimizers.ftrl import FTRL
    from embedrock.optimizers.mdl import MDLAdagradLight
    from embedrock.optimizers.rmsprop import CenteredRMSProp, RMSProp
    from embedrock.optimizers.sgd import SGD, Momentum
else:  # a program uses one or two, and each class takes two milliseconds to define
    __getattr__, __dir__ = lazy.exports(__name__, "sgd", "adagrad", "adam", "ftrl", "rmsprop", "frequency", "mdl")

__all__ = [
    "FTRL",
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "CenteredRMSProp",
    "FrequencyEstimator",
    "MDLAdagradLight",
    "Momentum",
    "Optimizer",
    "ProximalAdagrad",
    "ProximalYogi",
    "RMSProp",
    "Row",
    "RowWiseAdagrad",
    "Slot",
    "Step",
]
