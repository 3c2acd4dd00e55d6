"""Training through the module is training with torch's own EmbeddingBag."""

import copy

import pytest
import torch
from torch import nn
from torch_models import OPTIMIZERS
from torch_modules import SPARSE_ADAM, bags

import embedrock as er
import embedrock.torch


class Twins:
    """Two features on one table and a third on another, in torch and converted from it."""

    def __init__(self, optimizer="SGD", sparse=True):
        torch.manual_seed(0)
        ours, theirs = OPTIMIZERS[optimizer]
        items, tags = (
            nn.EmbeddingBag(rows, dim, mode=mode, sparse=sparse, include_last_offset=True)
            for rows, dim, mode in [(30, 5, "mean"), (9, 3, "sum")]
        )
        self.bags = nn.ModuleDict({"history": items, "tags": tags, "target": items})
        self.tables = embedrock.torch.Embedding.from_modules(self.bags, optimizer=ours)
        self.their_top = nn.Sequential(nn.Linear(13, 4), nn.Tanh())
        self.our_top = copy.deepcopy(self.their_top)
        self.their_sparse, self.our_sparse = theirs(list(self.bags.parameters())), self.tables.optimizer()
        self.optimizers = [self.their_sparse, self.our_sparse]
        self.optimizers += [torch.optim.SGD(top.parameters(), 0.1) for top in (self.their_top, self.our_top)]

    def backward(self, used=("history", "tags", "target"), whole=False):
        lengths = {name: torch.randint(4, (6,)).tolist() for name in self.bags}
        batch = {
            name: bags(*(torch.randint(bag.num_embeddings, (n,)).tolist() for n in lengths[name]))
            for name, bag in self.bags.items()
        }
        theirs = {name: self.bags[name](x.values, x.offsets) for name, x in batch.items()}
        ours = self.tables(batch)

        def joined(features):
            return torch.cat([x if name in used else x.detach() for name, x in features.items()], 1)

        their_loss = self.their_top(joined(theirs)).square().sum()
        our_loss = self.our_top(ours.array if whole else joined(ours)).square().sum()
        torch.testing.assert_close(our_loss, their_loss)
        (their_loss + our_loss).backward()

    def step_and_compare(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name in ("history", "tags"):
            torch.testing.assert_close(self.tables.retrieve(name)["parameters"], self.bags[name].weight.detach())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("whole", [True, False])
def test_every_step_matches(optimizer, whole):
    twins = Twins(optimizer)
    for step in range(8):
        for _ in range(1 + step % 3):
            twins.backward(whole=whole)
        twins.step_and_compare()


def test_rows_of_a_feature_that_the_loss_ignores_are_not_touched():
    twins = Twins("SparseAdam")
    for used in [("history", "tags", "target"), ("target", "tags"), ("tags",), ("history",)] * 2:
        twins.backward(used)
        twins.step_and_compare()


def test_a_scheduler_sets_the_rate_of_each_table():
    twins = Twins()
    twins.their_sparse.param_groups[0]["params"].pop()
    twins.their_sparse.add_param_group({"params": twins.bags["tags"].weight})
    rules = [lambda step: 0.5**step, lambda step: 1 + step]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, rules) for o in (twins.their_sparse, twins.our_sparse)]
    assert [group["name"] for group in twins.our_sparse.param_groups] == ["history", "tags"]
    for _ in range(4):
        twins.backward()
        twins.step_and_compare()
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_shares_its_norm_with_the_dense_parameters(order, foreach):
    twins = Twins("Adagrad", sparse=False)
    for whole in (True, False):
        twins.backward(whole=whole)
        twins.backward(whole=whole)
        theirs, ours = (
            nn.utils.clip_grad_norm_(nn.ModuleList(parts).parameters(), 0.1, order, foreach=foreach)
            for parts in [(twins.bags, twins.their_top), (twins.tables, twins.our_top)]
        )
        assert theirs > 0.1
        torch.testing.assert_close(ours, theirs)
        twins.backward(whole=whole)  # this one is not scaled
        twins.step_and_compare()


