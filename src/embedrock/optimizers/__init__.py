"""Sparse optimizers. Each is a value with a rule for one row, which is traced and fused into the update kernel."""

from embedrock.optimizers.adagrad import Adadelta, Adagrad, AdagradMomentum, ProximalAdagrad, RowWiseAdagrad
from embedrock.optimizers.adam import Adam, ProximalYogi
from embedrock.optimizers.base import Optimizer, Row, Slot, Step
from embedrock.optimizers.frequency import FrequencyEstimator
from embedrock.optimizers.ftrl import FTRL
from embedrock.optimizers.mdl import MDLAdagradLight
from embedrock.optimizers.rmsprop import CenteredRMSProp, RMSProp
from embedrock.optimizers.sgd import SGD, Momentum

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
