"""DLRM (Naumov et al., 2019): a perceptron over the dot products of all pairs of vectors, and one dense vector.

The paper makes the dense vector from raw numbers. Here numbers are bucketed like any other column, so it is a
projection of all the vectors.
"""

import numpy as np

from embedrock import risc
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    batch, features, dim = inputs.vectors.shape
    dense = risc.relu(network.linear("bottom", inputs.flat, dim))
    vectors = risc.concatenate([risc.expand_dims(dense, 1), inputs.vectors], axis=1)
    products = risc.reshape(vectors @ vectors.mT, (batch, -1))
    pairs = np.flatnonzero(np.tri(features + 1, k=-1))
    return network.head(network.mlp(risc.concatenate([dense, risc.take(products, pairs, axis=1)], axis=1)))
