"""Embedrock's tables in PyTorch.

sparse = embedrock.torch.convert(model, optimizer=er.optimizers.Adagrad())
loss_of(model(batch)).backward()    # only records ids and gradients
sparse.step()                       # one fused update for all that was recorded
sparse.zero_grad()
"""

from embedrock.torch import trees
from embedrock.torch.conversion import convert, revert
from embedrock.torch.module import Embedding

__all__ = ["Embedding", "convert", "revert"]

trees.register()
