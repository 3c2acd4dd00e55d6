import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from engines import ones, ragged

import embedrock as er

ADAM = er.optimizers.Adam(learning_rate=0.1)
DIMS = (1, 3, 17, 64, 129, 300)


def engine_of(dims=(17,), rows=200, **options):
    tables = [er.TableConfig(f"t{dim}", vocabulary_size=rows, dim=dim, optimizer=ADAM, **options) for dim in dims]
    return er.Embedding({table.name: er.FeatureConfig(table) for table in tables})


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("dtype", "bits"), [("float32", 32), ("float16", 16), ("bfloat16", 16), ("int8", 8), ("int4", 4)]
)
def test_an_export_is_small_and_looks_up_the_nearest_values_that_it_can_hold(dtype, bits, device, tmp_path):
    engine = engine_of(DIMS)
    engine.export(tmp_path, dtype=dtype)
    assert size_of(tmp_path) < 1000 + 200 * sum(math.ceil(dim * bits / 8) + 8 * (bits < 16) for dim in DIMS)
    served = er.Embedding.restore(tmp_path, read_only=True, device=device)
    loaded = er.Embedding.restore(tmp_path, device=device)
    for name in engine.features:
        rows, found = engine.retrieve(name)["parameters"], served.retrieve(name)
        np.testing.assert_equal(loaded.retrieve(name), found)
        if bits < 16:
            half_step = np.ptp(rows, axis=1, keepdims=True) / (2**bits - 1) / 2
            assert (np.abs(found["parameters"] - rows) <= half_step + 1e-6).all()  # and float32's own rounding
        else:
            np.testing.assert_equal(found, {"parameters": np.float32(rows.astype(dtype))})
    batch = dict.fromkeys(engine.features, ragged([0, 199, 5], [], [7], weights=[1, 2, -0.5, 3]))
    np.testing.assert_allclose(served.lookup(batch).array, loaded.lookup(batch).array, atol=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_constant_rows_are_exact_and_sequences_read_quantized_rows(dtype, tmp_path):
    table = er.TableConfig("t", vocabulary_size=3, dim=9)
    engine = er.Embedding({"x": er.FeatureConfig(table, max_sequence_length=3)})
    engine.load("t", {"parameters": np.float32([[0], [-1e30], [0.1]]) * ones(3, 9)})
    engine.export(tmp_path, dtype=dtype)
    batch = {"x": ragged([2, 1], [0])}
    np.testing.assert_equal(
        er.Embedding.restore(tmp_path, read_only=True).lookup(batch)["x"], engine.lookup(batch)["x"]
    )


@pytest.mark.parametrize("keys", [[], ["a", "b", "c"]])
@pytest.mark.parametrize("dtype", [None, "int4"])
def test_raw_keys_are_served_from_a_checkpoint_or_an_export_of_the_held_rows_alone(keys, dtype, tmp_path):
    engine = engine_of(rows=100_000, keys=er.DynamicKeys(), initializer=er.initializers.Constant(1))
    engine.apply_gradients({"t17": keys}, ones(len(keys), 17))
    engine.export(tmp_path / "first", dtype=dtype) if dtype else engine.save(tmp_path / "first")
    assert size_of(tmp_path / "first") < 2000
    served = er.Embedding.restore(tmp_path / "first", read_only=True)
    served.save(tmp_path / "second")
    batch = {"t17": ["c", "unseen", "a"]}
    for copy in (served, er.Embedding.restore(tmp_path / "second"), pickle.loads(pickle.dumps(served))):
        np.testing.assert_array_equal(copy.lookup(batch).array, engine.lookup(batch).array)


def test_a_read_only_engine_maps_its_file_outlives_a_new_save_and_refuses_changes(tmp_path):
    class Mine(er.optimizers.SGD):
        pass

    table = er.TableConfig("t", vocabulary_size=8, dim=4, optimizer=Mine())
    engine = er.Embedding({"x": er.FeatureConfig(table)})
    engine.save(tmp_path)
    served, expected = er.Embedding.restore(tmp_path, read_only=True), engine.lookup({"x": [3]}).array
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) in maps.read_text()
    engine.apply_gradients({"x": [3]}, ones(1, 4))
    engine.save(tmp_path)
    for change in (
        lambda: served.apply_gradients({"x": [3]}, ones(1, 4)),
        lambda: served.load("t", engine.retrieve("t")),
    ):
        with pytest.raises(er.InvalidArgumentError, match="read_only=True"):
            change()
    with pytest.raises(er.InvalidArgumentError, match="has id 8"):
        served.lookup({"x": [8]})
    np.testing.assert_array_equal(served.lookup({"x": [3]}).array, expected)


def test_a_damaged_export_is_not_served(tmp_path):
    engine_of(rows=400_000).export(tmp_path, dtype="int8")
    (file,) = tmp_path.glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(er.InvalidArgumentError, match="fail their checksum"):
        er.Embedding.restore(tmp_path, read_only=True)


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("int8", np.nan, "range of row 3 is not finite"),
        ("float16", 1e5, "float16 ends at 65504"),
        ("int2", 0, "one of"),
    ],
)
def test_an_export_that_cannot_hold_the_rows_leaves_the_earlier_one(dtype, value, message, tmp_path):
    engine = engine_of()
    engine.export(tmp_path)
    rows = engine.retrieve("t17")["parameters"]
    engine.load("t17", {"parameters": np.where(np.arange(200)[:, None] == 3, np.float32(value), rows)})
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.export(tmp_path, dtype=dtype)
    np.testing.assert_equal(er.Embedding.restore(tmp_path).retrieve("t17"), {"parameters": rows})


def test_an_export_never_replaces_a_training_checkpoint(tmp_path):
    engine = engine_of()
    engine.save(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match="training can continue from"):
        engine.export(tmp_path, dtype="int8")
    with pytest.raises(er.InvalidArgumentError, match="training can continue from"):
        er.Embedding.restore(tmp_path, read_only=True).save(tmp_path)
    np.testing.assert_equal(er.Embedding.restore(tmp_path).retrieve("t17"), engine.retrieve("t17"))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_exports_that_were_written_once_are_served_for_ever(dtype):
    """These folders are never regenerated."""
    served = er.Embedding.restore(Path(__file__).parent / f"format-1-{dtype}", read_only=True)
    assert served.lookup({"x": ["a", "b"]}).array.tolist() == [[-15, 240, 2, 19, 36], [0] * 5]
