"""What a lookup gives and an update does, on tables small enough to check by hand. Row i holds i + 1."""

import numpy as np
import pytest
from engines import counting_rows, engine_of, ones, ragged, state_of

import embedrock as er

COMBINERS = ["sum", "mean", "sqrtn"]


def column(engine, slot="parameters"):
    return engine.retrieve("t")[slot][:, 0]


@pytest.mark.parametrize(("combiner", "pair"), [("sum", 5), ("mean", 2.5), ("sqrtn", 5 / np.sqrt(2))])
def test_empty_bags_give_zeros_and_no_gradient(combiner, pair, device):
    engine, batch = engine_of(combiner=combiner, device=device), {"x": ragged([], [1, 2], [], [3], [])}
    np.testing.assert_allclose(engine.lookup(batch)["x"][:, 0], [0, pair, 0, 4, 0], rtol=1e-6)
    engine.apply_gradients(batch, ones(5, 4))
    assert np.flatnonzero(column(engine) != np.arange(1, 9)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("bags", [0, 3, 100_000])
def test_a_batch_without_ids_gives_zeros_and_changes_nothing(bags, device):
    engine = engine_of(optimizer=er.optimizers.Adam(), device=device)
    engine.lookup({"x": np.ones(bags, np.int64)})  # leaves memory for the next result to be made of
    before, batch = state_of(engine), {"x": er.Ragged([], np.zeros(bags + 1, np.int32))}
    np.testing.assert_array_equal(engine.lookup(batch).array, np.zeros((bags, 4), np.float32), strict=True)
    assert engine.apply_gradients(batch, ones(bags, 4))
    np.testing.assert_equal(state_of(engine), before)


@pytest.mark.parametrize("weights", [[0, 0], [1, -1]])
@pytest.mark.parametrize("gradient", [1, np.nan])
def test_weights_that_sum_to_zero_give_no_output_and_no_gradient(weights, gradient, device):
    engine, batch = engine_of(combiner="mean", device=device), {"x": ragged([1, 2], weights=weights)}
    assert not engine.lookup(batch)["x"].any()
    engine.apply_gradients(batch, gradient * ones(1, 4))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], counting_rows())


def test_a_weighted_mean_shares_its_gradient(device):
    engine = engine_of(combiner="mean", device=device)
    engine.apply_gradients({"x": ragged([0, 1, 2, 3], weights=[1, 1, 1, 1])}, ones(1, 4))
    np.testing.assert_array_equal(column(engine), [0.75, 1.75, 2.75, 3.75, 5, 6, 7, 8])


def test_a_row_shared_by_features_is_updated_once(device):
    adagrad = er.optimizers.Adagrad(learning_rate=0.1, initial_accumulator_value=1e-12)
    engine = engine_of(optimizer=adagrad, features="ab", device=device)
    engine.apply_gradients({"a": [1], "b": [1]}, ones(1, 8))
    assert column(engine, "accumulators")[1] == 4
    assert column(engine)[1] == pytest.approx(1.9)


def test_odd_dims_leave_their_neighbours_alone(device):
    sgd = er.optimizers.SGD(learning_rate=1)
    tables = [er.TableConfig(f"t{dim}", vocabulary_size=8, dim=dim, optimizer=sgd) for dim in (1, 3, 17, 65, 300)]
    engine = er.Embedding({table.name: er.FeatureConfig(table) for table in tables}, device=device)
    before, batch = state_of(engine), {table.name: [3] for table in tables}
    expected = np.concatenate([state["parameters"][[3]] for state in before.values()], axis=1)

    np.testing.assert_array_equal(engine.lookup(batch).array, expected)
    engine.apply_gradients(batch, ones(1, 386))
    for state in before.values():
        state["parameters"][3] -= 1
    np.testing.assert_equal(state_of(engine), before)


def test_columns_follow_the_engines_order_whatever_the_batch_holds(device):
    engine = engine_of(counting_rows(dim=1), features="abc", device=device)
    for batch in (
        {"c": [2, 3], "a": [0, 1]},
        er.Batch(["c", "a"], [2, 3, 0, 1], [0, 1, 2, 3, 4]),
        er.Batch(("c", "a"), [2, 3, 0, 1], None),
    ):
        activations = engine.lookup(batch)
        assert list(activations) == ["a", "c"]
        assert activations.array.tolist() == [[1, 3], [2, 4]]
        assert np.shares_memory(activations["c"], activations.array)
    engine.apply_gradients(batch, {"c": ones(2, 1), "a": 10 * ones(2, 1)})
    assert column(engine)[:4].tolist() == [-9, -8, 2, 3]


def test_a_sequence_gives_its_first_rows_and_then_zeros(device):
    engine = engine_of(counting_rows(dim=2), combiner="mean", device=device, max_sequence_length=2, invalid_ids="drop")
    batch = {"x": ragged([4, -1, 1, 6], [], [4])}
    assert engine.lookup(batch)["x"][:, :, 0].tolist() == [[5, 2], [0, 0], [5, 0]]
    engine.apply_gradients(batch, {"x": np.arange(12, dtype=np.float32).reshape(3, 2, 2)})
    assert column(engine).tolist() == [1, 2 - 2, 3, 4, 5 - 0 - 8, 6, 7, 8]


