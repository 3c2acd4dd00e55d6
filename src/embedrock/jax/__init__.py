"""Embedrock's tables in JAX, inside or outside `jit` and `scan`.

tables = embedrock.jax.Embedding(features)
activations = tables.lookup(batch)
tables.apply_gradients(batch, jax.grad(loss_of)(activations))
"""

from embedrock.jax.embedding import Embedding

__all__ = ["Embedding"]
