"""Enqueue, Recv and Send make a whole training step."""

import gc
import json
import weakref

import numpy as np
import pytest
from conformance import VECTORS, cases, tensor, tensors
from engines import counting_rows, engine_of, ones, state_of

import embedrock as er
from embedrock.raw_ops import EnqueueTPUEmbeddingArbitraryTensorBatch as enqueue
from embedrock.raw_ops import RecvTPUEmbeddingActivations as receive
from embedrock.raw_ops import SendTPUEmbeddingGradients as send

NO_INDICES, NO_WEIGHTS = np.zeros(0, np.int32), np.zeros(0, np.float32)


def engine_for(*input_shapes, mode="TRAINING", optimizer="stochastic_gradient_descent {}"):
    """One table, whose row i is [i + 1], trained at rate 1."""
    features = "".join(f"feature_descriptor {{ input_shape: {shape} }}" for shape in input_shapes)
    parameters = f"optimization_parameters {{ {optimizer} learning_rate {{ constant: 1 }} }}"
    engine = er.Embedding.from_tpu_config(
        f'table_descriptor {{ name: "t" vocabulary_size: 8 dimension: 1 {parameters} }} {features} mode: {mode}'
    )
    engine.load("t", {"parameters": counting_rows(8, 1)})
    return engine


def enqueue_ids(ids, mode="unspecified"):
    enqueue([NO_INDICES], [ids], [NO_WEIGHTS], mode)


def rows_of(engine):
    return engine.retrieve("t")["parameters"][:, 0].tolist()


def test_the_sample_trains_to_the_expected_state_through_the_ops(device):
    config = (VECTORS / "tpu_config" / "config.pb").read_bytes()
    training = json.loads((VECTORS / "tpu_config" / "training.json").read_text())
    engine = er.Embedding.from_tpu_config(config, device=device)
    for table, state in training["initial"].items():
        engine.load(table, tensors(state))
    count = len(engine.features)
    with engine.as_default():
        for step in training["steps"]:
            ids, gradients = tensors(step["ids"]), tensors(step["gradients"])
            enqueue([NO_INDICES] * count, [ids[name] for name in engine.features], [NO_WEIGHTS] * count, "unspecified")
            np.testing.assert_equal(receive(count, config), list(engine.lookup(ids).values()))
            send([gradients[name] for name in engine.features], list(np.float32(step["learning_rates"])), config)
    for table, state in training["final"].items():
        for slot, array in tensors(state).items():
            np.testing.assert_allclose(engine.retrieve(table)[slot], array, rtol=1e-5, atol=1e-5, err_msg=table)


@pytest.mark.parametrize("case", cases("lookups.jsonl"))
def test_the_ops_combiner_overrides_the_tables(case):
    table, weights = tensor(case["table"]), NO_WEIGHTS if case["weights"] is None else tensor(case["weights"])
    engine = engine_of(table, combiner="sqrtn" if case["combiner"] == "mean" else "mean", device="reference")
    with engine.as_default():
        enqueue(
            [tensor(case["offsets"])], [tensor(case["values"])], [weights], "training", combiners=[case["combiner"]]
        )
        (activations,) = receive(1, "")
        send([tensor(case["activation_gradients"])], [], "")
    np.testing.assert_allclose(activations, tensor(case["activations"]), rtol=1e-5, atol=1e-5)
    expected = table - tensor(case["table_gradient"])
    np.testing.assert_allclose(engine.retrieve("t")["parameters"], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("positions", "ids", "weights", "expected"),
    [
        (NO_INDICES, [3, 2, 1, 0], [], [4, 3, 2, 1]),
        (NO_INDICES.reshape(0, 2), [3, 2, 1, 0], np.array([1.0, 2, 3, 4]), [4, 6, 6, 4]),
        (NO_INDICES.reshape(0, 2), [], [], [0, 0, 0, 0]),
        ([0, 2, 2, 2, 3], [0, 1, 7], [], [3, 0, 0, 8]),
        ([[1, 1], [0, 0], [0, 0]], [7, 0, 1], [2, 1, 10], [21, 0, 0, 16]),
        (np.int32([[0, 1, 0], [0, 1, 1], [1, 0, 0]]), np.int32([0, 1, 7]), [], [0, 3, 8, 0]),
    ],
)
def test_every_form_of_input_is_summed_into_the_input_shape(positions, ids, weights, expected):
    with engine_for([2, 2]).as_default():
        enqueue([positions], [ids], [weights], b"inference")
        (activations,) = receive(1, "")
    np.testing.assert_array_equal(activations, np.float32(expected).reshape(2, 2, 1), strict=True)


