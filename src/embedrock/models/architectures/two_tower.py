"""Two towers (Yi et al., 2019): an item's score for a query is the dot product of their vectors."""

import numpy as np

from embedrock import risc
from embedrock.models.layers import History, ModelInputs, Network, Tensor

_FIRST_DECAY = 0.8  # from one item of a history to the one before it
_HISTORY_SCALE = 4  # a mean is shorter than the vectors in it
_GAIN = 8  # speeds up the weights of positions, which would take many epochs to move at the dense layers' rate


def query(network: Network, inputs: ModelInputs) -> Tensor:
    parts = [_pooled(network, f"query/history{i}", history) for i, history in enumerate(inputs.histories)]
    if inputs.features:
        parts.append(inputs.flat)
    x = network.dropout("query/dropout", risc.concatenate(parts, axis=1))
    dim, count = network.settings.dim, x.shape[1] // network.settings.dim
    # The mix starts as a plain sum, so from the first step a history's vectors are pulled towards the next item's.
    out = x @ network.parameter("query/mix", lambda _: np.tile(np.eye(dim), (count, 1)))
    if network.settings.layers:
        out += network.linear("query/out", network.mlp(x, "query/"), dim)
    return out + network.parameter("query/bias", lambda _: np.zeros(dim))


def item(network: Network, inputs: ModelInputs) -> Tensor:
    return risc.sum(inputs.vectors, axis=1) if inputs.features > 1 else inputs.flat


def _pooled(network: Network, name: str, history: History) -> Tensor:
    """Average a history, with a learned weight for each place."""
    places = np.arange(history.present.shape[1])
    weights = risc.exp(_GAIN * network.parameter(name, lambda _: places * np.log(_FIRST_DECAY) / _GAIN))
    weights = weights * history.present
    weights = weights / (risc.sum(weights, axis=1, keepdims=True) + 1e-6) * _HISTORY_SCALE
    return risc.sum(weights[:, :, None] * history.vectors, axis=1)
