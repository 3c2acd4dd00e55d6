"""Logistic regression (McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013)."""

from embedrock import risc
from embedrock.models.layers import Activations, Network, Tensor


def logits(network: Network, activations: Activations) -> Tensor:
    return risc.sum(activations.weights, axis=1)
