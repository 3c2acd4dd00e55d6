"""Random engines and batches: the CPU back end agrees with the reference, and with itself at any thread count."""

import numpy as np
import pytest
import torch
from engines import engine_of, state_of
from hypothesis import example, given, settings
from hypothesis import strategies as st

import embedrock as er

OPTIMIZERS = [
    None,
    er.optimizers.SGD(),
    er.optimizers.Adagrad(learning_rate=0.1),
    er.optimizers.RowWiseAdagrad(initial_accumulator_value=0.1),
    er.optimizers.Adam(epsilon=0.1, bias_correction=True),  # a large epsilon keeps rounding from being amplified
    er.optimizers.Adam(epsilon=0.1, lazy_adam=False),
]
# Sizes lie on both sides of where work is cut, hashed or sorted, and dims on both sides of a vector and of a tile.
tables = st.fixed_dictionaries(
    {
        "vocabulary_size": st.sampled_from([1, 5, 700, 20_000]),
        "dim": st.sampled_from([1, 7, 16, 65, 260]),
        "combiner": st.sampled_from(["sum", "mean", "sqrtn"]),
        "optimizer": st.sampled_from(OPTIMIZERS),
    }
)
features = st.fixed_dictionaries(
    {
        "table": st.integers(0, 2),
        "form": st.sampled_from(["plain", "ragged", "weighted", "sequence"]),
        "dtype": st.sampled_from([np.int32, np.int64]),
        "invalid_ids": st.sampled_from(["raise", "drop", "zero"]),
        "padding_id": st.sampled_from([None, 0]),
    }
)


def draw_bags(rng, feature, rows, size, length):
    lengths = np.ones(size, int) if feature["form"] == "plain" else rng.integers(0, 2 * length + 1, size)
    ids = (rows * rng.random(lengths.sum()) ** 3).astype(feature["dtype"])
    if feature["invalid_ids"] != "raise":
        ids[rng.random(len(ids)) < 0.1] = rng.choice([-1, rows])
    weights = rng.uniform(0.5, 1.5, len(ids)).astype(np.float32) if feature["form"] == "weighted" else None
    offsets = np.append(0, lengths.cumsum()).astype(feature["dtype"])
    return ids if feature["form"] == "plain" else er.Ragged(ids, offsets, weights)


def derivatives(engine, batch, gradient):
    """What the torch module asks of a plan: norms of the scaled row gradients, and the gradients of the weights."""
    prepared = engine.prepare(batch)
    norms = [engine.gradient_norm([(prepared, gradient, 0.5)], order) for order in (2, 1, 2.5, np.inf)]
    return [np.array(norms), *(x for x in engine.weight_gradients(prepared, gradient) if x is not None)]


def train(tables, features, size, length, device, derive=False):
    first = tables[0] | {"optimizer": tables[0]["optimizer"] or OPTIMIZERS[1]}  # something must train
    tables = [er.TableConfig(f"t{number}", **table) for number, table in enumerate([first, *tables[1:]])]
    configs = {
        f"f{number}": er.FeatureConfig(
            tables[number and feature["table"] % len(tables)],
            max_sequence_length=3 * (feature["form"] == "sequence"),
            invalid_ids=feature["invalid_ids"],
            padding_id=feature.get("padding_id"),
        )
        for number, feature in enumerate(features)
    }
    engine, rng, results = er.Embedding(configs, device=device), np.random.default_rng(size), []
    for _ in range(2):
        pairs = zip(configs.items(), features, strict=True)
        batch = {name: draw_bags(rng, f, config.table.vocabulary_size, size, length) for (name, config), f in pairs}
        results.append(engine.lookup(batch).array)
        gradient = rng.standard_normal(results[-1].shape, np.float32) / np.float32(size**0.5)
        results += derivatives(engine._engine, batch, gradient) if derive else []
        engine.apply_gradients(batch, gradient)
    return results + [array for state in state_of(engine).values() for array in state.values()], engine.dropped_ids


