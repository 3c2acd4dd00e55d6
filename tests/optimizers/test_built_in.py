import copy

import numpy as np
import pytest
import torch
from engines import BUILT_IN, counting_rows, dim_for, engine_of, ones, state_of
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er
from embedrock import optimizers
from embedrock.backends.cpu.llvm import jit

TAG = er.DynamicLearningRate(tag=0)


@given(kind=st.sampled_from(BUILT_IN), ids=st.lists(st.integers(0, 7), max_size=12))
def test_rows_outside_the_batch_keep_their_bits(kind, ids):
    dim, decay = dim_for(kind, 5), None if kind is optimizers.MDLAdagradLight else 0.1
    engine = engine_of(counting_rows(dim=dim), optimizer=kind(weight_decay_factor=decay, clip_weight_max=0.5))
    engine.apply_gradients({"x": [0, 3, 4]}, ones(3, dim))
    before, others = engine.retrieve("t"), np.setdiff1d(np.arange(8), ids)
    engine.apply_gradients({"x": ids}, ones(len(ids), dim))
    for name, array in engine.retrieve("t").items():
        assert array[others].tobytes() == before[name][others].tobytes()


def test_adam_can_be_torchs_sparse_adam(device):
    adam = optimizers.Adam(learning_rate=0.1, epsilon=1e-8, bias_correction=True, sum_inside_sqrt=False)
    engine, rng = engine_of(optimizer=adam, device=device), np.random.default_rng(0)
    table = torch.nn.Embedding.from_pretrained(torch.tensor(counting_rows()), freeze=False, sparse=True)
    peer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    for _ in range(20):
        ids, gradient = rng.integers(8, size=5), rng.standard_normal((5, 4), np.float32)
        engine.apply_gradients({"x": ids}, gradient)
        peer.zero_grad()
        table(torch.tensor(ids)).backward(torch.tensor(gradient))
        peer.step()
    np.testing.assert_allclose(engine.retrieve("t")["parameters"], table.weight.detach(), atol=1e-5)


@pytest.mark.parametrize("kind", [optimizers.Adam, optimizers.ProximalYogi])
@pytest.mark.parametrize("beta_1", [0, 0.9])
def test_bias_correction_is_a_schedule_of_rates(kind, beta_1):
    corrected = engine_of(optimizer=kind(learning_rate=0.1, beta_1=beta_1, bias_correction=True))
    scheduled = engine_of(optimizer=kind(learning_rate=TAG, beta_1=beta_1))
    for t in range(1, 6):
        corrected.apply_gradients({"x": [1]}, ones(1, 4))
        scheduled.apply_gradients(
            {"x": [1]}, ones(1, 4), learning_rates=[0.1 * (1 - 0.999**t) ** 0.5 / (1 - beta_1**t)]
        )
    np.testing.assert_allclose(corrected.retrieve("t")["parameters"], scheduled.retrieve("t")["parameters"], rtol=1e-6)


@pytest.mark.parametrize("dim", [1, 4, 300])
def test_row_wise_adagrad_keeps_one_accumulator_a_row(dim, device):
    engine = engine_of(
        counting_rows(dim=dim), optimizer=optimizers.RowWiseAdagrad(learning_rate=0.5, epsilon=1), device=device
    )
    gradient = np.arange(1, dim + 1, dtype=np.float32)
    engine.apply_gradients({"x": [2]}, gradient[None])
    state, mean = engine.retrieve("t"), np.mean(gradient**2)
    np.testing.assert_allclose(state["accumulators"], mean * np.eye(8)[:, [2]], rtol=1e-6)
    np.testing.assert_allclose(state["parameters"][2], 3 - 0.5 * gradient / (mean**0.5 + 1), rtol=1e-6)


def test_l2_joins_the_gradient_of_touched_rows_after_clipping():
    engine = engine_of(optimizer=optimizers.SGD(learning_rate=1, l2_factor=0.5, clipvalue=0.25))
    engine.apply_gradients({"x": [3]}, ones(1, 4))
    assert engine.retrieve("t")["parameters"][2:5, 0].tolist() == [3, 4 - 0.25 - 2, 5]


def test_the_prior_is_paid_for_every_step_since_a_rows_last_update(device):
    engine = engine_of(optimizer=optimizers.SGD(learning_rate=1, prior_factor=0.125), device=device)
    for ids in [0], [3], [0], [0], [3]:
        engine.apply_gradients({"x": ids}, 0 * ones(1, 4))
    state = engine.retrieve("t")
    assert state["parameters"][2:4, 0].tolist() == [3, 4 * (1 - 0.125) * (1 - 3 * 0.125)]
    assert state["last_step"][:4, 0].tolist() == [4, 0, 0, 5]


