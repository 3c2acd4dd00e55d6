"""DeepFM (Guo et al., 2017): a factorisation machine and a multilayer perceptron over the same vectors."""

from embedrock.models.architectures import fm
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    return fm.logits(network, inputs) + network.head(network.mlp(inputs.flat))
