"""Logistic regression (McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013)."""

from embedrock import risc
from embedrock.models.layers import ModelInputs, Network, Tensor


def logits(network: Network, inputs: ModelInputs) -> Tensor:
    return risc.sum(inputs.weights, axis=1)
