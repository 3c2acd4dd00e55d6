"""Faults that other embedding libraries have had, through each of the four bindings."""

import numpy as np
import pytest
from bindings import DRIVERS, Jax, Keras, TensorFlow, driver_of
from engines import counting_rows, ones, ragged

import embedrock as er

COUNTING = list(range(1, 9))
ADAGRAD = er.optimizers.Adagrad(learning_rate=0.1, initial_accumulator_value=1e-12)


@pytest.fixture(params=DRIVERS)
def kind(request):
    return DRIVERS[request.param]


@pytest.mark.parametrize(("combiner", "scale"), [("sum", 1), ("mean", 0.5), ("sqrtn", 0.5**0.5)])
def test_empty_bags_are_zeros_and_move_nothing(kind, combiner, scale):
    driver, batch = driver_of(kind, combiner=combiner), {"x": ragged([], [1, 2], [], [3], [])}
    assert driver.lookup(batch)["x"][:, 0].tolist() == pytest.approx([0, 5 * scale, 0, 4, 0], abs=0, rel=1e-6)
    driver.step(batch, {"x": ones(5, 4)})
    assert driver.column() == pytest.approx([1, 2 - scale, 3 - scale, 3, 5, 6, 7, 8])


def test_a_batch_without_ids_is_zeros_and_changes_nothing(kind):
    driver = driver_of(kind, er.optimizers.Adam())
    driver.step({"x": ragged([1], [2])}, {"x": ones(2, 4)})
    before, batch = driver.retrieve(), {"x": ragged([], [])}
    assert not driver.lookup(batch)["x"].any()
    driver.step(batch, {"x": ones(2, 4)})
    np.testing.assert_equal(driver.retrieve(), before)


@pytest.mark.parametrize("weights", [[0, 0], [1, -1]])
def test_weights_that_sum_to_zero_give_zeros_and_no_gradient(kind, weights):
    driver, batch = driver_of(kind, combiner="mean"), {"x": ragged([1, 2], weights=weights)}
    assert not driver.lookup(batch)["x"].any()
    driver.step(batch, {"x": ones(1, 4)})
    assert driver.column() == COUNTING


def test_a_weighted_mean_divides_its_gradient(kind):
    driver = driver_of(kind, combiner="mean")
    driver.step({"x": ragged([0, 1, 2, 3], weights=[1] * 4)}, {"x": ones(1, 4)})
    assert driver.column()[:5] == [0.75, 1.75, 2.75, 3.75, 5]


@pytest.mark.parametrize("offsets", [[0, 2], [0, 3, 1, 3], [1, 3], [0, 4], []])
def test_bad_offsets_are_refused(kind, offsets):
    if offsets == [0, 2] and kind is Jax:
        pytest.skip("in JAX, ids after the last offset are padding")
    if not offsets and kind is TensorFlow:
        pytest.skip("TensorFlow makes no such ragged tensor")
    driver, batch = driver_of(kind), {"x": er.Ragged(np.array([1, 2, 3]), np.array(offsets, np.int64))}
    with pytest.raises(driver.errors, match="offsets"):
        driver.step(batch, {"x": ones(max(len(offsets) - 1, 0), 4)})
    assert driver.column() == COUNTING


@pytest.mark.parametrize("id", [8, -1, 2**32 + 1])
def test_an_id_out_of_range_is_named_and_changes_nothing(kind, id):
    driver = driver_of(kind, features="ab")
    with pytest.raises(driver.errors, match=f"'b' has id {id if id < 2**31 else ''}"):
        driver.step({"a": np.array([1]), "b": np.array([id])}, dict.fromkeys("ab", ones(1, 4)))
    assert driver.column() == COUNTING
    if kind is not Keras:  # on JAX, a fit that fails loses all of a model's weights
        driver.step({"a": np.array([1]), "b": np.array([2])}, dict.fromkeys("ab", ones(1, 4)))
        assert driver.column()[:4] == [1, 1, 2, 4]


