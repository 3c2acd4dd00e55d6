"""Small torch modules and batches for tests."""

import types

import numpy as np
import torch
from engines import UNIT_SGD, counting_rows

import embedrock as er
import embedrock.torch

SPARSE_ADAM = er.optimizers.Adam(learning_rate=0.1, epsilon=1e-8, bias_correction=True, sum_inside_sqrt=False)


def tables_of(optimizer=UNIT_SGD, *, combiner="sum", names=("t",), seed=None, **options):
    """A feature for each of these tables, of the same name. Without a seed, row i is filled with i + 1."""
    configs = [er.TableConfig(name, vocabulary_size=8, dim=4, combiner=combiner, optimizer=optimizer) for name in names]
    features = {config.name: er.FeatureConfig(config, **options) for config in configs}
    tables = embedrock.torch.Embedding(features, seed=seed or 0)
    for name in names if seed is None else ():
        tables.load(name, {"parameters": torch.from_numpy(counting_rows())})
    return tables


def bags(*lists, weights=None):
    values = torch.tensor([id for bag in lists for id in bag], dtype=torch.int64)
    return er.Ragged(values, torch.tensor(np.cumsum([0, *map(len, lists)])), weights)


def jagged(x, **methods):
    """What the module sees of TorchRec's tensors."""
    methods |= {"values": x.values, "offsets": x.offsets, "weights_or_none": x.weights}
    return types.SimpleNamespace(**{name: lambda value=value: value for name, value in methods.items()})


def ids(*values):
    return {"t": torch.tensor(values)}


def assert_same_state(a, b, exactly=True):
    """`exactly=False` allows for float32 sums in another order."""
    torch.testing.assert_close(a.state_dict(), b.state_dict(), **({"rtol": 0, "atol": 0} if exactly else {}))


class Model(torch.nn.Module):
    """Tables "t" and "u" under a linear layer. Calling it gives a loss."""

    def __init__(self, optimizer=SPARSE_ADAM, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.tables = tables_of(optimizer, names=("t", "u"), seed=seed)
        self.top = torch.nn.Linear(8, 1)

    def forward(self, batch):
        return self.top(self.tables(batch).array).square().mean()


def batch_of(seed, size=8):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randint(8, (size,), generator=generator) for name in "tu"}


def train(model, seeds, sparse=None):
    sparse = sparse or model.tables.optimizer()
    for seed in seeds:
        model(batch_of(seed)).backward()
        sparse.step()
        model.zero_grad()
    return model