@pytest.mark.parametrize("kind", BUILT_IN)
def test_the_prior_is_l2_for_a_row_in_every_batch(kind):
    dim = dim_for(kind, 4)
    engines = [engine_of(counting_rows(dim=dim), optimizer=kind(**{x: 0.1})) for x in ("l2_factor", "prior_factor")]
    for engine in 3 * engines:
        engine.apply_gradients({"x": [1]}, ones(1, dim))
    np.testing.assert_allclose(*(engine.retrieve("t")["parameters"] for engine in engines), rtol=1e-6)


def test_the_prior_continues_from_loaded_slots():
    first, second = (engine_of(optimizer=optimizers.SGD(prior_factor=0.5)) for _ in range(2))
    for ids in [1], [2], [2]:
        first.apply_gradients({"x": ids}, ones(1, 4))
    second.load("t", first.retrieve("t"))
    for engine in first, second:
        engine.apply_gradients({"x": [1]}, ones(1, 4))
    np.testing.assert_equal(first.retrieve("t"), second.retrieve("t"))


PENALIZED = {"l1_regularization_strength": 0.3, "l2_regularization_strength": 0.2, "beta": 0.5}


@pytest.mark.parametrize(
    "optimizer",
    [
        optimizers.FTRL(),
        *(
            optimizers.FTRL(
                learning_rate=rate, learning_rate_power=power, multiply_linear_by_learning_rate=multiply, **PENALIZED
            )
            for rate in (0.1, TAG)
            for power, multiply in ((-0.5, False), (-0.3, True))
        ),
        optimizers.MDLAdagradLight(mdl_mix_in_margin=0.3),
        optimizers.Momentum(),
    ],
)
def test_training_continues_from_loaded_parameters(optimizer, device):
    engine, rows = engine_of(optimizer=optimizer, device=device), counting_rows() - 4
    rates = [0.05] * engine.num_learning_rate_tags
    engine.apply_gradients({"x": np.arange(8)}, ones(8, 4), learning_rates=rates)
    engine.load("t", {"parameters": rows})
    for _ in range(2):
        engine.apply_gradients({"x": np.arange(8)}, 1e-8 * ones(8, 4), learning_rates=rates)
    np.testing.assert_allclose(engine.retrieve("t")["parameters"], rows, atol=1e-5)


def test_centered_rms_prop_survives_a_steady_gradient():
    engine = engine_of(counting_rows(1, 64), optimizer=optimizers.CenteredRMSProp())
    for _ in range(400):
        engine.apply_gradients({"x": [0]}, np.linspace(1, 2, 64, dtype=np.float32)[None])
    assert np.isfinite(engine.retrieve("t")["parameters"]).all()


def tagged_engine(*rates, kind=optimizers.SGD):
    zero = er.initializers.Constant()
    tables = [
        er.TableConfig(f"t{number}", vocabulary_size=1, dim=1, optimizer=kind(learning_rate=rate), initializer=zero)
        for number, rate in enumerate(er.DynamicLearningRate(tag=r) if isinstance(r, int) else r for r in rates)
    ]
    return er.Embedding({table.name: er.FeatureConfig(table) for table in tables})


def test_the_frequency_estimator_counts_calls_that_leave_its_table_out():
    engine = tagged_engine(None, None, kind=optimizers.FrequencyEstimator)
    for name in ("t0", "t0", "t1"):
        engine.apply_gradients({name: [0]}, ones(1, 1))
    assert engine.retrieve("t1")["last_hit_step"] == 3


def test_each_table_takes_its_tags_rate_and_a_new_rate_compiles_nothing(monkeypatch):
    engine = tagged_engine(1, 0.5, 0, 1)
    batch = {name: [0] for name in engine.features}
    engine.apply_gradients(batch, ones(1, 4), learning_rates=[0, 0])
    monkeypatch.setattr(jit, "_load", None)
    engine.apply_gradients(batch, ones(1, 4), learning_rates=np.float32([2, 3]))
    assert engine.num_learning_rate_tags == 2
    assert [engine.retrieve(name)["parameters"].item() for name in batch] == [-3, -1, -2, -3]


@pytest.mark.parametrize(("tags", "missing", "found"), [((1,), 0, 1), ((0, 2, 2), 1, 2), ((-1, 0), 0, -1)])
def test_tags_must_run_from_zero_without_gaps(tags, missing, found):
    with pytest.raises(
        er.InvalidArgumentError, match=f"tag {missing} is missing: tag {found} .* {len(set(tags))} distinct"
    ):
        tagged_engine(*tags)