@pytest.mark.parametrize(
    ("options", "rows", "trained"),
    [
        ({"invalid_ids": "zero"}, [[0, 5, 6], [1, 0, 0], [0, 0, 0]], [-7, 2, 3, 4, 3, 2, 7, 8]),
        ({"invalid_ids": "zero", "padding_id": 4}, [[0, 0, 6], [1, 0, 0], [0, 0, 0]], [-7, 2, 3, 4, 5, 2, 7, 8]),
        ({"invalid_ids": "drop", "padding_id": 4}, [[0, 6, 7], [1, 0, 0], [0, 0, 0]], [-7, 2, 3, 4, 5, 4, 3, 8]),
    ],
)
def test_padding_keeps_its_place_in_a_sequence(device, options, rows, trained):
    engine = engine_of(counting_rows(dim=1), device=device, max_sequence_length=3, **options)
    batch = {"x": ragged([-1, 4, 5, 6], [0, 8], [])}
    assert engine.lookup(batch)["x"][:, :, 0].tolist() == rows
    engine.apply_gradients(batch, np.float32([[1, 2, 4], [8, 16, 32], [64, 64, 64]]))
    assert (column(engine).tolist(), engine.dropped_ids) == (trained, {"x": 2})


def test_padding_is_left_out_of_the_mean_and_other_ids_are_still_checked(device):
    engine = engine_of(combiner="mean", device=device, padding_id=0)
    batch = {"x": ragged([0, 1, 3], [0])}
    assert engine.lookup(batch).array[:, 0].tolist() == [3, 0]
    engine.apply_gradients(batch, ones(2, 4))
    assert (column(engine).tolist(), engine.dropped_ids) == ([1, 1.5, 3, 3.5, 5, 6, 7, 8], {})
    with pytest.raises(er.InvalidArgumentError, match="has id -1"):
        engine.lookup({"x": [0, -1]})


@pytest.mark.parametrize("weighted", [False, True])
def test_many_short_features_give_what_each_gives_alone(device, weighted):
    engine = engine_of(combiner="mean", features="abcdefghi", device=device)
    lists = {"a": [[1, 2], []], "c": [[], []], "e": [[3], [4, 4, 5]], "g": [[], [7]], "i": [[0], [6]]}
    batch = {name: np.array([number, 7]) for number, name in enumerate("bdfh")}
    for name, bags in lists.items():
        batch[name] = ragged(*bags, weights=np.arange(sum(map(len, bags))) + 1 if weighted else None)
    together = engine.lookup(batch)
    for name, x in batch.items():
        np.testing.assert_array_equal(together[name], engine.lookup({name: x})[name])
    for offsets, message in [
        ([0, 5, 4], r"'e': offsets must never decrease, but offsets\[1\] = 5 and offsets\[2\] = 4"),
        ([1, 1, 4], "'e': offsets must start at 0"),
        ([0, 1, 3], "'e': offsets must start at 0"),
        ([0, 4], "same number of examples"),
    ]:
        with pytest.raises(er.InvalidArgumentError, match=message):
            engine.lookup(batch | {"e": er.Ragged(batch["e"].values, np.array(offsets), batch["e"].weights)})


def test_dropped_ids_are_left_out_of_the_mean_and_counted(device):
    engine = engine_of(combiner="mean", features="ab", device=device, invalid_ids="drop")
    batch = {"a": [0, 8], "b": ragged([1, -1, 3, 2**40], [-1])}
    assert engine.lookup(batch).array[:, ::4].tolist() == [[1, 3], [0, 0]]
    engine.apply_gradients(batch, ones(2, 8))
    assert column(engine).tolist() == [0, 1.5, 3, 3.5, 5, 6, 7, 8]
    assert engine.dropped_ids == {"a": 1, "b": 3}


def test_quantization_rounds_each_row_before_combining_and_stores_nothing(device):
    levels = er.QuantizationConfig(num_buckets=5, lower=-1, upper=1)
    table = er.TableConfig(
        "t",
        vocabulary_size=3,
        dim=2,
        combiner="sum",
        quantization_config=levels,
        optimizer=er.optimizers.SGD(learning_rate=1),
    )
    engine, rows = (
        er.Embedding({"x": er.FeatureConfig(table)}, device=device),
        np.float32([[0.25, -3], [0.24, 0.8], [9, -0.26]]),
    )
    engine.load("t", {"parameters": rows})
    assert engine.lookup({"x": ragged([0], [1], [2], [1, 1, 1])})["x"].tolist() == [
        [0.5, -1],
        [0, 1],
        [1, -0.5],
        [0, 3],
    ]
    engine.apply_gradients({"x": [0, 1, 2]}, ones(3, 2))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], rows - 1)


