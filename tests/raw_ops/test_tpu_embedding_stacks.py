"""The older enqueue ops, and the pair that loads and retrieves all tables."""

import numpy as np
import pytest
from engines import counting_rows, state_of

import embedrock as er
from embedrock import raw_ops

NO_WEIGHTS = [[], [], []]


def engine_of(samples=(4, 1), features=""):
    """Tables "a" and "b", whose row i is i + 1, with so many samples for each of two examples."""
    tables = "".join(
        f"""table_descriptor {{ name: "{name}" vocabulary_size: 8 dimension: 1 num_features: {count}
            optimization_parameters {{ {optimizer} {{}} learning_rate {{ constant: 1 }} }} }}"""
        for name, count, optimizer in zip("ab", samples, ["stochastic_gradient_descent", "adagrad"], strict=True)
    )
    rest = features or "batch_size_per_tensor_core: 2"
    engine = er.Embedding.from_tpu_config(f"{tables} {rest} mode: TRAINING sharding_strategy: MOD")
    for name in "ab":
        engine.load(name, {"parameters": counting_rows(dim=1)})
    return engine


def received(count=2):
    return [x[..., 0].tolist() for x in raw_ops.RecvTPUEmbeddingActivations(count, "")]


def test_integer_and_sparse_batches_have_a_vector_for_each_table():
    with engine_of((2, 1)).as_default():
        raw_ops.EnqueueTPUEmbeddingIntegerBatch([[0, 1, 2, 3], [7, 7]], "inference")
        raw_ops.EnqueueTPUEmbeddingSparseBatch([[3, 0, 3], []], [[0, 4, 2], [1, 2]], [[1, 1, 3], []], "inference")
        raw_ops.EnqueueTPUEmbeddingSparseBatch([[3, 3], []], [[0, 2], []], [[], []], "inference", 0, ["mean", "sum"])
        assert [received() for _ in range(3)] == [
            [[1, 2, 3, 4], [8, 8]],
            [[5, 0, 0, 10], [2, 3]],
            [[0, 0, 0, 2], [0, 0]],
        ]


IDS, SPLITS = [[1, 2, 3], [6, 7], [0, 4, 5, 6, 7]], [[0, 2, 3], [], [0, 1, 5]]
INDICES = [[0, 0, 1], [], [[0, 0], [1, 0], [1, 1], [1, 2], [1, 3]]]
OPTIONS = {"mode_override": "training", "table_ids": [0, 1, 0], "max_sequence_lengths": [0, 0, 3]}
ENQUEUES = {
    "sparse": lambda: raw_ops.EnqueueTPUEmbeddingSparseTensorBatch(INDICES, IDS, NO_WEIGHTS, **OPTIONS),
    "ragged": lambda: raw_ops.EnqueueTPUEmbeddingRaggedTensorBatch(SPLITS, IDS, NO_WEIGHTS, **OPTIONS),
    "dynamic": lambda: raw_ops.DynamicEnqueueTPUEmbeddingRaggedTensorBatch(
        SPLITS, IDS, NO_WEIGHTS, device_ordinal=np.array(0), **OPTIONS
    ),
}


@pytest.mark.parametrize("form", ENQUEUES)
def test_a_tables_inputs_are_stacked_example_by_example(form):
    with engine_of().as_default() as engine:
        ENQUEUES[form]()
        assert received() == [[5, 1, 0, 0, 4, 5, 6, 7], [7, 8]]
        raw_ops.SendTPUEmbeddingGradients(
            [np.arange(8, dtype=np.float32)[:, None], np.ones((2, 1), np.float32)], [], ""
        )
    assert engine.retrieve("a")["parameters"][:, 0].tolist() == [0, 2, 3, 0, 0, 0, 0, 8]


@pytest.mark.parametrize("form", ENQUEUES)
def test_with_a_feature_for_each_input_nothing_is_stacked(form):
    shapes = [(0, [2]), (1, [2]), (0, [2, 3])]
    features = "".join(f"feature_descriptor {{ table_id: {table} input_shape: {shape} }}" for table, shape in shapes)
    with engine_of(features=features).as_default():
        ENQUEUES[form]()
        assert received(3) == [[5, 4], [7, 8], [[1, 0, 0], [5, 6, 7]]]


def test_an_input_may_have_several_rows_for_each_example():
    with engine_of((3, 1)).as_default():
        ids = [[0, 1, 2, 3], [4, 5], [6, 7]]
        raw_ops.EnqueueTPUEmbeddingRaggedTensorBatch(
            NO_WEIGHTS, ids, NO_WEIGHTS, "inference", [0, 0, 1], num_features=[2, 1, 1]
        )
        assert received() == [[1, 2, 5, 3, 4, 6], [7, 8]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table_ids": [0, 1]}, "table_ids has 2 entries"),
        ({"table_ids": [0, 2, 0]}, "table's id"),
        ({"table_ids": [0, 0, 0]}, "'b' has the features"),
        ({"max_sequence_lengths": [0, 0, 2]}, "there are 6 samples"),
        ({"sample_splits": [[0, 3], [], [0, 1, 5]]}, "same, whole number"),
        ({"sample_splits": [[0, 4, 3], [], [0, 1, 5]]}, "never decrease"),
        ({"embedding_indices": [[1, 2, 8], *IDS[1:]]}, "has id 8"),
    ],
)
def test_a_bad_batch_is_refused_and_not_queued(change, message):
    given = {"sample_splits": SPLITS, "embedding_indices": IDS, "aggregation_weights": NO_WEIGHTS} | OPTIONS
    with engine_of().as_default():
        with pytest.raises(er.InvalidArgumentError, match=message):
            raw_ops.EnqueueTPUEmbeddingRaggedTensorBatch(**given | change)
        with pytest.raises(er.InvalidArgumentError, match="No batch"):
            received()


def test_all_tables_travel_shard_by_shard_and_a_bad_load_changes_none():
    source, target = engine_of(), engine_of()
    source.apply_gradients(dict.fromkeys("ab", np.arange(8)), np.arange(16, dtype=np.float32).reshape(8, 2))
    for shard in range(3):
        with source.as_default():
            lists = raw_ops.RetrieveAllTPUEmbeddingParameters(2, "", 3, shard)
        with target.as_default():
            before = state_of(target)
            for bad in (lists._replace(auxiliary1=[[], []]), lists._replace(auxiliary2=lists.auxiliary1)):
                with pytest.raises(er.InvalidArgumentError, match="'b'"):
                    raw_ops.LoadAllTPUEmbeddingParameters(*bad, "", 3, shard)
            np.testing.assert_equal(state_of(target), before)
            raw_ops.LoadAllTPUEmbeddingParameters(*lists, "", 3, shard)
    assert [x.shape for x in lists.auxiliary1] == [(0, 0), (2, 1)]
    np.testing.assert_array_equal(lists.parameters[0], source.retrieve("a")["parameters"][2::3])
    np.testing.assert_equal(state_of(target), state_of(source))