def alone(dim, optimizer, form):
    table = {"vocabulary_size": 20_000, "dim": dim, "combiner": "mean", "optimizer": OPTIMIZERS[optimizer]}
    feature = {"table": 0, "form": form, "dtype": np.int64, "invalid_ids": "drop"}
    return example(tables=[table], features=[feature] * 2, size=2500, length=6)


@settings(max_examples=30)
@alone(16, 2, "ragged")
@alone(260, 3, "weighted")
@alone(7, 5, "sequence")
@given(
    tables=st.lists(tables, min_size=1, max_size=3),
    features=st.lists(features, min_size=1, max_size=4),
    size=st.sampled_from([1, 33, 2500]),
    length=st.sampled_from([1, 6]),
)
def test_training_agrees(tables, features, size, length):
    expected, dropped = train(tables, features, size, length, "reference", derive=True)
    runs = []
    for threads in (1, 2, 5):
        er.set_num_threads(threads)
        runs.append(train(tables, features, size, length, "cpu", derive=True))

    assert runs[0][1] == dropped
    for got, want in zip(runs[0][0], expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)  # fused multiply-adds round differently
    for arrays, _ in runs[1:]:
        assert [array.tobytes() for array in arrays] == [array.tobytes() for array in runs[0][0]]


def test_a_job_larger_than_its_threads_workspace_is_still_exact():
    table = er.TableConfig(
        "t",
        vocabulary_size=100_000,
        dim=1,
        optimizer=er.optimizers.SGD(learning_rate=-1),
        initializer=er.initializers.Constant(),
    )
    ids = np.random.default_rng(0).integers(0, 2, 600_000) * 256  # all in one job, by range or by low bits
    for threads in (1, 2):
        er.set_num_threads(threads)
        engine = er.Embedding({"x": er.FeatureConfig(table)})
        engine.apply_gradients({"x": ids}, np.ones((len(ids), 1), np.float32))
        np.testing.assert_array_equal(engine.retrieve("t")["parameters"][:, 0], np.bincount(ids, minlength=100_000))


@pytest.mark.parametrize("highest", [3000, 1_000_000], ids=["crowded", "spread"])
def test_threads_share_one_table_exactly(highest):
    er.set_num_threads(3)
    engine, rng = engine_of(np.zeros((1_000_000, 2), np.float32)), np.random.default_rng(0)
    ids = rng.integers(highest, size=100_000, dtype=np.int32)
    engine.apply_gradients({"x": ids}, np.full((len(ids), 2), -1, np.float32))
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"][:, 1], np.bincount(ids, minlength=1_000_000))


@pytest.mark.parametrize("count", [65_528, 65_529])
def test_as_many_distinct_rows_as_can_be_hashed_and_one_more(count):
    er.set_num_threads(1)
    engine, rng = engine_of(np.zeros((200_000, 16), np.float32)), np.random.default_rng(0)
    ids, gradient = rng.permutation(200_000)[:count], rng.standard_normal((count, 16), np.float32)
    engine.apply_gradients({"x": ids}, gradient)
    expected = np.zeros((200_000, 16), np.float32)
    expected[ids] = -gradient
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], expected)


def test_workers_flush_subnormals_when_their_caller_does():
    er.set_num_threads(2)
    engine = engine_of(np.zeros((200_000, 16), np.float32), optimizer=er.optimizers.Adam())
    batch, gradient = {"x": np.arange(200_000)}, np.full((200_000, 16), 1e-19, np.float32)
    engine.lookup(batch)
    torch.set_flush_denormal(True)
    try:
        engine.apply_gradients(batch, gradient)
    finally:
        torch.set_flush_denormal(False)
    assert not engine.retrieve("t")["velocities"].any()
    engine.apply_gradients(batch, gradient)
    assert engine.retrieve("t")["velocities"].all()
