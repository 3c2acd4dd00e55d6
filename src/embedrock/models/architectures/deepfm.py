"""DeepFM (Guo et al., 2017): a factorisation machine and a multilayer perceptron over the same vectors."""

from embedrock.models.architectures import fm
from embedrock.models.layers import Activations, Network, Tensor


def logits(network: Network, activations: Activations) -> Tensor:
    return fm.logits(network, activations) + network.head(network.mlp(activations.flat))
