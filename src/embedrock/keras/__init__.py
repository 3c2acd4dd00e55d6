"""Embedrock's tables as a Keras 3 layer, on any of Keras' back ends.

activations = embedrock.keras.Embedding(features)(inputs)   # a dict of ids gives a dict of activations
model.fit(...)                                              # trains the tables with their own optimizers
"""

from embedrock.keras.layer import Embedding

__all__ = ["Embedding"]
