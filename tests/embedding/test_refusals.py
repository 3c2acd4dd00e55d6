"""Bad input raises a clear error, and changes nothing."""

import numpy as np
import pytest
from engines import engine_of, ones, ragged, state_of

import embedrock as er

IDS = np.array([1, 2, 3])
GOOD = {"a": IDS, "b": IDS}


@pytest.fixture
def engine(device):
    adam = er.optimizers.Adam(bias_correction=True)
    features = {name: er.FeatureConfig(er.TableConfig(name, vocabulary_size=8, dim=4, optimizer=adam)) for name in "ab"}
    engine, untouched = (er.Embedding(features, device=device) for _ in range(2))
    yield engine
    for each in (engine, untouched):  # a step shows up a changed step count too
        each.apply_gradients(GOOD, ones(3, 8))
    np.testing.assert_equal(state_of(engine), state_of(untouched))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        *(({"a": IDS, "b": [0, 1, id]}, f"'b' has id {id} at position 2") for id in (8, -1, 2**32 + 1, -(2**63))),
        ({"a": IDS, "b": np.int32([0, -(2**31), 1])}, "'b' has id -2147483648 at position 1"),
        (er.Batch(["a", "b"], [0, 1, 2, 3, 9, 5], range(7)), r"'b' has id 9 at position 1, which is values\[4\]"),
        *(({"a": er.Ragged(IDS, offsets)}, "'a': offsets must start at 0") for offsets in ([0, 2], [1, 3], [0, 4], [])),
        ({"a": er.Ragged(IDS, [0, 3, 1, 3])}, r"offsets\[1\] = 3 and offsets\[2\] = 1"),
        ({"a": er.Ragged(IDS, [0, 2**62, 2**62, 3])}, "must never decrease"),
        ({"a": er.Ragged(IDS, [0, -5, -5, 3])}, "must never decrease"),
        (er.Batch(["a", "b"], IDS, [0, 1, 2, 2**40, 2, 2, 3]), "must never decrease"),
        (er.Batch(["a", "b"], IDS, [0, 1, 2, 3]), "3 bags cannot be shared evenly among 2 keys"),
        (er.Batch(["a", "a"], [0] * 6, None), "'a' twice"),
        (er.Batch([["a"]], IDS, None), "the engine has only"),
        (er.Batch("ab", IDS, None), "keys must be a list"),
        ({"a": er.Ragged(IDS, [0, 1, 2, 3], ones(2))}, "3 ids but 2 weights"),
        ({"a": er.Ragged(IDS, [0, 1, 2, 3], np.ones(3))}, "weights must be float32, not float64"),
        ({"a": er.Ragged(IDS, np.float32([0, 1, 2, 3]))}, "offsets must be int32 or int64"),
        *(
            ({"a": IDS.astype(dtype)}, "ids must be int32 or int64")
            for dtype in ("f4", "u8", "i2", "?", ">i8", "O", "U")
        ),
        ({"a": [[1], [2, 3]]}, "must be an array"),
        ({"a": np.ma.masked_equal(IDS, 2)}, "masked"),
        ({"a": IDS[:, None]}, "er.Ragged"),
        ({"a": 3}, "must be a vector"),
        ({"a": IDS, "b": IDS[:2]}, "'a' has 3 and 'b' has 2"),
        ({"c": IDS}, "feature 'c'"),
        ({}, "empty"),
        (IDS, "must be an er.Batch"),
    ],
)
def test_a_bad_batch_is_refused(engine, batch, message):
    features = (
        2
        if "b" in (batch.keys if isinstance(batch, er.Batch) else list(batch) if isinstance(batch, dict) else [])
        else 1
    )
    size = len(batch["a"].offsets) - 1 if isinstance(batch, dict) and isinstance(batch.get("a"), er.Ragged) else 3
    out = ones(max(size, 0), 4 * features)
    for call in (engine.lookup, lambda b: engine.lookup(b, out=out), lambda b: engine.apply_gradients(b, out)):
        with pytest.raises(er.InvalidArgumentError, match=message):
            call(batch)
    assert (out == 1).all()


