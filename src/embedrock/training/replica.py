"""The dense step on several ranks, which each hold a copy of the dense variables."""

import numpy as np

from embedrock.backends.protocol import split
from embedrock.exchange import Exchange, add_over_ranks
from embedrock.models.dense import DenseVariables
from embedrock.models.functions import Pace
from embedrock.models.parts import Inputs
from embedrock.risc.trees import flatten


def step_together(
    dense: DenseVariables, exchange: Exchange, x: list[np.ndarray], inputs: Inputs, pace: Pace
) -> tuple[float, list[np.ndarray]]:
    """Do `DenseVariables.step` on activations `x`, with the loss and the gradients summed over the ranks."""
    statistics, parameters = dense.groups["statistics"], dense.groups["parameters"]
    share = len(x[0]) / inputs.whole_size  # this rank's weight in batch norm's statistics
    if share:
        key = np.int64(pace.number * exchange.size + exchange.rank)  # each rank drops other units
        given = dense.groups, x, inputs.extras, inputs.targets, key
        loss, statistics, gradients, gradient = dense.compiled(dense.functions.differentiate, *given)(*given)
    else:
        loss, gradients, gradient = (
            0,
            {name: np.zeros_like(array) for name, array in parameters.items()},
            [*map(np.zeros_like, x)],
        )
    weighted = {name: statistics[name] * np.float32(share) for name in dense.groups["statistics"]}
    terms, tree = flatten((np.float32(loss), weighted, {name: gradients[name] for name in parameters}))
    sums = split(add_over_ranks(exchange, np.concatenate(terms, axis=None)), [term.size for term in terms])
    loss, *totals = tree.fill(flat.reshape(term.shape) for flat, term in zip(sums, terms, strict=True))
    update = *totals, pace
    dense.update(dense.compiled(dense.functions.update, dense.groups, *update), flatten(update)[0])
    return float(loss), gradient