@pytest.mark.parametrize(
    ("rate", "given"),
    [*((0, rates) for rates in (None, [], [1, 1], 0.1, [np.nan], [1e300], ["1"], [[1]], [0.0])), (0.5, [1])],
)
def test_an_update_takes_one_usable_rate_for_each_tag(rate, given):
    engine = tagged_engine(rate, kind=optimizers.FTRL)
    before = state_of(engine)
    with pytest.raises(er.InvalidArgumentError, match=r"learning.rate"):
        engine.apply_gradients({"t0": [0]}, ones(1, 1), learning_rates=given)
    np.testing.assert_equal(state_of(engine), before)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_gradient_can_skip_the_whole_step(bad, device):
    engine, other = (
        engine_of(optimizer=optimizers.Adam(bias_correction=True), features="ab", device=device) for _ in "12"
    )
    batch, gradient = {"a": np.zeros(20_000, int), "b": np.ones(20_000, int)}, ones(20_000, 8)
    gradient[-1, -1] = bad
    assert not engine.apply_gradients(batch, gradient, skip_nonfinite=True)
    assert not engine.apply_gradients({"a": er.Ragged([1], [0, 1], [bad])}, ones(1, 4), skip_nonfinite=True)
    with pytest.raises(er.InvalidArgumentError, match="id 8"):
        engine.apply_gradients({"a": [8]}, bad * ones(1, 4), skip_nonfinite=True)

    assert engine.apply_gradients(batch, ones(20_000, 8), skip_nonfinite=True)
    other.apply_gradients(batch, ones(20_000, 8))
    np.testing.assert_equal(state_of(engine), state_of(other))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((kind, {"initial_accumulator_value": 0}) for kind in ("Adagrad", "FTRL", "ProximalAdagrad")),
        *((kind, {"epsilon": 0}) for kind in ("Adam", "AdagradMomentum", "ProximalYogi", "RowWiseAdagrad")),
        ("AdagradMomentum", {"exponent": 0}),
        ("Adagrad", {"initial_accumulator_value": 1e-50}),
        ("Adam", {"beta_1": 1}),
        ("ProximalYogi", {"beta_2": -0.1}),
        ("FTRL", {"l1_regularization_strength": -1}),
        ("FTRL", {"learning_rate_power": 0.5}),
        ("FrequencyEstimator", {"tau": 1}),
        ("FrequencyEstimator", {"learning_rate": 0.1}),
        ("MDLAdagradLight", {"weight_decay_factor": 0.1}),
        *(("SGD", {"learning_rate": rate}) for rate in (None, "0.1", np.nan, 10**400, True, lambda: 0.1)),
        *(("SGD", {"clipvalue": value}) for value in (-1, (2, 1), (1, 2, 3))),
        ("SGD", {"clip_weight_min": 1, "clip_weight_max": 0}),
        ("SGD", {"clipvalue": 1, "use_gradient_accumulation": False}),
        ("Adam", {"lazy_adam": False, "use_gradient_accumulation": False}),
        ("Momentum", {"use_nesterov": "no"}),
    ],
)
def test_unusable_settings_are_refused_by_name(kind, fields):
    with pytest.raises(er.InvalidArgumentError, match=next(iter(fields))):
        getattr(optimizers, kind)(**fields)


@pytest.mark.parametrize(
    "optimizer",
    [
        optimizers.RMSProp(epsilon=0),
        optimizers.CenteredRMSProp(epsilon=0, rho=0),
        optimizers.Adadelta(epsilon=0),
        optimizers.AdagradMomentum(exponent=0.2),
        optimizers.Adam(epsilon=1e-30),
    ],
)
def test_a_zero_gradient_moves_nothing_however_small_epsilon_is(optimizer, device):
    engine = engine_of(optimizer=optimizer, device=device)
    engine.apply_gradients({"x": [1]}, 0 * ones(1, 4))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], counting_rows())


@pytest.mark.parametrize("duplicate", ["load", "deepcopy"])
def test_a_frequency_estimator_carries_on_in_another_engine(duplicate):
    dynamic = duplicate == "deepcopy"
    optimizer = optimizers.FrequencyEstimator(tau=0.5, learning_rate=TAG if dynamic else None)
    engine, other = (engine_of(counting_rows(dim=1), optimizer=optimizer) for _ in range(2))
    for step in range(1, 30):
        engine.apply_gradients({"x": [1]}, ones(1, 1), learning_rates=[step] * dynamic)
    if dynamic:
        other = copy.deepcopy(engine)
    else:
        other.load("t", engine.retrieve("t"))
    for each in (engine, other):
        each.load("t", {"parameters": ones(4, 1)}, num_shards=2, shard_id=1)
        each.apply_gradients({"x": [1, 7]}, ones(2, 1), learning_rates=[30] * dynamic)
    np.testing.assert_equal(state_of(other), state_of(engine))
    np.testing.assert_allclose(other.retrieve("t")["parameters"][[1, 7]], 1)
