import ml_dtypes
import numpy as np
import pytest
from engines import BUILT_IN, UNIT_SGD, dim_for, ones

import embedrock as er

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def engine_of(dtype, *, rows=64, dim=17, optimizer=UNIT_SGD, initializer=None, **options):
    table = er.TableConfig(
        "t", vocabulary_size=rows, dim=dim, optimizer=optimizer, initializer=initializer, dtype=dtype
    )
    return er.Embedding({"x": er.FeatureConfig(table)}, **options)


def trained(engine, steps):
    table = engine.features["x"].table
    for step in steps:
        rng = np.random.default_rng(step)
        gradient = rng.standard_normal((40, table.dim), np.float32)
        engine.apply_gradients({"x": rng.integers(table.vocabulary_size, size=40)}, gradient)
    return engine


def test_small_updates_add_up(dtype):
    engine = engine_of(dtype, optimizer=er.optimizers.SGD(learning_rate=1e-4), initializer=er.initializers.Constant(2))
    for _ in range(1000):
        engine.apply_gradients({"x": np.arange(64)}, ones(64, 17))
    # A bfloat16 takes about 13 steps of 1/128, so each ends 0.028 from 1.9 and the mean of 1088 within 0.001.
    assert engine.retrieve("t")["parameters"].mean() == pytest.approx(1.9, abs=0.004)


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.8])
def test_a_value_goes_to_one_of_its_two_neighbours_without_bias(dtype, fraction, device):
    limits = ml_dtypes.finfo(dtype)
    tiny = [limits.smallest_subnormal, 0] if dtype == "float16" else []
    lows = np.array([1, 2 - limits.eps, -2, -1, 1.5, 1000, *tiny], dtype)
    lows, highs = np.float32(lows), np.float32(np.nextafter(lows, np.array(np.inf, dtype)))
    engine = engine_of(dtype, rows=4000, dim=len(lows), initializer=er.initializers.Constant(0), device=device)
    engine.apply_gradients({"x": np.arange(4000)}, np.tile(-(lows + np.float32(fraction) * (highs - lows)), (4000, 1)))
    found = engine.retrieve("t")["parameters"]
    assert ((found == lows) | (found == highs)).all()
    np.testing.assert_allclose((found == highs).mean(axis=0), fraction, atol=0.032 * (fraction > 0))  # 4 deviations


def test_the_seed_alone_decides_the_rounding(dtype, tmp_path):
    def run(threads=1, **options):
        er.set_num_threads(threads)
        return trained(engine_of(dtype, initializer=er.initializers.Constant(1), **options), range(6)).retrieve("t")

    expected = run()
    np.testing.assert_equal(run(threads=3), expected)
    np.testing.assert_equal(run(device="reference"), expected)
    assert (run(seed=1)["parameters"] != expected["parameters"]).any()
    trained(engine_of(dtype, initializer=er.initializers.Constant(1)), range(3)).save(tmp_path)
    np.testing.assert_equal(trained(er.Embedding.restore(tmp_path), range(3, 6)).retrieve("t"), expected)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_slots_and_arithmetic_stay_float32(dtype, kind):
    half, full = (engine_of(name, dim=dim_for(kind, 17), optimizer=kind()) for name in (dtype, "float32"))
    full.load("t", half.retrieve("t"))
    found, expected = (trained(engine, [0]).retrieve("t") for engine in (half, full))
    limits = ml_dtypes.finfo(dtype)
    step = {"rtol": float(limits.eps), "atol": float(limits.smallest_subnormal)}
    np.testing.assert_allclose(found.pop("parameters"), expected.pop("parameters"), **step)
    np.testing.assert_equal(found, expected)


def test_load_rounds_to_the_nearest_and_refuses_what_would_overflow(dtype):
    engine, values = engine_of(np.dtype(dtype), rows=1, dim=2), np.float32([[0.1, -3.3]])
    engine.load("t", {"parameters": values})
    with pytest.raises(er.InvalidArgumentError, match=f"but {dtype} ends at"):
        engine.load("t", {"parameters": np.float32([[1, 3.4e38]])})
    np.testing.assert_array_equal(engine.lookup({"x": [0]}).array, np.float32(values.astype(dtype)), strict=True)
    with pytest.raises(er.InvalidArgumentError, match="dtype must be one of 'float32', 'bfloat16', 'float16'"):
        engine_of("int8")
