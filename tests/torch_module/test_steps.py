"""What a backward records and a step applies. Most of these are faults that other libraries have."""

import copy

import pytest
import torch
from engines import counting_rows
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_modules import SPARSE_ADAM, Model, assert_same_state, bags, batch_of, ids, tables_of, train

import embedrock as er
import embedrock.torch


def moved(tables, name="t"):
    """How far each row has come down."""
    return (torch.from_numpy(counting_rows()) - tables.retrieve(name)["parameters"])[:, 0].tolist()


def test_two_forwards_and_one_backward_are_one_update():
    tables = tables_of(er.optimizers.Adagrad(learning_rate=0.1, initial_accumulator_value=1e-12))
    sparse = tables.optimizer()
    (tables(ids(1)).array.sum() + tables(ids(1))["t"].sum()).backward()
    assert moved(tables) == [0] * 8
    sparse.step()
    assert tables.retrieve("t")["accumulators"][1].tolist() == [4] * 4
    assert moved(tables)[1] == pytest.approx(0.1, rel=1e-5)


def test_four_batches_of_two_equal_one_of_eight():
    at_once, model = train(Model(), [0]), Model()
    sparse = model.tables.optimizer()
    for part in range(4):
        (model({name: x.chunk(4)[part] for name, x in batch_of(0).items()}) / 4).backward()
    sparse.step()
    assert_same_state(model, at_once, exactly=False)
    assert model.state_dict()["tables.t.step_count"] == 1


@pytest.mark.parametrize("dense_owns", ["top", ""])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_loss_scaling_equals_the_unscaled_step_and_skips_an_overflow(dense_owns, fused, clip):
    def trained(scale, losses):
        model, scaler = Model(er.optimizers.Adagrad(learning_rate=0.1)), torch.amp.GradScaler("cpu", scale)
        dense = torch.optim.SGD(model.get_submodule(dense_owns).parameters(), 0.1, fused=fused)
        optimizers = dense, model.tables.optimizer()
        for seed, factor in losses:
            scaler.scale(model(batch_of(seed)) * factor).backward()
            if clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        return model, scaler.get_scale()

    scaled, scale = trained(1024.0, [(0, 1), (5, float("inf")), (1, 1)])
    assert scale == 512
    assert_same_state(scaled, trained(1.0, [(0, 1), (1, 1)])[0], exactly=False)


def test_an_overflow_in_the_tables_gradient_alone_skips_their_step():
    tables, scaler = tables_of(), torch.amp.GradScaler("cpu", 2.0)
    sparse = tables.optimizer()
    scaler.scale((tables(ids(1, 2))["t"] * torch.tensor([[1], [torch.inf]])).sum()).backward()
    scaler.step(sparse)
    assert moved(tables) == [0] * 8