def test_gradients_can_be_measured_and_scaled_by_hand():
    twins = Twins(sparse=False)
    twins.backward()
    squares = []
    for module in (twins.bags, twins.tables):
        for parameter in module.parameters():
            parameter.grad /= 4
            parameter.grad.data.mul_(3)
        squares.append(sum(parameter.grad.detach().norm(2) ** 2 for parameter in module.parameters()))
    torch.testing.assert_close(*squares)
    twins.step_and_compare()


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("step_between", [False, True])
def test_weights_get_the_gradient_of_the_combiners_formula(combiner, packed, step_between):
    torch.manual_seed(0)
    table = er.TableConfig("t", vocabulary_size=8, dim=3, combiner=combiner, optimizer=er.optimizers.SGD())
    tables = embedrock.torch.Embedding({name: er.FeatureConfig(table, invalid_ids="drop") for name in "ab"})
    sparse = tables.optimizer()
    lists = [[1, -1, 2], [], [3, 3], [4], [0, 7], [5, 6, 2]]
    weights = torch.rand(11).add(0.5).index_fill(0, torch.tensor([6, 7]), 0).requires_grad_()
    flat, gradient = bags(*lists), torch.randn(3, 6)
    batch = {"a": bags(*lists[:3], weights=weights[:5]), "b": bags(*lists[3:], weights=weights[5:])}
    found = tables(er.Batch(["a", "b"], flat.values, flat.offsets, weights) if packed else batch).array

    rows, expected = tables.retrieve("t")["parameters"], []
    for bag, own in zip(lists, weights.split(list(map(len, lists))), strict=True):
        own, bag = own[[i for i, id in enumerate(bag) if id >= 0]], [id for id in bag if id >= 0]
        divisor = {"sum": 1, "mean": own.sum(), "sqrtn": own.norm()}[combiner]
        expected.append(own @ rows[bag] / divisor if divisor else torch.zeros(3))
    expected = torch.cat([torch.stack(expected[:3]), torch.stack(expected[3:])], 1)
    torch.testing.assert_close(found, expected)
    if step_between:  # the gradient is that of the rows which the forward read
        sparse.step(lambda: tables({"a": torch.arange(8)}).array.sum().mul(100).backward())
        sparse.zero_grad()
    torch.testing.assert_close(*(torch.autograd.grad(x, weights, gradient) for x in (found, expected)))
    assert tables.handle.grad is None, "asking for the weights' gradient alone must record nothing"
    assert tables.dropped_ids == {"a": 1, "b": 0}


def test_an_nn_embedding_converts_and_stays_frozen_if_it_was():
    modules = {"a": nn.Embedding(5, 3).half(), "b": nn.Embedding.from_pretrained(torch.randn(4, 2))}
    tables = embedrock.torch.Embedding.from_modules(modules, optimizer=SPARSE_ADAM)
    ids = torch.tensor([3, 0, 3])
    for name, found in tables({"a": ids, "b": ids}).items():
        assert torch.equal(found, modules[name](ids).float())
    assert [feature.table.optimizer for feature in tables.features.values()] == [SPARSE_ADAM, None]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_padding_gives_torchs_activations_and_rows_also_after_a_checkpoint(mode, tmp_path):
    bag = nn.EmbeddingBag.from_pretrained(torch.randn(5, 3), False, mode=mode, padding_idx=2, include_last_offset=True)
    embedrock.torch.Embedding.from_modules({"x": bag}, optimizer=OPTIMIZERS["SGD"][0]).save(tmp_path)
    tables, x = embedrock.torch.Embedding.restore(tmp_path), bags([2, 1, 4], [2], [])
    optimizers = tables.optimizer(), OPTIMIZERS["SGD"][1](bag.parameters())
    ours, theirs = tables({"x": x})["x"], bag(x.values, x.offsets)
    torch.testing.assert_close(ours, theirs)
    (ours.exp() + theirs.exp()).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(tables.retrieve("x")["parameters"], bag.weight.detach())


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Embedding.from_pretrained(torch.ones(5, 3), padding_idx=0), "not zeros for padding_idx=0"),
        (nn.Embedding(5, 3, max_norm=1.0), "max_norm"),
        (nn.Embedding(5, 3, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.EmbeddingBag(5, 3, mode="max"), "mode"),
        (nn.Linear(5, 3), "nn.EmbeddingBag"),
    ],
)
def test_a_module_that_would_behave_differently_is_refused(module, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        embedrock.torch.Embedding.from_modules({"x": module}, optimizer=None)
