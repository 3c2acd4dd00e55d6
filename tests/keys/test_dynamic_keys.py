import copy
import dataclasses
import os

import numpy as np
import pyarrow as pa
import pytest
from engines import BUILT_IN, UNIT_SGD, dim_for, ones, ragged

import embedrock as er

ADAM = er.optimizers.Adam(learning_rate=0.1)


def table_of(capacity=4, *, name="t", dim=4, optimizer=ADAM, combiner="sum", **policy):
    keys = er.DynamicKeys(**policy)
    return er.TableConfig(name, vocabulary_size=capacity, dim=dim, optimizer=optimizer, combiner=combiner, keys=keys)


def engine_of(table, device="cpu", **options):
    return er.Embedding({"x": er.FeatureConfig(table, **options)}, device=device)


def train(engine, *batches):
    for keys in batches:
        engine.apply_gradients({"x": keys}, ones(len(keys), engine.features["x"].table.dim))
    return engine


def everything(engine):
    state = engine.__getstate__()
    return state["tables"], state["counts"]


@pytest.mark.parametrize("policy", [{}, {"min_count": 2, "evict": "lfu"}])
def test_evaluation_on_a_full_table_gives_zeros_and_changes_nothing(policy, device):
    engine = train(engine_of(table_of(**policy), device), [1, 2, 3, 4], [1, 2, 3, 4])
    before = everything(engine)
    np.testing.assert_array_equal(engine.lookup({"x": np.arange(100, 200)}).array, np.zeros((100, 4)))
    assert engine.lookup({"x": [1, 2, 3, 4]}).array.all()
    np.testing.assert_equal(everything(engine), before)


@pytest.mark.parametrize(
    ("evict", "keys", "message"),
    [
        ("lru", [5, 6, 7, 8, 9], r"needs 5 rows of table 't' at once \(5 for new keys\), but its capacity is 4"),
        ("lfu", [1, 1, 2, 7, 8, 9], r"needs 5 rows of table 't' at once \(3 for new keys\)"),
        (None, [8, 9], "Table 't' is full: it holds 3 keys of its capacity of 4, and the batch brings 2 new"),
    ],
)
def test_a_batch_that_does_not_fit_changes_no_table(evict, keys, message, device):
    tables = {"roomy": table_of(100, name="roomy", min_count=2), "x": table_of(evict=evict)}
    tables["plain"] = er.TableConfig("plain", vocabulary_size=10, dim=4, optimizer=ADAM)
    engine = er.Embedding({name: er.FeatureConfig(table) for name, table in tables.items()}, device=device)
    before = everything(train(engine, [1, 2, 3]))
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.apply_gradients(dict.fromkeys(tables, keys), ones(len(keys), 12))
    np.testing.assert_equal(everything(engine), before)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": [7, 8], "plain": [0, 10]}, "Feature 'plain' has id 10"),
        (er.Batch(["x", "plain"], np.array([-7, 8, 0, -1]), None), "Feature 'plain' has id -1"),
        ({"x": er.Ragged([7, 8, 9], [0, 4, 3])}, "offsets must never decrease"),
        (er.Batch(["x", "plain"], np.array([7, 8, 1]), np.int32([0, 1, 9, 2, 3])), "offsets must never decrease"),
        ({"x": ["a", None]}, "Feature 'x': keys must be all integers or all strings, but position 1 has None"),
        ({"x": [1, "a"]}, "position 0 has 1"),
        ({"x": [1.5, 2.0]}, "must be int32 or int64"),
        ({"x": [1, 2], "plain": ["a", "b"]}, "Feature 'plain': ids must be int32 or int64"),
    ],
)
def test_a_bad_batch_admits_nothing(batch, message, device):
    plain = er.TableConfig("plain", vocabulary_size=10, dim=4, optimizer=ADAM)
    engine = er.Embedding({"x": er.FeatureConfig(table_of()), "plain": er.FeatureConfig(plain)}, device=device)
    before, width = everything(engine), 4 * len(batch.keys if isinstance(batch, er.Batch) else batch)
    for call in (engine.lookup, lambda batch: engine.apply_gradients(batch, ones(2, width))):
        with pytest.raises(er.InvalidArgumentError, match=message):
            call(batch)
    np.testing.assert_equal(everything(engine), before)


def test_a_skipped_step_admits_nothing():
    engine = engine_of(table_of())
    assert not engine.apply_gradients({"x": [1]}, np.nan * ones(1, 4), skip_nonfinite=True)
    assert engine.key_counts["t"] == {"held": 0, "admitted": 0, "evicted": 0}