def test_odd_dims_keep_apart(kind):
    dims = {f"t{dim}": dim for dim in (1, 3, 17, 65)}
    tables = [
        er.TableConfig(name, vocabulary_size=8, dim=dim, optimizer=er.optimizers.SGD(learning_rate=1.0))
        for name, dim in dims.items()
    ]
    driver, batch = (
        kind({table.name: er.FeatureConfig(table) for table in tables}, 0),
        dict.fromkeys(dims, np.array([1, 6, 4])),
    )
    for name, dim in dims.items():
        driver.tables.load(name, {"parameters": counting_rows(dim=dim) * dim})
    found = driver.lookup(batch)
    driver.step(batch, {name: ones(3, dim) for name, dim in dims.items()})
    for name, dim in dims.items():
        expected = counting_rows(dim=dim) * dim
        np.testing.assert_array_equal(found[name], expected[[1, 6, 4]])
        expected[[1, 6, 4]] -= 1
        np.testing.assert_array_equal(driver.retrieve(name)["parameters"], expected)


def test_a_row_that_features_share_takes_one_update(kind):
    driver = driver_of(kind, ADAGRAD, "ab")
    driver.step(dict.fromkeys("ab", np.array([1])), dict.fromkeys("ab", ones(1, 4)))
    assert (driver.retrieve()["accumulators"][1, 0], driver.column()[1]) == pytest.approx((4, 1.9))


def test_a_frozen_table_keeps_its_bits_beside_one_that_trains(kind):
    configs = [
        er.TableConfig(n, vocabulary_size=8, dim=4, optimizer=o) for n, o in [("t", None), ("u", er.optimizers.Adam())]
    ]
    driver = kind({config.name: er.FeatureConfig(config) for config in configs}, 0)
    before = [driver.retrieve(name)["parameters"] for name in "tu"]
    driver.step(dict.fromkeys("tu", np.array([1])), dict.fromkeys("tu", ones(1, 4)))
    assert [(driver.retrieve(name)["parameters"] == old).all() for name, old in zip("tu", before, strict=True)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("optimizer", [None, ADAGRAD])
def test_learned_weights_get_their_gradient(kind, optimizer):
    assert driver_of(kind, optimizer).weight_gradients(ragged([1, 2], weights=[1, 1])).tolist() == [8, 12]


def test_small_steps_add_up_in_a_16_bit_table(kind):
    driver = driver_of(kind, er.optimizers.SGD(learning_rate=0.001), seed=0, dtype="bfloat16", dim=4096)
    driver.tables.load("t", {"parameters": np.full((8, 4096), 2, np.float32)})
    driver.step({"x": np.arange(8)}, {"x": ones(8, 4096)})  # to nearest, 1.999 would round back to 2
    assert driver.retrieve()["parameters"].mean(dtype=float) == pytest.approx(1.999, abs=1e-4)


@pytest.mark.usefixtures("with_64_bits")
def test_evaluation_leaves_a_full_table_of_keys_alone(kind):
    driver = driver_of(kind, seed=0, vocabulary_size=4, keys=er.DynamicKeys())
    driver.step({"x": 2**32 * np.arange(4) + 3}, {"x": ones(4, 4)})
    before = driver.retrieve()
    assert sorted(before["keys"]) == [2**32 * i + 3 for i in range(4)]
    assert not driver.lookup({"x": np.arange(100) + 4})["x"].any()
    np.testing.assert_equal(driver.retrieve(), before)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdagradMomentum", "Adam", "FTRL"])
def test_the_frameworks_own_checkpoint_resumes_to_the_engines_bits(kind, name, tmp_path):
    optimizer, rng = getattr(er.optimizers, name)(learning_rate=0.1), np.random.default_rng(0)
    steps = [({"x": rng.integers(8, size=5)}, {"x": rng.standard_normal((5, 4), np.float32)}) for _ in range(2)]
    first, second = driver_of(kind, optimizer), driver_of(kind, optimizer, seed=1)
    engine = er.Embedding({"x": er.FeatureConfig(er.TableConfig("t", vocabulary_size=8, dim=4, optimizer=optimizer))})
    engine.load("t", {"parameters": counting_rows()})
    first.step(*steps[0])
    first.carry_to(second, tmp_path)
    second.step(*steps[1])
    for step in steps:
        engine.apply_gradients(*step)
    np.testing.assert_equal(second.retrieve(), engine.retrieve("t"))


def test_pretrained_rows_survive_a_step_of_ftrl(kind):
    driver = driver_of(kind, er.optimizers.FTRL(learning_rate=0.1))
    driver.step({"x": np.array([5])}, {"x": ones(1, 4) * 1e-6})
    assert driver.column() == pytest.approx(COUNTING, rel=1e-4)