@pytest.mark.parametrize("packed", [False, True])
def test_the_update_uses_the_ids_and_weights_of_the_forward(packed):
    tables, x = tables_of(), bags([1], [2], weights=torch.tensor([1.0, 2.0]))
    sparse = tables.optimizer()
    loss = tables(er.Batch(["t"], x.values, x.offsets, x.weights) if packed else {"t": x}).array.sum()
    for tensor in (x.values, x.offsets, x.weights):
        tensor.fill_(5)
    loss.backward()
    sparse.step()
    assert moved(tables) == [0, 1, 2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("packed", [False, True])
def test_learned_weights_get_the_gradient_of_the_forwards_bags(packed):
    tables, x = tables_of(None), bags([1, 2], [3], weights=torch.ones(3, requires_grad=True))
    found = tables(er.Batch(["t"], x.values, x.offsets, x.weights) if packed else {"t": x})["t"]
    x.values.zero_()
    x.offsets[1] = 0
    found.backward(torch.tensor([[1.0], [10.0]]).expand(2, 4))
    assert x.weights.grad.tolist() == [8, 12, 160]


def test_no_gradient_reaches_learned_weights_that_cancel():
    weights = torch.tensor([1.0, -1.0], requires_grad=True)
    found = tables_of(None, combiner="mean")({"t": bags([1, 2], weights=weights)})["t"]
    found.backward(torch.full((1, 4), torch.inf))
    assert weights.grad.tolist() == [0, 0]


def test_a_gradient_that_is_refilled_before_the_step_raises():
    tables, gradient = tables_of(), torch.ones(1, 4)
    sparse = tables.optimizer()
    tables(ids(1)).array.backward(gradient)
    gradient.fill_(2)
    with pytest.raises(er.InvalidArgumentError, match="changed in place"):
        sparse.step()
    assert moved(tables) == [0] * 8


def test_a_frozen_table_keeps_its_bits_while_the_other_trains():
    model = train(Model(), [0])

    def changed_by(seed):
        before, after = model.tables.state_dict(), train(model, [seed]).tables.state_dict()
        return {key for key in before if not torch.equal(before[key], after[key])}

    model.tables.freeze("t")
    assert changed_by(1) == {"u.parameters", "u.momenta", "u.velocities", "u.step_count"}
    model.tables.freeze("u")
    assert not changed_by(2)
    model.tables.unfreeze("t", "u")
    assert len(changed_by(3)) == 8
    model.requires_grad_(False).top.requires_grad_(True)
    assert not changed_by(4)


@pytest.mark.parametrize("state", ["no optimizer", "frozen", "training"])
def test_weights_get_gradients_whether_the_table_trains_or_not(state):
    tables = tables_of(None) if state == "no optimizer" else tables_of()
    sparse, weights = tables.optimizer(), torch.ones(2, requires_grad=True)
    if state == "frozen":
        tables.freeze("t")
    tables({"t": bags([1, 2], weights=weights)})["t"].sum().backward()
    sparse.step()
    assert weights.grad.tolist() == [8, 12]
    assert moved(tables)[1:3] == [state == "training"] * 2


def test_a_backward_without_an_optimizer_says_what_to_do():
    tables = tables_of()
    with pytest.raises(er.InvalidArgumentError, match=r"tables\.optimizer\(\)"):
        tables(ids(1)).array.sum().backward()
    tables.optimizer()
    with pytest.raises(er.InvalidArgumentError, match=r"tables\.optimizer\(\)"):
        copy.deepcopy(tables)(ids(1)).array.sum().backward()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by", ["optimizer", "tables", "model"])
def test_zero_grad_discards_what_was_recorded(by, set_to_none):
    model = Model()
    sparse = model.tables.optimizer()
    model(batch_of(5)).backward()
    {"optimizer": sparse, "tables": model.tables, "model": model}[by].zero_grad(set_to_none)
    sparse.step()
    assert_same_state(train(model, [0], sparse), train(Model(), [0]))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_dense_optimizer_may_be_given_all_parameters_and_go_first(options, set_to_none):
    models = Model(), Model()
    for model, parameters in zip(models, [models[0].parameters(), models[1].top.parameters()], strict=True):
        dense = torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, **options)
        sparse = model.tables.optimizer()
        for seed in range(3):
            model(batch_of(seed)).backward()
            for optimizer in (dense, sparse):
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    assert_same_state(*models)


def test_no_grad_records_nothing_and_eval_changes_nothing():
    tables = tables_of().eval()
    sparse = tables.optimizer()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            activations = tables(ids(2))
        assert not activations.array.requires_grad
        assert activations["t"].tolist() == [[3] * 4]
    activations = tables(ids(1))
    with torch.inference_mode():
        assert activations["t"].mean() == 2  # a look for the log must not cut the feature off from autograd
    activations["t"].sum().backward()
    sparse.step()
    assert moved(tables) == [0, 1, 0, 0, 0, 0, 0, 0]


def test_the_array_can_be_changed_in_place():
    tables = tables_of()
    sparse, activations = tables.optimizer(), tables(ids(1))
    activations.array.mul_(3)
    activations["t"].sum().backward()
    sparse.step()
    assert moved(tables)[1] == 3


