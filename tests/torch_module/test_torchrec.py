"""TorchRec's own collections, converted. `make test-torchrec` installs it."""

import copy

import pytest
import torch
from torch import nn
from torch_models import Twins, assert_same_weights

import embedrock.torch

torchrec = pytest.importorskip("torchrec")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:embedrock")


class Net(nn.Module):
    def __init__(self, weighted=False, second_keys=("c",)):
        super().__init__()
        pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
        tables = [
            torchrec.EmbeddingBagConfig(9, 4, "first", feature_names=["b", "a"], pooling=pooling),
            torchrec.EmbeddingBagConfig(9, 3, "second", feature_names=list(second_keys)),
        ]
        self.bags, self.importance = torchrec.EmbeddingBagCollection(tables, weighted), nn.Parameter(torch.rand(9))

    def forward(self, keys, values, lengths):
        found = self.bags(torchrec.KeyedJaggedTensor(keys, values, self.importance[values], lengths))
        return torch.cat([found.values(), found[found.keys()[0]]], 1).sin()


def batch(seed, keys="cab"):
    torch.manual_seed(seed)
    lengths = torch.randint(4, (5 * len(keys),), dtype=torch.int32)
    return list(keys), torch.randint(9, (lengths.sum(),)), lengths


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("second_keys", ["c", "ca"])
@pytest.mark.parametrize("keys", ["cab", "xcayb"])
def test_every_step_matches(weighted, second_keys, keys):
    twins = Twins(Net(weighted, second_keys), "Adagrad")
    assert isinstance(twins.ours.bags, torchrec.EmbeddingBagCollection)
    assert len(twins.sparse.param_groups) == 2
    for seed in range(3):
        twins.step(batch(seed, keys))


def test_a_table_of_a_collection_can_be_frozen():
    twins = Twins(Net(), "Adagrad")
    for change in (
        lambda bag: bag.weight.requires_grad_(False),
        lambda bag: bag.requires_grad_(False),
        nn.Module.requires_grad_,
    ):
        for model in twins.models:
            change(model.bags.embedding_bags["first"])
        twins.step(batch(0))


def test_a_missing_key_raises():
    with pytest.raises(KeyError, match="'c'"):
        Twins(Net()).ours(*batch(0, "ab"))


def test_keys_may_differ_in_batch_size():
    twins = Twins(Net())
    features = torchrec.KeyedJaggedTensor(
        list("abc"),
        torch.arange(4),
        lengths=torch.ones(4, dtype=torch.int64),
        stride_per_key_per_rank=[[1], [2], [1]],
        inverse_indices=(list("abc"), torch.tensor([[0, 0], [1, 0], [0, 0]])),
    )
    twins.models = [lambda x, model=model: model.bags(x).values() for model in twins.models]
    twins.step([features])


def test_it_is_saved_copied_and_reverted():
    twins = Twins(Net(), "Adagrad")
    twins.step(batch(0))
    twins.replace_ours(*copy.deepcopy((twins.ours, twins.sparse)))
    twins.ours.load_state_dict(copy.deepcopy(twins.ours.state_dict()))
    twins.step(batch(1))
    native = embedrock.torch.revert(twins.ours)
    assert repr(native) == repr(twins.theirs)
    assert_same_weights(twins.theirs, native)


@pytest.mark.parametrize(("weighted", "keys"), [(False, "cab"), (False, "xcab"), (True, "cab")])
def test_it_compiles_whole(weighted, keys):
    torch._dynamo.reset()
    twins = Twins(Net(weighted), "Adagrad")
    bags = [twins.theirs.bags, torch.compile(twins.ours.bags, fullgraph=True, backend="aot_eager")]
    twins.models = [lambda x, own=own: own(x).values() for own in bags]
    for seed in range(3):
        names, values, lengths = batch(seed, keys)
        twins.step([torchrec.KeyedJaggedTensor(names, values, torch.rand(len(values)), lengths)])