def test_features_of_different_shapes_make_one_update():
    engine = engine_for([1], [1, 2], optimizer="adagrad {}")
    with engine.as_default():
        enqueue([NO_INDICES] * 2, [[1], [1, 1]], [NO_WEIGHTS] * 2, "train")
        send([np.ones_like(activations) for activations in receive(2, "")], [], "")
    assert engine.retrieve("t")["accumulators"][1, 0] == np.float32(9.1)


def test_an_older_configuration_gives_one_tensor_for_each_table():
    table = 'name: "t" vocabulary_size: 8 dimension: 3 num_features: 2 optimization_parameters { adagrad {} }'
    with er.Embedding.from_tpu_config(f"table_descriptor {{ {table} }} batch_size_per_tensor_core: 2").as_default():
        enqueue_ids([0, 1, 2, 3])
        assert [activations.shape for activations in receive(1, "")] == [(4, 3)]


def test_a_sequence_feature_keeps_its_axis():
    engine = engine_of(counting_rows(8, 1), max_sequence_length=2)
    with engine.as_default():
        enqueue([[0, 1, 4]], [[0, 1, 2, 3]], [[]], "training")
        assert receive(1, "")[0].tolist() == [[[1], [0]], [[2], [3]]]
        send([ones(2, 2, 1)], [], "")
    assert rows_of(engine)[:4] == [0, 1, 2, 4]


def test_batches_are_copied_and_leave_the_queue_in_order():
    engine, ids = engine_for([1]), np.array([0])
    with engine.as_default():
        for ids[0] in (2, 2, 5):
            enqueue_ids(ids)
        for expected in (3, 2, 6):
            assert receive(1, "")[0].item() == expected
            send([ones(1, 1)], [], "")
    assert rows_of(engine) == [1, 2, 1, 4, 5, 5, 7, 8]