def test_a_fault_deep_in_a_large_batch_is_found_before_any_row_changes(engine):
    ids, offsets = np.zeros(200_000, np.int64), np.arange(0, 200_001, 2)
    for array, position, message in ((ids, 199_999, "position 199999"), (offsets, 77_777, "never decrease")):
        array[position] = -1
        with pytest.raises(er.InvalidArgumentError, match=message):
            engine.apply_gradients({"a": np.ones(100_000, np.int64), "b": er.Ragged(ids, offsets)}, ones(100_000, 8))


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (ones(3, 4), r"shape \[3, 8\], but has shape \[3, 4\]"),
        (ones(24), "shape"),
        (np.ones((3, 8)), "float32, not float64"),
        (None, "NoneType"),
        ({"a": ones(3, 4)}, "'b' is in the batch, but has no gradient"),
        ({"a": ones(3, 4), "b": ones(2, 4)}, "gradient of 'b'"),
        ({"a": ones(3, 4), "b": ones(3, 4), "c": ones(3, 4)}, "no such feature"),
    ],
)
def test_bad_gradients_are_refused(engine, gradients, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.apply_gradients(GOOD, gradients)


@pytest.mark.parametrize(
    "out", [ones(3, 4), np.ones((3, 8)), ones(8, 3).T, np.broadcast_to(ones(8), (3, 8)), ones(3, 8).tolist()]
)
def test_an_unusable_out_is_refused(engine, out):
    with pytest.raises(er.InvalidArgumentError, match="out must"):
        engine.lookup(GOOD, out=out)


def test_out_may_not_overwrite_the_batch(engine):
    out = np.zeros((3, 4), np.float32)
    with pytest.raises(er.InvalidArgumentError, match="shares memory"):
        engine.lookup({"a": out.view(np.int32)[0, :3]}, out=out)


def counting(words):
    words[:] = np.arange(len(words))
    return words


@pytest.mark.parametrize(
    ("size", "batch_in"),
    [
        (3, lambda words: {"a": words[:6:2]}),
        (3, lambda words: {"a": er.Ragged(IDS, [0, 1, 2, 3], words.view(np.float32)[:6:2])}),
        (3, lambda words: {"a": words[:3], **dict.fromkeys("bcd", np.int32(IDS))}),
        (40_000, lambda words: er.Batch(["a"], np.zeros(40_000, int), counting(words[:40_001]))),
    ],
    ids=["strided ids", "strided weights", "joined ids", "dropped offsets"],
)
def test_out_may_not_overwrite_arrays_that_the_kernels_do_not_read(size, batch_in):
    words = np.zeros(16 * size, np.int32)
    batch, before = batch_in(words), words.copy()
    engine = engine_of(features="abcd")
    width = engine.lookup(batch).array.shape[1]
    with pytest.raises(er.InvalidArgumentError, match="shares memory"):
        engine.lookup(batch, out=words.view(np.float32)[: size * width].reshape(size, width))
    np.testing.assert_array_equal(words, before)


@pytest.mark.parametrize(
    ("table", "state", "shard", "message"),
    [
        ("c", {"parameters": ones(8, 4)}, {}, "'a', 'b'"),
        ("a", {"parameters": ones(8, 4), "momenta": ones(8, 4)}, {}, "velocities"),
        ("a", {"parameters": ones(8, 4), "momenta": ones(8, 4), "velocities": ones(8, 3)}, {}, "'velocities'"),
        ("a", {"parameters": np.ones((8, 4))}, {}, "float32"),
        ("a", ones(8, 4), {}, "a dict"),
        ("a", {"parameters": ones(8, 4)}, {"num_shards": 3, "shard_id": 2}, r"shape \[2, 4\]"),
        ("a", {"parameters": ones(8, 4)}, {"num_shards": 0}, "num_shards"),
        ("a", {"parameters": ones(8, 4)}, {"shard_id": 1}, "shard_id"),
        ("a", {"parameters": ones(8, 4)}, {"sharding_strategy": "hash"}, "sharding_strategy"),
    ],
)
def test_a_bad_load_is_refused(engine, table, state, shard, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.load(table, state, **shard)


@pytest.mark.parametrize("bags", [IDS, ragged([1], weights=[1])])
def test_a_sequence_takes_only_unweighted_bags(bags):
    with pytest.raises(er.InvalidArgumentError, match="is a sequence"):
        engine_of(max_sequence_length=2).lookup({"x": bags})


def table(name="t", **fields):
    return er.TableConfig(name, **{"vocabulary_size": 8, "dim": 4} | fields)


def engine_with(*tables, **options):
    return er.Embedding({f"f{i}": er.FeatureConfig(table) for i, table in enumerate(tables)}, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: table(""), "name"),
        (lambda: table(dim=0), "Table 't': dim must be at least 1"),
        (lambda: table(vocabulary_size=1e6), "vocabulary_size must be an integer"),
        (lambda: table(combiner="max"), "combiner"),
        (lambda: table(optimizer=er.optimizers.SGD), "optimizer"),
        (lambda: table(initializer=np.zeros), "initializer"),
        (lambda: table(optimizer=er.optimizers.FrequencyEstimator()), "dim must be 1"),
        (lambda: er.QuantizationConfig(num_buckets=1, lower=0, upper=1), "num_buckets"),
        (lambda: er.QuantizationConfig(num_buckets=2, lower=1, upper=1), "upper"),
        (lambda: er.FeatureConfig("t"), "TableConfig"),
        (lambda: er.FeatureConfig(table(), invalid_ids="clip"), "invalid_ids"),
        (lambda: er.FeatureConfig(table(), padding_id=-1), "padding_id"),
        (lambda: er.Embedding({}), "at least one"),
        (lambda: er.Embedding({"x": table()}), "FeatureConfig"),
        (lambda: engine_with(table(), table(dim=5)), "configurations differ"),
        (lambda: engine_with(table(), device="tpu"), "device"),
        (lambda: engine_with(table(), seed=0.5), "seed"),
        *(
            (lambda n=n: engine_with(table(), table("huge", vocabulary_size=n)), "largest is 'huge'")
            for n in (2**40, 2**70)
        ),
        (lambda: engine_with(table(dim=2**62)), "bytes of memory"),
        (lambda: engine_of(max_sequence_length=2**30).lookup({"x": ragged(*[[]] * 100_000)}), "bytes"),
        (lambda: er.set_num_threads(0), "threads"),
    ],
)
def test_a_bad_configuration_is_refused(make, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        make()
