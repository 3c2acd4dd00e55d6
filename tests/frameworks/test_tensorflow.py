"""`TPUEmbedding` beside TensorFlow's own `TPUEmbeddingForServing`."""

import numpy as np
import pytest
from conformance import VECTORS

import embedrock as er

tf = pytest.importorskip("tensorflow")
api = tf.tpu.experimental.embedding

from embedrock.tensorflow import TPUEmbedding  # noqa: E402

ERRORS = er.InvalidArgumentError, tf.errors.InvalidArgumentError
BAGS = [[1, 2, 2], [], [7], [0, 5, 6, 3]]
RAGGED = tf.ragged.constant(BAGS, tf.int64)
WEIGHTS = tf.ragged.constant([[0.5, 2, -1], [], [0], [1, 3, 0.25, 1]])
SHUFFLED = tf.SparseTensor([[2, 0], [0, 3], [0, 0], [3, 1], [2, 2]], [4, 1, 2, 7, 4], [5, 4])


def table(optimizer=None, **options):
    return api.TableConfig(
        8, 3, **{"initializer": api.RowIdInitializer(1), "name": "t", "optimizer": optimizer} | options
    )


def one_feature(optimizer=None, **options):
    return TPUEmbedding(api.FeatureConfig(table(), **options), optimizer or api.SGD(1.0))


def column(embedding):
    return embedding.retrieve("t")["parameters"][:, 0].tolist()


def lookup(embedding, features, weights=None):
    embedding.enqueue(features, weights, training=False)
    return embedding.dequeue()


def step(embedding, features):
    embedding.enqueue(features)
    embedding.apply_gradients(tf.nest.map_structure(tf.ones_like, embedding.dequeue()))


@pytest.fixture(params=["eager", "graph"])
def run(request):
    return (lambda f: f) if request.param == "eager" else tf.function


INPUTS = {
    "dense": (tf.constant([3, 0, 3]), None, {}),
    "dense matrix": (tf.constant([[3, 0], [7, 7]], tf.int64), None, {}),
    "ragged": (RAGGED, None, {}),
    "ragged int32": (tf.cast(RAGGED, tf.int32).with_row_splits_dtype(tf.int32), None, {}),
    "ragged weighted": (RAGGED, WEIGHTS, {}),
    "ragged sequence": (RAGGED, None, {"max_sequence_length": 3}),
    "ragged reshaped": (RAGGED, WEIGHTS, {"output_shape": [2, 2]}),
    "ragged sequence by its output shape": (RAGGED, None, {"output_shape": [4, 2]}),
    "sparse": (RAGGED.to_sparse(), None, {}),
    "sparse weighted": (RAGGED.to_sparse(), WEIGHTS.to_sparse(), {}),
    "sparse unvalidated": (RAGGED.to_sparse(), (WEIGHTS + 3).to_sparse(), {"validate_weights_and_indices": False}),
    "sparse with negative ids": ((RAGGED - 2).to_sparse(), None, {}),
    "sparse sequence with gaps": (tf.sparse.reorder(SHUFFLED), None, {"max_sequence_length": 3}),
    "sparse of rank 3": (tf.sparse.reshape(RAGGED.to_sparse(), [2, 4, 2]), None, {}),
    "sparse and empty": (tf.SparseTensor(np.zeros((0, 2), np.int64), np.zeros(0, np.int64), [2, 2]), None, {}),
}


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("case", INPUTS)
def test_activations_and_gradients_are_those_of_the_serving_lookup(run, case, combiner):
    ids, weights, options = INPUTS[case]
    config = api.FeatureConfig(table(combiner=combiner), **options)
    ours, theirs = TPUEmbedding(config, api.SGD(1.0)), api.TPUEmbeddingForServing(config, None)
    rows = theirs.embedding_tables[config.table]
    with tf.GradientTape() as tape:
        expected = theirs(ids, weights)
        loss = tf.reduce_sum(tf.sin(expected))

    @run
    def train(ids, weights):
        ours.enqueue(ids, weights)
        found = ours.dequeue()
        assert found.shape.is_compatible_with(expected.shape)
        ours.apply_gradients(tf.cos(found))
        return found

    np.testing.assert_allclose(train(ids, weights), expected, rtol=1e-6, strict=True)
    gradient = np.nan_to_num(tf.convert_to_tensor(tape.gradient(loss, rows)))
    np.testing.assert_allclose(ours.retrieve("t")["parameters"], rows - gradient, atol=1e-5)  # float32 sums