def test_the_mode_decides_which_ops_a_batch_takes():
    engine = engine_for([1], mode="INFERENCE")
    with engine.as_default():
        with pytest.raises(er.InvalidArgumentError, match="No batch is waiting"):
            receive(1, "")
        enqueue_ids([0], "training")
        with pytest.raises(er.InvalidArgumentError, match="receive its activations first"):
            send([ones(1, 1)], [], "")
        receive(1, "")
        enqueue_ids([1])
        receive(1, "")
        with pytest.raises(er.InvalidArgumentError, match="in training mode"):
            send([ones(1, 1)], [], "")

        enqueue_ids([2], np.array(b"backward_pass_only"))
        with pytest.raises(er.InvalidArgumentError, match="backward_pass_only"):
            receive(1, "")
        send([ones(1, 1)], [], "")
        with pytest.raises(er.InvalidArgumentError, match="No batch is waiting for gradients"):
            send([ones(1, 1)], [], "")
    assert rows_of(engine) == [1, 2, 2, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embedding_indices": [[0, 8]]}, "Feature 'feature_0' has id 8"),
        ({"embedding_indices": [[0, 1, 2]]}, r"3 samples, but input_shape \[2\]"),
        ({"embedding_indices": [[[0], [1]]]}, "must be a vector"),
        ({"embedding_indices": [ones(2)]}, "int32 or int64"),
        ({"embedding_indices": [[0, 1], [0, 1]]}, "2 entries, but there are 1 features"),
        ({"embedding_indices": np.array([[0, 1]])}, "must be a list"),
        ({"aggregation_weights": [ones(3)]}, "as long or empty"),
        ({"aggregation_weights": [["a", "b"]]}, "aggregation_weights"),
        ({"sample_indices_or_row_splits": [[0, 3, 2]]}, "never decrease"),
        ({"sample_indices_or_row_splits": [[0, 1, 1]]}, "end at the number of ids"),
        ({"sample_indices_or_row_splits": [[[0], [2]]]}, r"sample \[2\], outside input_shape"),
        ({"sample_indices_or_row_splits": [[[0], [-1]]]}, r"sample \[-1\], outside input_shape"),
        ({"sample_indices_or_row_splits": [[[0]]]}, r"need coordinates of shape \[2, 1\]"),
        ({"sample_indices_or_row_splits": [np.int64(0)]}, "rank 1 or 2"),
        ({"mode_override": "serving"}, "mode_override"),
        ({"combiners": ["max"]}, r"combiners\[0\]"),
        ({"combiners": ["sum", "sum"]}, "there are 1 tables"),
        ({"device_ordinal": 1}, "device_ordinal is 1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_batch_is_not_queued(change, message):
    good = {
        "sample_indices_or_row_splits": [NO_INDICES],
        "embedding_indices": [[0, 1]],
        "aggregation_weights": [NO_WEIGHTS],
        "mode_override": "training",
    }
    with engine_for([2]).as_default():
        with pytest.raises(er.InvalidArgumentError, match=message):
            enqueue(**good | change)
        enqueue_ids([4, 5])
        assert receive(1, "")[0].tolist() == [[5], [6]]


def test_a_refused_receive_or_send_can_be_tried_again():
    engine = engine_of(counting_rows(8, 1), optimizer=er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)))
    before = state_of(engine)
    with engine.as_default():
        enqueue_ids([0, 1])
        with pytest.raises(er.InvalidArgumentError, match="num_outputs is 2"):
            receive(2, "")
        receive(1, "")
        for gradients, rates, message in [
            ([], [1], "inputs has 0 entries"),
            ([ones(1, 2)], [1], r"shape \[2, 1\]"),
            ([np.ones((2, 1))], [1], "float32"),
            ([ones(2, 1)], [], "0 rates"),
            ([ones(2, 1)], [1, 1], "2 rates"),
        ]:
            with pytest.raises(er.InvalidArgumentError, match=message):
                send(gradients, rates, "")
        np.testing.assert_equal(state_of(engine), before)
        send([ones(2, 1)], [0.5], "")
    assert rows_of(engine)[:3] == [0.5, 1.5, 3]


def test_a_queue_does_not_keep_its_engine_alive():
    with engine_for([1]).as_default() as engine:
        enqueue_ids([0])
    tables = weakref.ref(engine._engine.state)
    del engine
    gc.collect()
    assert tables() is None


def test_gradients_that_could_be_for_either_of_two_batches_are_refused():
    with engine_for([1]).as_default() as engine:
        for id in (0, 7):
            enqueue_ids([id])
            receive(1, b"")
        with pytest.raises(er.InvalidArgumentError, match="2 training batches"):
            send([ones(1, 1)], [], b"")
        for id, mode in ((4, "inference"), (3, "training")):
            enqueue_ids([id], mode)
            receive(1, b"")
        send([ones(1, 1)], [], b"")
    assert rows_of(engine) == [1, 2, 3, 3, 5, 6, 7, 8]


def test_an_input_shape_too_large_for_memory_is_refused():
    with engine_for([2_000_000, 2_000_000]).as_default(), pytest.raises(er.InvalidArgumentError, match="input_shape"):
        enqueue([np.zeros((1, 2), np.int32)], [[0]], [NO_WEIGHTS], "unspecified")
