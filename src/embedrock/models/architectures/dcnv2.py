"""DCN-v2 (Wang et al., 2021), in its parallel form: cross layers beside a perceptron."""

from embedrock import risc
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    x = first = inputs.flat
    for index in range(network.settings.cross_layers):
        x = first * network.linear(f"cross{index}", x, x.shape[1]) + x
    return network.head(risc.concatenate([x, network.mlp(first)], axis=1))