@pytest.mark.parametrize("kind", BUILT_IN)
def test_a_key_trains_as_the_plain_row_of_its_number_even_in_a_reused_row(kind):
    dim, options = dim_for(kind, 5), {"optimizer": kind(), "combiner": "mean"}
    keyed = train(engine_of(table_of(3, dim=dim, **options)), [-1, -2, -3])
    plain = train(engine_of(er.TableConfig("t", vocabulary_size=50, dim=dim, **options)), [0])
    batch = {"x": ragged([40, 7], [], [7, 21, 7], weights=[1, 2, 3, 4, 5])}
    gradient = np.random.default_rng(0).standard_normal((3, dim), np.float32)
    for engine in (keyed, plain, keyed, plain):
        engine.apply_gradients(batch, gradient)
    state = keyed.retrieve("t")
    keys = state.pop("keys")
    assert sorted(keys) == [7, 21, 40]
    np.testing.assert_equal(state, {name: rows[keys] for name, rows in plain.retrieve("t").items()})


def test_an_unknown_key_is_a_row_of_zeros_in_means_and_sequences(device):
    table = table_of(optimizer=UNIT_SGD, combiner="mean", dim=1, min_count=9)
    features = {"x": er.FeatureConfig(table), "seq": er.FeatureConfig(table, max_sequence_length=2)}
    engine = er.Embedding(features, device=device)
    engine.load("t", {"keys": [5], "parameters": [[8.0]]})
    engine.apply_gradients({"x": ragged([99, 5])}, 4 * ones(1, 1))
    assert engine.lookup({"x": ragged([99, 5]), "seq": ragged([99, 5])}).array.tolist() == [[3, 0, 6]]


def test_a_rule_that_visits_every_row_leaves_unknown_keys_at_zero(device):
    optimizer = er.optimizers.Adam(lazy_adam=False, clip_weight_min=1.0)
    engine = train(engine_of(table_of(optimizer=optimizer, min_count=2), device), [1, 1, 2])
    assert engine.lookup({"x": [1, 2]}).array.any(axis=1).tolist() == [True, False]


def test_a_flood_of_rare_keys_admits_none():
    engine = engine_of(table_of(1000, dim=1, min_count=2))
    train(engine, *np.arange(400_000).reshape(20, -1), [-1], [-1])
    assert engine.retrieve("t")["keys"].tolist() == [-1]


def test_strings_have_the_published_hash_in_every_container():
    assert er.DynamicKeys.hash(["", "a", b"abc"]).view(np.uint64).tolist() == [
        0xEF46DB3751D8E999,
        0xD24EC4F1A98C6E5B,
        0x44BC2CF5AD770999,
    ]
    words = ["007", "7", "naïve ☃", ""]
    engine = train(engine_of(table_of(evict=None)), words)
    keys, expected = engine.retrieve("t")["keys"], engine.retrieve("t")["parameters"]
    np.testing.assert_array_equal(keys, er.DynamicKeys.hash(words))
    encoded = [word.encode() for word in words]
    arrays = [np.array(words, dtype) for dtype in (str, object, np.dtypes.StringDType())]
    strings = [*arrays, encoded, np.array(encoded), pa.array(words), pa.chunked_array([words[:1], words[1:]])]
    for form in strings:
        np.testing.assert_array_equal(er.DynamicKeys.hash(form), keys)
    for form in [*strings, keys.view(np.uint64), list(keys.view(np.uint64)), keys.tolist()]:
        for batch in ({"x": form}, {"x": er.Ragged(form, np.arange(5))}, er.Batch(["x"], form, None)):
            np.testing.assert_array_equal(engine.lookup(batch).array, expected)


def test_integers_of_any_width_are_the_same_keys_and_large_ones_stay_distinct():
    engine = train(engine_of(table_of(evict=None)), np.int32([-1, 5]), [2**64 - 1, 5], [2**63 + 1, 2**63, -1])
    assert engine.retrieve("t")["keys"].tolist() == [-1, 5, -(2**63) + 1, -(2**63)]