def test_a_frequency_table_counts_its_ids_even_if_it_is_detached():
    configs = [
        er.TableConfig("t", vocabulary_size=8, dim=4, optimizer=SPARSE_ADAM),
        er.TableConfig("seen", vocabulary_size=8, dim=1, optimizer=er.optimizers.FrequencyEstimator()),
    ]
    tables = embedrock.torch.Embedding({config.name: er.FeatureConfig(config) for config in configs})
    sparse = tables.optimizer()
    activations = tables(ids(1) | {"seen": torch.tensor([3])})
    (activations["t"] - activations["seen"].detach()).sum().backward()
    assert torch.nn.utils.get_total_norm([tables.handle.grad]) == 2
    sparse.step()
    assert tables.retrieve("seen")["last_hit_step"].flatten().tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_dynamic_tags_need_a_first_rate_and_a_bad_rate_is_refused():
    tables = tables_of(er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)))
    with pytest.raises(er.InvalidArgumentError, match="learning_rates"):
        tables.optimizer()
    sparse = tables.optimizer(learning_rates=[0.5])
    sparse.step(lambda: tables(ids(0)).array.sum().backward())
    sparse.param_groups[0]["lr"] = float("nan")
    with pytest.raises(er.InvalidArgumentError, match="lr of table 't'"):
        sparse.step()
    assert moved(tables)[0] == 0.5


def test_hooks_and_the_profiler_see_the_step():
    sparse, calls = tables_of().optimizer(), []
    for register in (sparse.register_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda optimizer, *_: calls.append(optimizer)):
            sparse.step()
    assert calls == [sparse] * 2
    with torch.autograd.profiler.profile() as profile:
        sparse.step()
    assert any(event.name.startswith("Optimizer.step") for event in profile.function_events)


def test_what_cannot_be_done_to_the_gradient_raises():
    tables = tables_of()
    sparse = tables.optimizer()
    tables(ids(1)).array.sum().backward()
    for foreach in (None, True):
        with pytest.raises(er.InvalidArgumentError, match="clipvalue"):
            torch.nn.utils.clip_grad_value_(tables.parameters(), 1.0, foreach=foreach)
    tables.handle.grad = tables.handle.grad / 2
    with pytest.raises(er.InvalidArgumentError, match="in place"):
        sparse.step()


def recorded(factor=1.0):
    """Tables after a backward that gives row 1 this gradient, and their optimizer."""
    tables = tables_of()
    sparse = tables.optimizer()
    (tables(ids(1)).array.sum() * factor).backward()
    return tables, sparse


@pytest.mark.parametrize(
    "change",
    [
        lambda gradient: setattr(gradient, "data", gradient.data / 2),
        lambda gradient: gradient.copy_(gradient / 2),
        lambda gradient: gradient.__setitem__(slice(None), 0),
        lambda gradient: gradient.data.fill_(0),
        lambda gradient: gradient.nan_to_num_(),
        lambda gradient: torch.mul(gradient, 0.5, out=gradient),
        lambda gradient: torch._foreach_neg_([torch.ones(1), gradient]),
        torch.distributed.all_reduce,
    ],
)
def test_a_change_that_would_miss_the_recorded_gradients_raises(change):
    tables, sparse = recorded()
    with pytest.raises(er.InvalidArgumentError, match="would not reach"):
        change(tables.handle.grad)
    tables.double()
    sparse.step()
    assert moved(tables)[1] == 1


@pytest.mark.parametrize(("factor", "finite"), [(1.0, True), (torch.nan, False), (torch.inf, False)])
def test_a_check_for_bad_values_sees_the_recorded_gradients(factor, finite):
    gradient = recorded(factor)[0].handle.grad
    assert [gradient.isfinite().item(), not torch.isnan(gradient), not gradient.isinf()] == [finite] * 3


@pytest.mark.parametrize("by_feature", [False, True])
def test_autograd_grad_leaves_nothing_for_the_step(by_feature):
    tables = tables_of()
    sparse, activations = tables.optimizer(), tables(ids(1))
    loss = (activations["t"] if by_feature else activations.array).sum()
    with pytest.raises(er.InvalidArgumentError, match="cannot return"):
        torch.autograd.grad(loss, [*tables.parameters()], allow_unused=True, retain_graph=True)
    loss.backward(inputs=[*tables.parameters()])
    sparse.step()
    assert moved(tables)[1] == 1