def test_a_frozen_table_needs_no_gradient_and_never_moves(device):
    frozen = er.TableConfig("frozen", vocabulary_size=4, dim=2)
    trained = er.TableConfig("trained", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
    engine = er.Embedding({"f": er.FeatureConfig(frozen), "t": er.FeatureConfig(trained)}, device=device)
    before = state_of(engine)
    engine.apply_gradients({"f": [1], "t": [1]}, {"t": ones(1, 2)})
    engine.apply_gradients({"f": [1], "t": [1]}, ones(1, 4))
    np.testing.assert_equal(engine.retrieve("frozen"), before["frozen"])
    np.testing.assert_allclose(
        engine.retrieve("trained")["parameters"][1], before["trained"]["parameters"][1] - 0.02, atol=1e-7
    )
    with pytest.raises(er.InvalidArgumentError, match="frozen"):
        engine.apply_gradients({"f": [1]}, ones(1, 2))
    with pytest.raises(er.InvalidArgumentError, match="'f' has id 4"):
        engine.apply_gradients({"f": [4], "t": [1]}, ones(1, 4))


def test_results_are_the_callers_for_as_long_as_a_view_of_them_lives():
    engine, size = engine_of(), 100_000  # large enough for memory to be recycled
    kept = engine.lookup({"x": np.zeros(size, np.int64)})["x"][5:]
    for id in range(1, 8):
        engine.lookup({"x": np.full(size, id)}).array[:] = -1
    assert (kept == 1).all()
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], counting_rows())


def test_out_may_be_some_columns_of_a_wider_matrix(device):
    wide = np.zeros((2, 6), np.float32)
    engine_of(device=device).lookup({"x": [0, 1]}, out=wide[:, 1:5])
    assert wide.tolist() == [[0, 1, 1, 1, 1, 0], [0, 2, 2, 2, 2, 0]]


def test_ids_may_lie_between_the_rows_of_out():
    records = np.zeros(2, [("id", np.int64), ("out", np.float32, 4)])
    records["id"] = 2, 5
    engine_of().lookup({"x": records["id"]}, out=records["out"])
    assert records["id"].tolist() == [2, 5]
    assert records["out"].tolist() == [[3] * 4, [6] * 4]


@pytest.mark.parametrize("view", [np.s_[::2, :4], np.s_[2::-1, 4:], np.s_[:3, ::2]])
def test_strided_read_only_and_misaligned_inputs_work(view, device):
    engine, gradient = engine_of(device=device), np.arange(48, dtype=np.float32).reshape(6, 8)[view]
    misaligned = np.frombuffer(b"\0" + np.int64([5, 0, 2]).tobytes(), np.int64, offset=1)
    gradient.flags.writeable = False
    engine.apply_gradients({"x": er.Ragged(misaligned, np.int32([0, 9, 1, 9, 2, 9, 3])[::2])}, gradient)
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"][[5, 0, 2]], counting_rows()[[5, 0, 2]] - gradient)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("moved", [None, 1, 16_384, 39_999])
def test_a_large_batch_with_as_many_ids_as_bags_follows_its_offsets(moved, dtype):
    ids, offsets = np.arange(40_000) % 8, np.arange(40_001, dtype=dtype)
    if moved:
        offsets[moved] -= 1
    packed, single = engine_of(), engine_of()
    gradient = np.float32(np.arange(160_000).reshape(-1, 4) % 5)
    for engine, batch in ((packed, er.Batch(["x"], ids, offsets)), (single, {"x": er.Ragged(ids, offsets)})):
        np.testing.assert_array_equal(engine.lookup(batch)["x"][:, 0], np.diff(np.append(0, ids + 1).cumsum()[offsets]))
        engine.apply_gradients(batch, gradient)
    np.testing.assert_equal(state_of(packed), state_of(single))


def test_a_dict_of_many_short_vectors_keeps_each_features_ids_and_errors(device):
    engine = engine_of(features="abcde", device=device)
    batch = {name: np.arange(8)[start::2][:2] for start, name in enumerate("ebdac")}
    np.testing.assert_array_equal(engine.lookup(batch).array[:, ::4], [[4, 2, 5, 3, 1], [6, 4, 7, 5, 3]])
    engine.apply_gradients(batch, {name: ones(2, 4) * (name == "d") for name in "abcde"})
    np.testing.assert_array_equal(column(engine), [1, 2, 2, 4, 4, 6, 7, 8])
    with pytest.raises(er.InvalidArgumentError, match=r"Feature 'a' has id 8 at position 1 \(1 of 2"):
        engine.lookup(batch | {"a": np.array([0, 8])})
    with pytest.raises(er.InvalidArgumentError, match="'a' has 3"):
        engine.lookup(batch | {"a": np.arange(3)})


def test_a_large_batch_of_sequences_may_have_one_id_each():
    batch = er.Batch(["x"], np.full(40_000, 2), np.arange(40_001))
    found = engine_of(max_sequence_length=2).lookup(batch)["x"]
    np.testing.assert_array_equal(found[:, :, 0], np.tile([3, 0], (40_000, 1)))
