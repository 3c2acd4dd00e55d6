"""The kernels against the reference back end, where a GPU's way of cutting up work could go wrong."""

import numpy as np
import pytest
import torch
from backends.test_against_reference import OPTIMIZERS, features, tables, train
from device_tensors import to_device, to_host
from engines import engine_of, ones, ragged
from hypothesis import given, settings
from hypothesis import strategies as st
from row_functions import FUNCTIONS, Applying

import embedrock as er
from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import float16


def assert_training_agrees(*arguments):
    (got, dropped), (want, expected_dropped) = (train(*arguments, device) for device in ("cuda", "reference"))
    assert dropped == expected_dropped
    for actual, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)  # as for the CPU: sums in another order


@pytest.mark.slow
@settings(max_examples=20)
@given(
    tables=st.lists(tables, min_size=1, max_size=3),
    features=st.lists(features, min_size=1, max_size=4),
    size=st.sampled_from([1, 33, 300]),
    length=st.sampled_from([1, 6]),
)
def test_random_engines_train_as_the_reference_does(tables, features, size, length):
    assert_training_agrees(tables, features, size, length)


@pytest.mark.slow
@pytest.mark.usefixtures("any_tiles")
def test_unlike_tables_and_features_train_together():
    kinds = [(40, 132, "mean", 2), (700, 7, "sqrtn", 3), (300, 16, "sum", 5), (5, 1, "mean", 0), (30, 132, "sum", 2)]
    tables = [{"vocabulary_size": n, "dim": d, "combiner": c, "optimizer": OPTIMIZERS[o]} for n, d, c, o in kinds]
    forms = ["weighted", "ragged", "sequence", "plain", "plain", "sequence"]
    features = [
        {"table": i, "form": form, "dtype": [np.int32, np.int64][i % 2], "invalid_ids": ["drop", "raise"][i % 3 == 1]}
        | ({"padding_id": 0, "invalid_ids": "zero"} if i in (0, 5) else {})
        for i, form in enumerate(forms)
    ]
    assert_training_agrees(tables, features, 20, 3)


@pytest.mark.usefixtures("any_tiles")
def test_long_bags_and_hot_ids_are_summed_exactly():
    """Bags start on a chunk's edge and beside one, and hold no, one or many chunks. All the sums are whole numbers."""
    rng, offsets = np.random.default_rng(0), np.cumsum([0, 128, 1, 127, 0, 1300, 5, 7, 230])
    ids = rng.choice([-1, 0, 3, 3, 3, 3, 3, 3, 3, 3, 3, 7], offsets[-1])
    batch = er.Batch(["y", "x"], ids, offsets, rng.integers(1, 4, len(ids)).astype(np.float32))
    results = []
    for device in ("cuda", "reference"):
        engine = engine_of(features=("x", "y"), device=device, invalid_ids="drop")
        activations = engine.lookup(batch).array
        engine.apply_gradients(batch, np.arange(32, dtype=np.float32).reshape(4, 8))
        results.append([activations, engine.retrieve("t"), engine.dropped_ids])
    np.testing.assert_equal(*results)


def test_a_long_bag_is_divided_by_all_of_its_weights():
    engine, batch = engine_of(combiner="mean", device="cuda"), {"x": ragged([0], [1, 3] * 256)}
    np.testing.assert_array_equal(engine.lookup(batch)["x"][:, 0], [1, 3])
    engine.apply_gradients(batch, ones(2, 4))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"][:4, 0], [0, 1.5, 3, 3.5])


@pytest.mark.usefixtures("any_tiles")
@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_very_long_bags_among_short_ones_get_their_own_divisors(combiner):
    offsets = np.cumsum([0, 4, 4096, 0, 1024, 16, 256])
    batch = {"x": er.Ragged(np.repeat(np.arange(6), np.diff(offsets)), offsets, np.full(offsets[-1], 2, np.float32))}
    engines = [engine_of(combiner=combiner, device=device) for device in ("cuda", "reference")]
    for engine in engines:
        engine.apply_gradients(batch, ones(6, 4))
    np.testing.assert_equal(*(engine.retrieve("t") for engine in engines))


def test_first_values_have_the_bits_that_they_have_on_the_cpu():
    features = {"x": er.FeatureConfig(er.TableConfig("t", vocabulary_size=300, dim=131))}
    np.testing.assert_equal(*(er.Embedding(features, seed=3, device=name).retrieve("t") for name in ("cuda", "cpu")))


def test_every_function_that_a_rule_may_use_agrees_with_numpy():
    values = np.float32([0, 1, -1, 2, -3, 0.5, -2.5, 1e-6, 7.25, 40, -100, np.inf, -np.inf, np.nan, 3])
    values = np.append(values, np.float32([1e20, -1e20, 1e-40, -1e-40, -(2**31)]))
    x, y = (grid.reshape(-1, 5) for grid in np.meshgrid(values, values))
    states = []
    for device in ("cuda", "reference"):
        engine = engine_of(x, optimizer=Applying(names=tuple(FUNCTIONS)), device=device)
        engine.apply_gradients({"x": np.arange(len(x))}, y)
        states.append(engine.retrieve("t"))
    for name in FUNCTIONS:  # NumPy's float32 functions are within a few units in the last place
        np.testing.assert_allclose(states[0][name], states[1][name], rtol=1e-6, atol=1e-37, err_msg=name)


def test_rows_and_keys_past_32_bits_are_reached():
    """No page is touched but the last. An engine would fill them all, so this goes to the back end itself."""
    backend, last = get_backend("cuda"), 2**31 + 5
    rows = DeviceArray(torch.empty(last + 1, 1, dtype=torch.float16, device=backend.gpu.device))
    bags, out = Bags(2, np.array([last, last]), None, None), backend.empty(2, 1, float16)
    routes = [Route(TableBuffers((rows,), Rule.trace(lambda row: [row.gradient], [1], float16)), bags.format, "sum")]

    gradient = DeviceArray(to_device(np.float16([[1], [2]])))
    backend.plan(routes, float16, update=True).update([bags], [gradient], np.float32([0]), np.int64([0]))
    backend.plan(routes, float16, update=False).lookup([bags], [out])

    assert (rows.tensor[last].item(), to_host(out.tensor).tolist()) == (3, [[3], [3]])
