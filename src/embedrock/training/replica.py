"""The dense step on several ranks, which each hold a copy of the dense variables."""

import math
from collections.abc import Callable

import numpy as np

from embedrock.backends.protocol import Buffer, split
from embedrock.exchange import Exchange, start_sum
from embedrock.models.dense import DenseVariables
from embedrock.models.functions import Pace
from embedrock.models.parts import Inputs
from embedrock.risc.trees import flatten


def start_step(
    dense: DenseVariables, exchange: Exchange, x: list[Buffer], inputs: Inputs, pace: Pace
) -> tuple[Callable[[], float], list[Buffer]]:
    """Do `DenseVariables.step` on activations `x`, with the loss and the gradients summed over the ranks.

    The sums travel while the caller updates the tables. It then calls the first result, which gives the loss.
    """
    statistics, parameters = dense.groups["statistics"], dense.groups["parameters"]
    share = len(x[0]) / inputs.whole_size  # this rank's weight in batch norm's statistics
    if share:
        key = np.int64(pace.number * exchange.size + exchange.rank)  # each rank drops other units
        given = dense.groups, x, inputs.extras, inputs.targets, key
        program = dense.compiled(dense.functions.differentiate, *given, batch_size=len(x[0]))
        loss, statistics, gradients, gradient = program(*given)
    else:
        loss, gradient = 0, [np.zeros(own.shape, np.float32) for own in x]
        gradients = {name: np.zeros(array.shape, np.float32) for name, array in parameters.items()}
    weighted = {name: statistics[name] * share for name in dense.groups["statistics"]}
    terms, tree = flatten((np.float32(float(loss)), weighted, {name: gradients[name] for name in parameters}))
    total = start_sum(exchange, np.concatenate([*map(dense.on_host, terms)], axis=None))

    def finish() -> float:
        sums = split(total(), [math.prod(term.shape) for term in terms])
        loss, *totals = tree.fill(flat.reshape(term.shape) for flat, term in zip(sums, terms, strict=True))
        update = *totals, pace
        dense.update(dense.compiled(dense.functions.update, dense.groups, *update), flatten(update)[0])
        return float(loss)

    return finish, gradient
