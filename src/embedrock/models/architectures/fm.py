"""The factorisation machine (Rendle, 2010): linear terms, and the dot product of every pair of vectors."""

from embedrock import risc
from embedrock.models.architectures import lr
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    square_of_sum = risc.sum(risc.square(risc.sum(inputs.vectors, axis=1)), axis=1)
    sum_of_squares = risc.sum(risc.square(inputs.flat), axis=1)
    return lr.logits(network, inputs) + 0.5 * (square_of_sum - sum_of_squares)
