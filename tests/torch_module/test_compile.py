"""Under `torch.compile(fullgraph=True)` the tables train as they do without it."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch_models import Shop, Twins
from torch_modules import SPARSE_ADAM, Model, assert_same_state, bags, batch_of, ids, tables_of, train

import embedrock as er
import embedrock.torch


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch._dynamo.reset()


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def whole(request):
    return lambda function, **options: torch.compile(function, fullgraph=True, backend=request.param, **options)


def flat(size, seed):
    generator = torch.Generator().manual_seed(seed)
    offsets = torch.randint(3, (2 * size + 1,), generator=generator).index_fill(0, torch.tensor(0), 0).cumsum(0)
    return torch.randint(-1, 8, (offsets[-1],), generator=generator), offsets


def ragged(values, offsets, weights=None):
    half = len(offsets) // 2
    cut = offsets[half].item()
    first, second = (None, None) if weights is None else (weights[:cut], weights[cut:])
    return {
        "u": er.Ragged(values[:cut], offsets[: half + 1], first),
        "t": er.Ragged(values[cut:], offsets[half:] - cut, second),
    }


def changed_in_place(found):
    found.array.mul_(3)
    return found["t"]


FORMS = {
    "ids": lambda size, seed, _: batch_of(seed, size),
    "ragged": lambda size, seed, _: ragged(*flat(size, seed)),
    "batch": lambda size, seed, _: er.Batch(["u", "t"], *flat(size, seed)),
    "learned ragged": lambda size, seed, weights: ragged(*flat(size, seed), weights[flat(size, seed)[0]]),
    "learned batch": lambda size, seed, weights: er.Batch(("u", "t"), *flat(size, seed), weights[flat(size, seed)[0]]),
}
USES = {
    "array": lambda found: found.array,
    "one feature": lambda found: found["t"],
    "all features": lambda found: sum(x * (i + 1) for i, x in enumerate(found.values())),
    "in place": changed_in_place,
}


def trained(compile, form="ids", use="array", loss=None):
    tables = tables_of(SPARSE_ADAM, combiner="mean", names="tu", invalid_ids="drop")
    sparse, weights = tables.optimizer(), torch.linspace(1, 2, 8).requires_grad_()
    function = compile(lambda batch: (loss(tables, batch) if loss else USES[use](tables(batch))).sin().sum())
    for seed, size in enumerate([6, 6, 9, 5]):
        for _ in range(1 + seed % 2):
            function(FORMS[form](size, seed, weights)).backward()
        nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
        sparse.step()
        sparse.zero_grad()
    return tables.state_dict(), tables.dropped_ids, weights.grad


@pytest.mark.parametrize(
    ("form", "use"), [*((form, "array") for form in FORMS), *(("learned ragged", use) for use in list(USES)[1:])]
)
def test_training_gives_the_rows_of_eager_steps(whole, form, use):
    torch.testing.assert_close(trained(whole, form, use), trained(lambda f: f, form, use))


def test_equal_lookups_each_count(whole):
    def twice(tables, batch):
        return tables(batch).array + tables(batch).array

    torch.testing.assert_close(trained(whole, loss=twice), trained(lambda f: f, loss=twice))


def test_the_graph_may_break_between_features():
    def broken(tables, batch):
        found = tables(batch)
        torch._dynamo.graph_break()
        first = found["t"]
        torch._dynamo.graph_break()
        return first * found["u"]

    expected = trained(lambda f: f, loss=broken)
    torch.testing.assert_close(trained(torch.compile(backend="aot_eager"), loss=broken), expected)


def test_the_module_alone_can_be_compiled(whole):
    tables = tables_of(names="tu", max_sequence_length=2)
    sparse, found = tables.optimizer(), whole(tables)({"t": bags([1], [2, 3]), "u": bags([], [])})
    assert isinstance(found, er.Activations)
    assert repr(found) == "Activations({'t': [2, 2, 4], 'u': [2, 2, 4]})"
    found["t"][:, 0].sum().backward()
    sparse.step()
    assert tables.retrieve("t")["parameters"][:4, 0].tolist() == [1, 1, 2, 4]
    assert tables.state_dict()["u.step_count"] == 0


def test_ids_can_be_refilled_before_the_backward(whole):
    tables, batch = tables_of(), ids(1, 2)
    sparse, loss = tables.optimizer(), whole(lambda batch: tables(batch).array.sum())(batch)
    batch["t"].fill_(5)
    loss.backward()
    sparse.step()
    assert tables.retrieve("t")["parameters"][:6, 0].tolist() == [1, 1, 2, 4, 5, 6]


def test_copies_share_a_graph_and_keep_their_own_rows():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = Model()
    twin = copy.deepcopy(model)
    train(torch.compile(model, fullgraph=True, backend=backend), [0, 1])
    train(torch.compile(twin, fullgraph=True, backend=backend), [2])
    assert len(graphs) == 1
    assert_same_state(model, train(Model(), [0, 1]), exactly=False)
    assert_same_state(twin, train(Model(), [2]), exactly=False)


def test_freezing_and_evaluation_record_nothing(whole):
    model = Model()
    compiled, sparse = whole(model), model.tables.optimizer()
    with torch.inference_mode():
        assert compiled(batch_of(0)) == pytest.approx(model(batch_of(0)).item())
    model.tables.freeze("t", "u")
    assert_same_state(train(compiled, [0], sparse).tables, Model().tables)
    model.tables.unfreeze("t", "u")
    torch.autograd.grad(compiled(batch_of(5)), model.top.weight)
    assert_same_state(train(compiled, [0], sparse).tables, train(Model(), [0]).tables, exactly=False)


def test_bad_input_raises_our_error(whole):
    with pytest.raises(er.InvalidArgumentError, match="'t' has id 8"):
        whole(tables_of())(ids(8))
    for batch, message in [({"x": torch.tensor([1])}, "'x'"), ({"t": torch.tensor([[1]])}, "Ragged")]:
        with pytest.raises(er.InvalidArgumentError, match=message):
            torch.compile(tables_of(), backend="eager")(batch)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_converted_model_matches_torch(whole, dynamic):
    model = Shop()
    model.tags.requires_grad_(False)
    twins = Twins(model, "SparseAdam")
    twins.models[1] = whole(twins.ours, dynamic=dynamic)
    for seed in range(3):
        twins.step(Shop.batch(seed, size=6 + seed))
    for model in twins.models:
        model.users.weight.requires_grad_(False)
        model.tags.weight.requires_grad_(True)
    twins.step(Shop.batch(0))


def test_a_checkpointed_region_counts_and_records_once(whole):
    def checkpointed(tables, batch):
        return torch.utils.checkpoint.checkpoint(lambda: tables(batch).array.cos(), use_reentrant=False)

    expected = trained(lambda f: f, "batch", loss=lambda tables, batch: tables(batch).array.cos())
    for compile in (whole, lambda f: f):
        torch.testing.assert_close(trained(compile, "batch", loss=checkpointed), expected)


def test_make_fx_follows_the_ids():
    tables = tables_of(None)
    traced = make_fx(lambda x: tables({"t": x})["t"])(torch.tensor([1, 2]))
    assert traced(torch.tensor([6, 7]))[:, 0].tolist() == [7, 8]


def test_the_ops_pass_opcheck():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "embedrock":
                calls[op] = arguments
            return op(*arguments, **options or {})

    calls, tables = {}, tables_of(names="tu", invalid_ids="drop")
    tables.optimizer()
    with Calls():
        tables(FORMS["learned ragged"](4, 0, torch.ones(8, requires_grad=True)))["t"].sum().backward()
    assert {op.name() for op in calls} == {f"embedrock::{n}" for n in ("lookup", "tap", "record", "weight_gradients")}
    for op, arguments in calls.items():
        with warnings.catch_warnings(action="ignore"):
            torch.library.opcheck(op, arguments)
