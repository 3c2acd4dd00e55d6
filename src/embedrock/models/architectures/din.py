"""Deep Interest Network (Zhou et al., 2018): the candidate attends over each sequence of its column.

Beyond the paper, attention also sees an item's place and whether it is the candidate itself, and the perceptron also
gets the latest item and the attention's hidden units.
"""

import numpy as np

from embedrock import risc
from embedrock.models.architectures import lr
from embedrock.models.layers import History, ModelInputs, Network, Tensor

_HIDDEN = 16
_GAIN = 8  # scales up the terms for position, matches and products, so that they are learned in few steps


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    interests = [x for i, each in enumerate(inputs.histories) for x in _attend(network, f"attention{i}", inputs, each)]
    return lr.logits(network, inputs) + network.head(network.mlp(risc.concatenate([inputs.flat, *interests], axis=1)))


def _attend(network: Network, name: str, inputs: ModelInputs, history: History) -> list[Tensor]:
    keys, candidate = history.vectors, inputs.vectors[:, history.field][:, None]
    batch, length, _ = keys.shape

    def by_place(what: str, spread: float) -> Tensor:
        return _GAIN * network.parameter(f"{name}/{what}", lambda x: x.normal(0, spread / _GAIN, (length, _HIDDEN)))

    def linear(what: str, x: Tensor, width: int) -> Tensor:
        return network.linear(f"{name}/{what}", x.reshape(-1, x.shape[2]), width).reshape(batch, -1, width)

    hidden = linear("key", keys, _HIDDEN) + linear("candidate", candidate, _HIDDEN) + by_place("places", 0.1)
    products = linear("product", _GAIN * keys * candidate, _HIDDEN)
    hidden += products + history.matches[:, :, None] * by_place("matches", 0)
    hidden = risc.relu(hidden) * history.present[:, :, None]
    weights = linear("weight", hidden, 1) + _GAIN * network.parameter(f"{name}/prior", lambda _: np.zeros((length, 1)))
    return [risc.sum(weights * keys, axis=1), keys[:, 0], risc.sum(hidden, axis=1) * length**-0.5]