def test_load_replaces_the_keys_and_a_copy_goes_its_own_way(device):
    engine = train(engine_of(table_of(), device), [1, 2, 3])
    state, twin = engine.retrieve("t"), copy.deepcopy(engine)
    train(engine, [7, 8, 9]).load("t", state)
    np.testing.assert_equal(engine.retrieve("t"), twin.retrieve("t"))
    engine.load("t", {"keys": ["a", "b"], "parameters": ones(2, 4)})
    assert engine.lookup({"x": ["b", "c"]}).array[:, 0].tolist() == [1, 0]
    assert not engine.lookup({"x": [1]}).array.any()
    assert not engine.retrieve("t")["momenta"].any()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"parameters": ones(4, 4)}, "'keys' and 'parameters' alone"),
        ({"keys": [1, 1], "parameters": ones(2, 4)}, "the key 1 more than once"),
        ({"keys": [1, 2, 3, 4, 5], "parameters": ones(5, 4)}, "at most 4 keys"),
        ({"keys": [1], "parameters": ones(2, 4)}, r"must have shape \[1, 4\]"),
        ({"keys": [1], "parameters": ones(1, 4), "keys.usage": [0]}, "do not go with its keys"),
    ],
)
def test_a_bad_load_changes_nothing(state, message):
    engine = train(engine_of(table_of()), [1, 2, 3])
    before = everything(engine)
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.load("t", state)
    np.testing.assert_equal(everything(engine), before)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: er.DynamicKeys(min_count=0), "min_count must be at least 1"),
        (lambda: er.DynamicKeys(evict="fifo"), "evict must be 'lru', 'lfu' or None"),
        (lambda: er.DynamicKeys.hash("abc"), "list or a vector"),
        (lambda: er.DynamicKeys.hash({"a", "b"}), "list or a vector"),
        (lambda: er.TableConfig("t", vocabulary_size=4, dim=4, keys=True), "keys must be an er.DynamicKeys"),
        (lambda: table_of(2**31), "With DynamicKeys, vocabulary_size must be at most"),
        (lambda: er.FeatureConfig(table_of(), invalid_ids="drop"), "every id is a key"),
        (lambda: er.FeatureConfig(table_of(), padding_id=0), "every id is a key"),
        (lambda: engine_of(table_of()).retrieve("t", num_shards=2), "num_shards must be 1"),
    ],
)
def test_bad_configurations_are_refused(build, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        build()


def test_checkpoints_that_were_written_once_go_on_admitting_as_they_did():
    """The folder is never regenerated. Key 5 was seen once in it, and of 1, 2 and 3 the least used was 2."""
    engine = er.Embedding.restore(os.path.join(os.path.dirname(__file__), "format-1"))
    train(engine, [5, 6])
    assert engine.retrieve("t")["keys"].tolist() == [1, 5, 3]
    assert engine.key_counts["t"] == {"held": 3, "admitted": 4, "evicted": 1}


def test_an_update_is_right_whatever_happened_since_the_lookup_of_its_batch():
    def run(device):
        engine, other = (engine_of(table_of(optimizer=UNIT_SGD), device) for _ in range(2))
        keys = np.array([1, 2, 3])
        for between in [
            lambda: None,
            lambda: keys.fill(2),
            lambda: train(engine, [5, 6, 7, 8]),
            lambda: train(other, [9, 2]).lookup({"x": keys}),
            lambda: engine.load("t", {"keys": [2, 4], "parameters": ones(2, 4)}),
        ]:
            engine.lookup({"x": keys})
            between()
            yield train(engine, keys).retrieve("t")

    np.testing.assert_equal(list(run("cpu")), list(run("reference")))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_keys_past_the_end_of_a_sequence_are_not_sightings(dtype, device):
    options = {"dim": 1, "optimizer": UNIT_SGD, "combiner": "sum", "initializer": er.initializers.Constant(0)}
    keyed = er.TableConfig("t", vocabulary_size=6, keys=er.DynamicKeys(evict=None), **options)
    features = {
        "seq": er.FeatureConfig(keyed, max_sequence_length=2),
        "bag": er.FeatureConfig(keyed),
        "plain": er.FeatureConfig(er.TableConfig("p", vocabulary_size=2, **options)),
    }
    engine, gradient = er.Embedding(features, device=device), np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
    ids = np.array([10, 20, 97, 98, 30, 40, 50, 60, 0, 1], dtype)
    with pytest.raises(er.InvalidArgumentError, match="never decrease"):
        engine.apply_gradients(er.Batch(["seq", "bag"], ids, np.array([0, 5, 4, 8, 10], dtype)), gradient[:, :3])
    batch = er.Batch(list(features), ids, np.array([0, 4, 5, 8, 8, 9, 10], dtype))
    engine.lookup(batch)
    engine.apply_gradients(batch, gradient)
    assert engine.retrieve("t")["keys"].tolist() == [10, 20, 30, 40, 50, 60]
    assert engine.retrieve("t")["parameters"][:, 0].tolist() == [-1, -2, -5, -3, -3, -3]
    assert engine.retrieve("p")["parameters"][:, 0].tolist() == [-4, -8]


def test_simulated_quantization_leaves_unknown_keys_at_zero(device):
    levels = er.QuantizationConfig(num_buckets=2, lower=-1, upper=1)
    engine = engine_of(dataclasses.replace(table_of(dim=2), quantization_config=levels), device)
    engine.load("t", {"keys": [5], "parameters": [[0.25, -0.25]]})
    assert engine.lookup({"x": [5, 99]}).array.tolist() == [[1, -1], [0, 0]]


def test_the_history_of_an_lfu_table_goes_on_by_recency_in_an_lru_table():
    state = everything(train(engine_of(table_of(2, evict="lfu")), [1, 1, 1], [2]))[0]["t"]
    engine = engine_of(table_of(2, evict="lru"))
    engine.load("t", state)
    assert train(engine, [3]).retrieve("t")["keys"].tolist() == [3, 2]


def test_keys_that_waited_for_another_min_count_are_refused():
    state = everything(train(engine_of(table_of(min_count=2)), np.arange(50)))[0]["t"]
    with pytest.raises(er.InvalidArgumentError, match="or its min_count"):
        engine_of(table_of(min_count=4)).load("t", state)