def test_a_gradient_that_is_always_cleared_before_the_step_is_reported():
    tables = tables_of()
    sparse, dense = tables.optimizer(), torch.optim.SGD(tables.parameters())

    def step():
        tables(ids(1)).array.sum().backward()
        tables.handle.data.add_(tables.handle.grad)  # as older optimizers do, which leaves no trace
        dense.zero_grad()
        sparse.step()

    step()
    step()
    with pytest.warns(UserWarning, match="not training"):
        step()


def test_a_penalty_on_all_parameters_leaves_the_tables_gradient_alone():
    tables = tables_of()
    sparse = tables.optimizer()
    tables.handle.square().sum().backward()
    sparse.step()
    (tables(ids(1)).array.sum() + tables.handle.square().sum()).backward()
    sparse.step()
    assert moved(tables)[1] == 1


def test_rates_go_to_tables_by_name():
    saved, tables = tables_of(names="tu").optimizer(), tables_of(names="ut")
    saved.param_groups[0]["lr"] = 0.5
    sparse = tables.optimizer()
    sparse.load_state_dict(saved.state_dict())
    tables(ids(1)).array.sum().backward()
    sparse.step()
    del sparse.param_groups[1]
    with pytest.raises(er.InvalidArgumentError, match="one group for each"):
        sparse.step()
    assert moved(tables)[1] == 0.5


def test_learned_weights_that_underflow_give_finite_activations():
    weights = torch.tensor([2.0**-140], requires_grad=True)
    assert tables_of(None, combiner="mean")({"t": bags([1], weights=weights)})["t"].tolist() == [[2] * 4]


def test_many_short_features_keep_their_ids_and_learn_their_weights():
    tables = tables_of(names="abcde")
    weights = [torch.ones(count, requires_grad=count != 3) for count in range(5)]
    batch = {name: bags([], range(len(own)), weights=own) for name, own in zip("edcba", weights, strict=True)}
    sparse, loss = tables.optimizer(), tables(batch).array.sum()
    batch["a"].values.zero_()
    loss.backward()
    sparse.step()
    assert [own.grad.tolist() for own in weights if own.requires_grad] == [[], [4], [4, 8], [4, 8, 12, 16]]
    assert moved(tables, "a")[:5] == [1, 1, 1, 1, 0]


def test_raw_keys_have_a_norm_and_learned_weights_before_they_have_rows():
    table = er.TableConfig("t", vocabulary_size=8, dim=4, combiner="sum", optimizer=SPARSE_ADAM, keys=er.DynamicKeys())
    tables = embedrock.torch.Embedding({"t": er.FeatureConfig(table)} | dict(tables_of(names="u").features))
    sparse, weights = tables.optimizer(), torch.ones(5, requires_grad=True)
    sparse.step(lambda: tables(ids(2**40)).array.sum().backward())
    sparse.zero_grad()
    values = torch.tensor([2**40, -5, -5, 9, 1])
    tables(er.Batch(["t", "u"], values, torch.tensor([0, 4, 5]), weights)).array.sum().backward()
    assert tables.handle.grad.norm().item() == pytest.approx((4 * (1 + 4 + 1 + 1)) ** 0.5)
    rows = tables.retrieve("t")["parameters"][0].sum().item(), tables.retrieve("u")["parameters"][1].sum().item()
    assert weights.grad.tolist() == pytest.approx([rows[0], 0, 0, 0, rows[1]], abs=1e-6)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("order", [1, 2, 3, torch.inf])
def test_the_norm_holds_at_any_size(size, order):
    expected = torch.full((4,), size, dtype=torch.float64).norm(order).float()
    torch.testing.assert_close(recorded(size)[0].handle.grad.norm(order), expected, equal_nan=True, rtol=1e-6, atol=0)
