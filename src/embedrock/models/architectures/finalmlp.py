"""FinalMLP (Mao et al., 2023): two perceptrons, each behind a gate of its own, joined by a bilinear form.

The paper computes one gate from the user's columns and one from the item's. Here nothing says which those are, so each
gate sees all the vectors.
"""

from embedrock import risc
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    def stream(name: str) -> Tensor:
        context = risc.relu(network.linear(f"{name}context", inputs.flat, network.settings.dim))
        gate = 2 * risc.sigmoid(network.linear(f"{name}gate", context, inputs.flat.shape[1]))
        return network.mlp(gate * inputs.flat, name)

    left, right = stream("left/"), stream("right/")
    # The bias of this layer is the linear term of the right stream.
    return network.head(left) + risc.sum(network.linear("fusion", left, right.shape[1]) * right, axis=1)
