"""Embedrock's tables as a PyTorch module.

tables = embedrock.torch.Embedding(features)
sparse = tables.optimizer()
loss_of(tables(batch).array).backward()     # only records ids and gradients
sparse.step()                               # one fused update for all that was recorded
sparse.zero_grad()
"""

from embedrock.torch.module import Embedding

__all__ = ["Embedding"]
