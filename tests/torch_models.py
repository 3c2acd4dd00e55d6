"""Models made of torch's own modules, and a converted twin that must train as they do."""

import copy

import torch
from torch import nn
from torch_modules import SPARSE_ADAM

import embedrock as er
import embedrock.torch

OPTIMIZERS = {
    "SGD": (er.optimizers.SGD(learning_rate=0.1), lambda weights: torch.optim.SGD(weights, 0.1)),
    "Adagrad": (
        er.optimizers.Adagrad(learning_rate=0.1),
        lambda weights: torch.optim.Adagrad(weights, 0.1, initial_accumulator_value=0.1, eps=0),
    ),
    "SparseAdam": (SPARSE_ADAM, lambda weights: torch.optim.SparseAdam(weights, 0.1)),
}


class Shop(nn.Module):
    """It has padding, a weight that modules of two kinds share, several calls of one module, and learned weights."""

    def __init__(self, seed=0, sparse=True):
        super().__init__()
        torch.manual_seed(seed)
        self.users = nn.Embedding(20, 3, sparse=sparse)
        self.items = nn.Embedding(30, 3, padding_idx=0, sparse=sparse)
        self.history = nn.EmbeddingBag(30, 3, mode="mean", padding_idx=0, sparse=sparse)
        self.history.weight = self.items.weight
        self.tags = nn.EmbeddingBag(9, 3, mode="sum", sparse=sparse)
        self.importance, self.top = nn.Parameter(torch.rand(9)), nn.Linear(9, 3)

    def forward(self, users, history, tags, offsets, candidates):
        parts = self.users(users), self.history(history), self.tags(tags, offsets, self.importance[tags])
        query = self.top(torch.cat(parts, 1)) + self.items(history).sum(1)
        return (query @ self.items(candidates).T).tanh()

    @staticmethod
    def batch(seed, size=6):
        generator = torch.Generator().manual_seed(seed)
        users, history, tags, offsets, candidates = (
            torch.randint(bound, shape, generator=generator)
            for bound, shape in [(20, [size]), (30, [size, 4]), (9, [11]), (11, [size]), (30, [5])]
        )
        history[:, 0], offsets[0] = 0, 0
        return users, history, tags, offsets.sort().values, candidates


def assert_same_weights(ours, theirs):
    found = ours.state_dict()
    torch.testing.assert_close({key: found[key] for key in theirs.state_dict()}, dict(theirs.state_dict()))


class Twins:
    """A model, and a converted copy whose dense optimizer is given all parameters."""

    def __init__(self, model, optimizer="SGD"):
        self.theirs, ours = model, copy.deepcopy(model)
        self._tables = list({m.weight: None for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)})
        self.their_sparse = OPTIMIZERS[optimizer][1](self._tables)
        self.replace_ours(ours, embedrock.torch.convert(ours, optimizer=OPTIMIZERS[optimizer][0]))

    def replace_ours(self, model, sparse):
        self.ours, self.sparse, self.models = model, sparse, [self.theirs, model]
        self.make_dense_optimizers()

    def make_dense_optimizers(self):
        theirs = [parameter for parameter in self.theirs.parameters() if parameter not in set(self._tables)]
        self._dense = [torch.optim.SGD([{"params": own}], 0.1) for own in (theirs, self.ours.parameters())]

    def backward(self, arguments):
        results = [model(*arguments) for model in self.models]
        torch.testing.assert_close(*results)
        sum(result.square().sum() for result in results).backward()

    def step(self, arguments=None):
        if arguments is not None:
            self.backward(arguments)
        for optimizer in (*self._dense, self.their_sparse, self.sparse):
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(self.ours, self.theirs)