def test_sparse_indices_may_come_in_any_order(run):
    embedding, weights = one_feature(), SHUFFLED.with_values([1.0, 2, 3, 4, 5])
    in_order = lookup(embedding, tf.sparse.reorder(SHUFFLED), tf.sparse.reorder(weights))
    np.testing.assert_allclose(run(lookup)(embedding, SHUFFLED, weights), in_order, rtol=1e-6)


def test_a_last_axis_of_one_is_dropped_as_on_a_tpu_once_the_shapes_are_given():
    embedding, ids = one_feature(), tf.constant([[1], [2]])
    with pytest.warns(UserWarning, match="A TPU drops it"):
        assert lookup(embedding, ids).shape == (2, 1, 3)
    embedding.build(per_replica_batch_size=2)
    assert lookup(embedding, ids).shape == lookup(one_feature(output_shape=[2]), ids).shape == (2, 3)


def test_nests_keep_their_structure_and_name_tables_as_tensorflow_does(run):
    def nest():
        first, second = table(name=None), table(name=None, initializer=tf.zeros_initializer())
        return {"z": [api.FeatureConfig(first), api.FeatureConfig(second)], "a": (api.FeatureConfig(second),)}

    ours, theirs, ids = (
        TPUEmbedding(nest(), None),
        api.TPUEmbeddingForServing(nest(), None),
        {"z": [RAGGED, tf.constant([4])], "a": (RAGGED,)},
    )
    tf.nest.map_structure(np.testing.assert_allclose, run(lookup)(ours, ids), theirs(ids))
    assert [x.name for x in ours.embedding_tables] == [x.name for x in theirs.embedding_tables]
    assert not ours.retrieve("table_0")["parameters"].any()


def test_a_loop_in_a_graph_keeps_its_order_and_follows_each_schedule():
    rate, calls = tf.Variable(0.0), []
    tables = table(api.SGD(lambda: rate * 1)), table(api.SGD(lambda: calls.append(1) or float(len(calls))), name="u")
    embedding = TPUEmbedding([api.FeatureConfig(each) for each in tables], None)

    @tf.function
    def train(batches):
        total, iterator = 0.0, iter(batches)
        embedding.enqueue([next(iterator)] * 2)
        for ids in iterator:
            rate.assign_add(1)
            found = embedding.dequeue()
            embedding.enqueue([ids] * 2)  # the next batch, as a pipelined loop does
            embedding.apply_gradients([tf.ones_like(x) for x in found])
            total += found[0][0, 0]
        return total

    assert train(tf.data.Dataset.from_tensors([7]).repeat(4)) == 8 + 7 + 5
    assert embedding.retrieve("u")["parameters"][7, 0] == 8 - sum(range(len(calls) - 2, len(calls) + 1))


def test_batches_of_any_size_may_be_enqueued_outside_the_graph():
    embedding = one_feature(max_sequence_length=2)
    dequeue = tf.function(embedding.dequeue)
    for size in (4, 1):
        embedding.enqueue(RAGGED[:size], training=tf.constant(False))
        assert dequeue().shape == (size, 2, 3)


def test_a_gradient_may_be_sliced_or_missing(run):
    embedding = TPUEmbedding([api.FeatureConfig(table())] * 2, api.Adam(1.0))
    step(embedding, [tf.constant([0])] * 2)
    before = column(embedding)

    @run
    def train(watched):
        embedding.enqueue([tf.constant([1, 2]), tf.constant([0, 0, 0])])
        with tf.GradientTape() as tape:
            found = embedding.dequeue()
            tape.watch(found if watched else [])
            loss = tf.gather(found[0], [1])
        embedding.apply_gradients(tape.gradient(loss, found))

    with pytest.warns(UserWarning, match="gradient of None"):
        train(True)
    assert [now != old for now, old in zip(column(embedding), before, strict=True)][:3] == [False, False, True]
    with pytest.raises(er.InvalidArgumentError, match=r"tape\.watch"):
        train(False)


