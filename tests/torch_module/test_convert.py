"""A converted model is called as before, and trains as torch's own modules do."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch_models import OPTIMIZERS, Shop, Twins, assert_same_weights

import embedrock as er
import embedrock.torch
from embedrock.torch import convert, revert

SGD, ADAGRAD = OPTIMIZERS["SGD"][0], OPTIMIZERS["Adagrad"][0]
pytestmark = pytest.mark.filterwarnings("error::UserWarning:embedrock")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_step_matches(optimizer):
    twins = Twins(Shop(), optimizer)
    for seed in range(6):
        twins.step(Shop.batch(seed, size=3 + seed))
    assert all(parameter.grad is None for parameter in twins.ours.parameters())


def test_clipping_and_accumulation_match():
    twins = Twins(Shop(sparse=False), "Adagrad")
    for seed in range(3):
        twins.backward(Shop.batch(seed))
        twins.backward(Shop.batch(seed + 9))
        for part in ("items", ""):
            norms = [nn.utils.clip_grad_norm_(model.get_submodule(part).parameters(), 0.01) for model in twins.models]
            torch.testing.assert_close(*norms)
        twins.step()


class Call(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *arguments):
        return self.module(*arguments).sin()


T = torch.tensor


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_may_have_any_shape(shape, dtype):
    ids = torch.randint(9, shape, dtype=dtype)
    Twins(Call(nn.Embedding(9, 3))).step([ids.mT if len(shape) > 1 else ids])


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding", [None, 0, -1])
@pytest.mark.parametrize(
    ("last", "arguments"),
    [
        (False, [T([[1, 0, 8], [0, 0, 0], [8, 8, 2]])]),
        (True, [T([[1, 0], [8, 3]]).int()]),
        (False, [T([1, 0, 8, 8, 2]), T([0, 2, 2, 4])]),
        (False, [T([1, 0]), T([0, 2, 2]).int()]),
        (True, [T([1, 0, 8, 8, 2]), T([0, 2, 2, 5])]),
        (False, [T([], dtype=torch.int64), T([0, 0])]),
    ],
)
def test_bags_of_every_form(mode, padding, last, arguments):
    bag = nn.EmbeddingBag(9, 3, mode=mode, padding_idx=padding, include_last_offset=last, sparse=True)
    nn.init.normal_(bag.weight)
    twins = Twins(Call(bag), "SparseAdam")
    twins.step(arguments)
    if mode == "sum":
        weights = torch.rand(arguments[0].shape, requires_grad=True)
        found = [torch.autograd.grad(m(*[*arguments, None][:2], weights).sum(), weights) for m in twins.models]
        torch.testing.assert_close(*found)


@pytest.mark.parametrize("row", [0.0, 0.5])
def test_the_padding_row_is_returned_and_never_trained(row):
    module = nn.Embedding(5, 2, padding_idx=1)
    module.weight.data[1] = row
    twins = Twins(Call(module), "Adagrad")
    twins.step([T([[1, 2], [1, 1]])])
    assert twins.ours.module.weight[1].tolist() == [row, row]


@pytest.mark.parametrize(
    "arguments",
    [[T([1, 2])], [T([[1]]), T([0])], [T([[[1]]])], [T([1, 2]), T([0]), T([1.0])], [T([[1]]), None, T([[1.0]])]],
)
def test_a_malformed_call_raises_what_torch_raises(arguments):
    twins, errors = Twins(Call(nn.EmbeddingBag(5, 2))), []
    for model in twins.models:
        with pytest.raises((ValueError, NotImplementedError)) as error:
            model(*arguments)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("id", [-1, 5])
def test_an_id_out_of_range_names_the_module(id):
    with pytest.raises(er.InvalidArgumentError, match=f"'module' has id {id}"):
        Twins(Call(nn.Embedding(5, 2, padding_idx=0))).ours(T([0, id]))


def test_the_result_can_be_changed_in_place_and_share_its_gradient_with_a_parameter():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = nn.Embedding(5, 2), nn.Parameter(torch.ones(1, 3, 2))

        def forward(self, ids):
            x = self.words(ids)
            x += self.positions
            return torch.cat([self.positions, x, self.words(ids)]).square()

    twins = Twins(Positions())
    twins.backward([T([[1, 2, 2]])])
    for model in twins.models:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    twins.step()


def test_freezing_follows_the_weight():
    model = Shop()
    model.users.requires_grad_(False)
    twins = Twins(model, "Adagrad")
    assert "users.accumulators" not in twins.ours.state_dict()
    for freeze in (
        lambda model: None,
        lambda model: model.users.weight.requires_grad_(True),
        lambda model: model.tags.weight.requires_grad_(False),
        lambda model: model.items.requires_grad_(False),
        lambda model: model.requires_grad_(True),
    ):
        for model in twins.models:
            freeze(model)
        twins.step(Shop.batch(0))


@pytest.mark.parametrize("use", ["penalty", "output", "sparse"])
def test_a_gradient_that_reaches_the_weight_directly_is_applied_and_reported(use):
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(5, 2, padding_idx=0)
            self.penalized = list(self.words.parameters())

        def forward(self, ids):
            if use == "sparse":
                return self.words(ids) * nn.functional.embedding(ids + 1, self.words.weight, sparse=True)
            return (
                self.words(ids) @ self.words.weight.T if use == "output" else self.words(ids) + self.penalized[0].norm()
            )

    twins = Twins(Direct(), "Adagrad")
    with pytest.warns(UserWarning, match="weight of 'words' outside its lookups"):
        twins.step([T([1, 1, 3])])


def test_writes_to_the_weight_reach_the_table_and_a_new_weight_is_refused():
    model = Call(nn.Embedding(5, 2))
    sparse = convert(model, optimizer=SGD)
    nn.init.constant_(model.module.weight, 2)
    assert model.module(T(1)).tolist() == [2, 2]
    model.module.weight.data = torch.ones(5, 2)
    model.module(T(1)).sum().backward()
    model.share_memory()
    sparse.step()
    assert model.module.weight[1].tolist() == pytest.approx([0.9, 0.9])
    assert torch.func.functional_call(model.module, {"weight": torch.zeros(5, 2)}, T(1)).tolist() == [0, 0]
    model.module.weight = nn.Parameter(torch.zeros(6, 2))
    with pytest.raises(er.InvalidArgumentError, match="was replaced"):
        model(T(1))
    convert(model, optimizer=SGD).step(lambda: model.module(T(5)).sum().backward())
    assert model.module.weight[5].tolist() == pytest.approx([-0.1, -0.1])
    with pytest.raises(er.InvalidArgumentError, match="later convert"):
        sparse.step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_cast_model_keeps_its_slots_and_trains(dtype):
    model = Call(nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False))
    sparse = convert(model, optimizer=er.optimizers.Adagrad(learning_rate=1.0, initial_accumulator_value=2.0))
    for cast in (torch.float32, dtype):
        found = model.to(cast).module(T([1] if cast == dtype else [1, 2]))
        assert found.dtype == cast
        found.sum().backward()
        sparse.step()
        sparse.zero_grad()
    assert model.state_dict()["module.accumulators"][:, 0].tolist() == [2, 4, 3]
    assert model.module.weight[1, 0].item() == pytest.approx(1 - 3**-0.5 - 0.5, abs=0.01)
    assert revert(model).module.weight.dtype == dtype


def through_a_file(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_from_before_loads_and_starts_the_slots_afresh(assign):
    twins, before = Twins(Shop(), "SparseAdam"), through_a_file(Shop(seed=1).state_dict())
    twins.ours(*Shop.batch(1)).sum().backward()
    twins.sparse.step()
    twins.ours.zero_grad()
    twins.theirs.load_state_dict(before)
    twins.ours.load_state_dict(before, assign=assign)
    twins.make_dense_optimizers()
    twins.step(Shop.batch(0))


def test_the_state_from_after_carries_the_next_step():
    twins, other = Twins(Shop(), "SparseAdam"), Shop(seed=1).requires_grad_(False)
    twins.step(Shop.batch(0))
    sparse = convert(other, optimizer=OPTIMIZERS["SparseAdam"][0])
    other.load_state_dict(through_a_file(twins.ours.state_dict()))
    twins.replace_ours(other.requires_grad_(True), sparse)
    twins.step(Shop.batch(1))


def test_a_state_that_does_not_fit_is_reported_as_torch_does():
    model = Call(nn.Embedding(5, 2))
    convert(model, optimizer=ADAGRAD)
    for state, message in [
        ({}, 'Missing key.*"module.weight"'),
        ({"module.weight": torch.zeros(4, 2)}, "size mismatch"),
        ({"module.weight": torch.zeros(5, 2), "module.momenta": torch.zeros(5, 2)}, 'Unexpected key.*"module.momenta"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_copy_trains_on_its_own(duplicate, with_optimizer):
    twins = Twins(Shop(), "SparseAdam")
    twins.step(Shop.batch(0))
    original, before = twins.ours, copy.deepcopy(twins.ours.state_dict())
    if with_optimizer:
        twins.replace_ours(*duplicate((original, twins.sparse)))
    else:
        twin = duplicate(original)
        with pytest.raises(er.InvalidArgumentError, match="convert"):
            twin(*Shop.batch(0)).sum().backward()
        twin.zero_grad()
        twins.replace_ours(twin, convert(twin, optimizer=OPTIMIZERS["SparseAdam"][0]))
    twins.step(Shop.batch(1))
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)


def test_a_moving_average_follows_the_rows():
    twins = Twins(Shop())
    averages = [torch.optim.swa_utils.AveragedModel(model) for model in twins.models]
    for seed in range(3):
        twins.step(Shop.batch(seed))
        for average, model in zip(averages, twins.models, strict=True):
            average.update_parameters(model)
    with torch.no_grad():
        torch.testing.assert_close(*(average(*Shop.batch(9)) for average in averages))


def test_a_scheduler_sets_each_tables_rate():
    twins = Twins(Shop())
    assert [group["name"] for group in twins.sparse.param_groups] == ["users", "items", "tags"]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (twins.their_sparse, twins.sparse)]
    for seed in range(3):
        twins.step(Shop.batch(seed))
        for scheduler in schedulers:
            scheduler.step()


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


def hooked():
    module = nn.Embedding(5, 2)
    module.weight.register_hook(torch.zeros_like)
    return module


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: nn.Embedding(5, 2, max_norm=1.0), "max_norm=1.0"),
        (lambda: nn.Embedding(5, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.EmbeddingBag(5, 2, mode="max"), "mode='max'"),
        (lambda: nn.Embedding(5, 2).double(), "float64"),
        (lambda: nn.Embedding(5, 2, device="meta"), "meta"),
        (lambda: nn.Embedding(0, 2), "empty"),
        (lambda: Scaled(5, 2), "is a Scaled"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(5, 2)), "Parametrized"),
        (lambda: nn.utils.spectral_norm(nn.Embedding(5, 2)), "is a Tensor"),
        (hooked, "hook"),
    ],
)
@pytest.mark.parametrize("alone", [False, True])
def test_a_module_that_cannot_be_fused_is_left_and_named(make, why, alone):
    model = nn.ModuleDict({"odd": make()} | ({} if alone else {"plain": nn.Embedding(5, 2)}))
    kind = type(model.odd)
    with pytest.warns(UserWarning, match=f"'odd' is left as it is.*{why}") as seen:
        sparse = convert(model, optimizer=SGD)
    assert (type(model.odd), seen[0].filename) == (kind, __file__)
    assert [group["name"] for group in sparse.param_groups if "name" in group] == ([] if alone else ["plain"])
    sparse.step()


@pytest.mark.parametrize("other", [nn.Linear(2, 5), nn.Embedding(5, 2, max_norm=1.0)])
def test_a_weight_that_is_tied_to_another_kind_of_layer_is_left(other):
    model = nn.ModuleDict({"words": nn.Embedding(5, 2), "head": other})
    model.head.weight = model.words.weight
    with pytest.warns(UserWarning, match="is left as it is") as seen:
        convert(model, optimizer=SGD)
    assert "'words' is left as it is, for a torch optimizer to train: it shares its weight with 'head'" in str(
        seen[0].message
    )
    assert type(model.words) is nn.Embedding


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (nn.Linear(1, 1), SGD, "has no nn.Embedding"),
        ([nn.Embedding(1, 1)], SGD, "torch module"),
        (Shop(), torch.optim.SGD, "er.optimizers"),
        (Shop(), er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)), "scheduler"),
        (nn.Sequential(nn.Embedding(2, 1), nn.Embedding(2, 3)), er.optimizers.FrequencyEstimator(), "Table '1'"),
    ],
)
def test_a_refusal_changes_nothing(model, optimizer, message):
    before = repr(model)
    with pytest.raises(er.InvalidArgumentError, match=message):
        convert(model, optimizer=optimizer)
    assert repr(model) == before


def test_a_lone_module_is_converted_and_freed():
    module = nn.Embedding(5, 2)
    sparse = convert(module, optimizer=SGD)
    module(T([1])).sum().backward()
    assert isinstance(module, nn.Embedding)
    weight = weakref.ref(module.weight)
    del module, sparse
    gc.collect()
    assert weight() is None


def test_a_reverted_model_is_torchs_own_and_needs_nothing_of_ours(tmp_path):
    twins = Twins(Shop(), "Adagrad")
    twins.step(Shop.batch(0))
    native = revert(twins.ours)
    assert repr(native) == repr(twins.theirs)
    assert native.state_dict().keys() == twins.theirs.state_dict().keys()
    assert native.history.weight is native.items.weight
    assert_same_weights(native, twins.theirs)
    native(*Shop.batch(0)).sum().backward()
    assert native.users.weight.grad is not None
    twins.step(Shop.batch(1))

    torch.save(nn.Sequential(native.users), tmp_path / "model")
    code = (
        "import sys, torch; sys.modules['embedrock'] = None; torch.jit.script(torch.load('model', weights_only=False))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_our_own_module_cannot_be_reverted():
    tables = embedrock.torch.Embedding.from_modules({"x": nn.Embedding(2, 2)}, optimizer=None)
    with pytest.raises(er.InvalidArgumentError, match=r"torch\.export"):
        revert(Call(tables))


def test_what_would_be_ignored_after_the_conversion_is_refused():
    model = Twins(Call(nn.EmbeddingBag(5, 2))).ours
    with pytest.raises(er.InvalidArgumentError, match="mode cannot change"):
        model.module.mode = "sum"
    with model.module.weight.register_hook(torch.zeros_like), pytest.raises(er.InvalidArgumentError, match="hook"):
        model(T([[1]]))
    model(T([[1]]))


def test_converting_again_keeps_the_slots_that_still_fit():
    twins = Twins(Shop(), "Adagrad")
    twins.step(Shop.batch(0))
    model = twins.ours
    model.twin, model.held = nn.Embedding(20, 3), [twins.sparse]
    model.twin.weight, model.tags.weight.data = model.users.weight, torch.zeros(12, 3)
    assert revert(model).held == [None]
    convert(model, optimizer=ADAGRAD)
    assert [model.state_dict()[f"{name}.step_count"] for name in ("twin", "items", "tags")] == [1, 1, 0]