def test_every_option_of_an_optimizer_is_followed():
    options = {"clipvalue": (-0.5, 0.25), "clip_weight_max": 7.5, "weight_decay_factor": 0.1, "learning_rate": 0.5}
    options |= {"multiply_weight_decay_factor_by_learning_rate": True, "beta_1": 0.5, "lazy_adam": False}
    levels = {"num_buckets": 3, "lower": 0.0, "upper": 8.0}
    found = TPUEmbedding(
        api.FeatureConfig(table(quantization_config=api.QuantizationConfig(**levels))), api.Adam(**options)
    )
    (config,) = (feature.table for feature in found.features.values())
    assert (config.optimizer, config.quantization_config) == (
        er.optimizers.Adam(**options),
        er.QuantizationConfig(**levels),
    )


@pytest.mark.parametrize(
    ("config", "optimizer", "message"),
    [
        (api.FeatureConfig(table()), "adam", "must be one of"),
        (api.FeatureConfig(table()), api.Adagrad(slot_variable_creation_fn=print), "slot_variable_creation_fn"),
        (api.FeatureConfig(table(dtype=tf.int32)), None, "float32"),
        (api.FeatureConfig(table(), output_shape=[None, 2]), None, "every size"),
        ([api.FeatureConfig(table()), api.FeatureConfig(table())], None, "different names"),
        ({"x": table()}, None, "FeatureConfig"),
    ],
)
def test_what_cannot_be_followed_is_refused(config, optimizer, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        TPUEmbedding(config, optimizer)


@pytest.mark.parametrize(
    ("ids", "weights", "options", "message"),
    [
        (tf.constant([1.0]), None, {}, "integers"),
        (tf.constant([1]), tf.constant([1.0]), {}, "Dense ids take none"),
        (RAGGED, WEIGHTS[::-1], {}, "same indices or row splits"),
        (RAGGED, None, {"output_shape": [6]}, "not a multiple"),
        (tf.constant([1]), None, {"output_shape": [2]}, "do not fill"),
        (tf.constant([1]), None, {"max_sequence_length": 2}, "too few axes"),
        (RAGGED[None], None, {}, "rank 2"),
        ([RAGGED], None, {}, "nested as"),
        (tf.SparseTensor([[3, 0]], [1], [2, 2]), None, {}, "outside"),
    ],
)
def test_a_bad_batch_is_refused_and_not_queued(run, ids, weights, options, message):
    embedding = one_feature(**options)
    with pytest.raises(ERRORS, match=message):
        run(embedding.enqueue)(ids, weights)
    with pytest.raises(ERRORS, match="No batch is waiting"):
        run(embedding.dequeue)()


def test_xla_is_refused():
    with pytest.raises(er.InvalidArgumentError, match="jit_compile"):
        tf.function(step, jit_compile=True)(one_feature(), tf.constant([1]))


def restored(embedding, path):
    return tf.train.Checkpoint(embedding=embedding).restore(path)


@pytest.mark.parametrize("kind", [api.TPUEmbeddingForServing, api.TPUEmbedding])
def test_a_checkpoint_moves_both_ways(kind, tmp_path):
    def config():
        return {"x": api.FeatureConfig(table(name="a/b.c"))}

    ours, theirs, back = (
        TPUEmbedding(config(), api.Adam()),
        kind(config(), api.Adam()),
        TPUEmbedding(config(), api.Adam()),
    )
    theirs.build()
    step(ours, {"x": RAGGED})
    paths = [tf.train.Checkpoint(embedding=ours).save(str(tmp_path / "ours"))]
    restored(theirs, paths[0]).assert_consumed()
    paths.append(tf.train.Checkpoint(embedding=theirs).save(str(tmp_path / "theirs")))
    restored(back, paths[1]).assert_consumed()
    assert tf.train.list_variables(paths[0]) == tf.train.list_variables(paths[1])
    np.testing.assert_equal({name: x.numpy() for name, x in theirs._variables["a/b.c"].items()}, ours.retrieve("a/b.c"))
    np.testing.assert_equal(back.retrieve("a/b.c"), ours.retrieve("a/b.c"))


def test_a_checkpoint_has_the_rows_of_its_moment_in_a_graph_and_in_the_background(tmp_path):
    embedding, other = one_feature(), one_feature()
    checkpoint, later = tf.train.Checkpoint(embedding=embedding), tf.train.CheckpointOptions(enable_async=True)
    write = tf.function(lambda: checkpoint.write(str(tmp_path / "ckpt")))
    for save in (write, write, *[lambda: checkpoint.write(str(tmp_path / "ckpt"), later)] * 2):
        save()
        expected = column(embedding)
        step(embedding, tf.constant([1]))
        checkpoint.sync()
        tf.train.Checkpoint(embedding=other).read(str(tmp_path / "ckpt"))
        assert column(other) == expected


def test_rows_that_are_restored_without_their_slots_survive_ftrl(tmp_path):
    serving = api.TPUEmbeddingForServing(api.FeatureConfig(table(initializer=api.RowIdInitializer(5))), None)
    serving.build()
    embedding = one_feature(api.FTRL(1e-3))
    restored(embedding, tf.train.Checkpoint(embedding=serving).save(str(tmp_path / "ckpt")))
    step(embedding, tf.constant([0]))
    assert column(embedding)[0] == pytest.approx(5, abs=0.01)


def test_sparse_cores_checkpoint_is_never_restored_as_plain_rows():
    prefix = str(VECTORS / "sparsecore_checkpoint" / "ckpt-1")
    embedding = TPUEmbedding(api.FeatureConfig(api.TableConfig(32, 8, name="user")), api.Adagrad())
    with pytest.raises(er.InvalidArgumentError, match="load_tf_checkpoint"):
        restored(embedding, prefix)
    embedding.load_tf_checkpoint(prefix)
    assert embedding.retrieve("user")["parameters"][1, 0] == np.float32(0.099)


def test_a_saved_model_holds_the_rows_or_is_refused(tmp_path):
    config, signature = api.FeatureConfig(table(), max_sequence_length=2), [tf.RaggedTensorSpec([4, None], tf.int64)]
    module = tf.Module()
    module.embedding = embedding = TPUEmbedding(config, api.SGD(1.0))
    module.serve = tf.function(
        lambda x: api.serving_embedding_lookup(x, None, embedding.embedding_tables, config), signature
    )
    for _ in range(2):
        step(embedding, RAGGED)
        tf.saved_model.save(module, str(tmp_path))
        for each in (module, tf.saved_model.load(str(tmp_path))):
            np.testing.assert_array_equal(each.serve(RAGGED), lookup(embedding, RAGGED))

    module.serve = tf.function(lambda x: lookup(embedding, x), signature)
    with pytest.raises(er.InvalidArgumentError, match="only point at this process"):
        tf.saved_model.save(module, str(tmp_path))
    traced = tf.function(lambda x: lookup(embedding, tf.RaggedTensor.from_tensor(x)))
    with pytest.raises(AssertionError, match="a_SavedModel_cannot_hold"):
        tf.saved_model.save(tf.Module(), str(tmp_path), traced.get_concrete_function(tf.TensorSpec([2, 2], tf.int64)))


def test_tables_that_were_read_before_saving_are_refused(tmp_path):
    module = tf.Module()
    module.embedding = one_feature()
    (held,) = module.embedding.embedding_tables.values()
    module.serve = tf.function(lambda x: tf.gather(held, x), [tf.TensorSpec([2], tf.int64)])
    with pytest.raises(AssertionError, match="a_SavedModel_cannot_hold"):
        tf.saved_model.save(module, str(tmp_path))


def test_a_dequeue_of_another_shape_leaves_the_batch_in_the_queue():
    embedding = one_feature()
    traced = tf.function(embedding.dequeue).get_concrete_function()
    embedding.enqueue(tf.constant([[1, 2]]))
    with pytest.raises(ERRORS, match="was traced with"):
        traced()
    assert embedding.dequeue().shape == (1, 2, 3)


def test_build_takes_an_output_shape_from_the_input_shape():
    embedding = one_feature()
    embedding.build(per_replica_input_shapes=tf.TensorShape([2, 2, 4]))
    np.testing.assert_array_equal(lookup(embedding, RAGGED), lookup(one_feature(output_shape=[2, 2]), RAGGED))


def test_after_build_a_last_axis_is_never_guessed():
    plain, sequence = one_feature(), one_feature(max_sequence_length=1)
    for embedding in (plain, sequence):
        embedding.build(per_replica_batch_size=2)
    assert lookup(sequence, tf.constant([[1], [2]])).shape == (2, 1, 3)
    with pytest.raises(er.InvalidArgumentError, match="unknown size"):
        tf.function(lambda x: lookup(plain, x)).get_concrete_function(tf.TensorSpec([None, None], tf.int32))
