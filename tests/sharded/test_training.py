"""Any number of ranks gives what one engine does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from engines import BUILT_IN, UNIT_SGD, counting_rows, dim_for, ones, ragged, state_of
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import (
    MIXED_PLACEMENT,
    assert_close,
    examples,
    joined,
    mixed_batch,
    mixed_features,
    mixed_gradient,
    on_ranks,
    outcomes,
    rows_of,
    sharded_embedding,
    share_of,
)

import embedrock as er
from embedrock.embedding.config import activation_shape
from embedrock.embedding.engine import embedding_of, engine_of
from embedrock.exchange import ExchangeError

ADAGRAD = er.optimizers.Adagrad(learning_rate=0.1)


def one_table(rows=8, dim=4, combiner="sum", optimizer=UNIT_SGD, **options):
    table = er.TableConfig("t", vocabulary_size=rows, dim=dim, combiner=combiner, optimizer=optimizer, **options)
    return {"x": er.FeatureConfig(table)}


def check_against_one_engine(features, ranks, steps, device="cpu", placement=None, **update):
    """`steps` are pairs of a batch for all ranks together and its gradient."""
    engine, expected = er.Embedding(features, seed=3, device=device), []
    first = state_of(engine)
    for batch, gradient in steps:
        expected.append(engine.lookup(batch).array)
        engine.apply_gradients(batch, gradient, **update)

    def work(exchange):
        sharded, found = sharded_embedding(features, exchange, seed=3, device=device, placement=placement), []
        start = rows_of(sharded)
        for batch, gradient in steps:
            run = share_of(len(gradient), exchange.rank, ranks)
            found.append(sharded.lookup(examples(batch, run)).array)
            sharded.apply_gradients(examples(batch, run), gradient[run], **update)
        return start, found, rows_of(sharded), sharded.dropped_ids

    starts, found, ends, dropped = zip(*on_ranks(ranks, work), strict=True)
    np.testing.assert_equal(joined(starts), first)
    for parts, whole in zip(zip(*found, strict=True), expected, strict=True):
        np.testing.assert_allclose(np.concatenate(parts), whole, rtol=1e-5, atol=1e-5)
    assert_close(joined(ends), state_of(engine))
    assert {name: sum(counts[name] for counts in dropped) for name in dropped[0]} == engine.dropped_ids


@pytest.mark.parametrize(
    ("ranks", "backend"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), (7, "reference"), (64, "reference")]
)
def test_mixed_features_match(ranks, backend):
    steps = [(mixed_batch(seed, 150), mixed_gradient(seed, 150)) for seed in range(1 if ranks > 9 else 3)]
    check_against_one_engine(mixed_features(ADAGRAD), ranks, steps, backend, MIXED_PLACEMENT)


@settings(max_examples=15)
@given(
    places=st.fixed_dictionaries(
        {}, optional=dict.fromkeys(["items", "tags", "flag"], st.sampled_from(["rows", 0, 3]))
    ),
    names=st.permutations(list(mixed_features(None))).map(lambda names: names[:3]),
    size=st.integers(0, 12),
    backend=st.sampled_from(["cpu", "reference"]),
)
def test_any_placement_and_subset_of_features_match(places, names, size, backend):
    features = mixed_features(ADAGRAD)
    width = sum(np.prod(activation_shape(features[name])) for name in names)
    batch = {name: mixed_batch(size, size)[name] for name in names}
    check_against_one_engine(features, 4, [(batch, mixed_gradient(0, size)[:, :width])] * 2, backend, places)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_every_optimizer_matches(kind):
    dim = dim_for(kind, 3)
    steps = [({"x": np.array(ids)}, mixed_gradient(0, len(ids))[:, :dim]) for ids in ([0, 7, 7], [1], [7, 4, 0])]
    check_against_one_engine(one_table(dim=dim, optimizer=kind()), 3, steps, "reference")


def test_ranks_that_get_no_id_still_count_the_step_and_sweep_their_rows():
    rate = er.DynamicLearningRate(tag=0)
    features = one_table(optimizer=er.optimizers.Adam(learning_rate=rate, lazy_adam=False, bias_correction=True))
    steps = [({"x": np.array([id])}, ones(1, 4)) for id in (7, 0, 0, 7)]
    check_against_one_engine(features, 2, steps, learning_rates=[0.1])


def test_a_packed_batch_of_one_dim_matches_with_quantization():
    quantization = er.QuantizationConfig(num_buckets=5, lower=-1, upper=1)
    features = dict.fromkeys("ab", one_table(combiner="mean", quantization_config=quantization)["x"])
    bags = ragged([0, 7], [], [3, 4, 3], [5])
    batch, engine = er.Batch(["b", "a"], bags.values, bags.offsets), er.Embedding(features)
    for found in on_ranks(2, lambda exchange: sharded_embedding(features, exchange).lookup(batch)):
        np.testing.assert_allclose(found.array, engine.lookup(batch).array, atol=1e-6)


@pytest.mark.parametrize(
    ("combiner", "weights", "divisor"),
    [("mean", [1, 1, 1], 3), ("sqrtn", [1, 1, 1], 3**0.5), ("mean", [1, 2, 4], 7), ("mean", [1, 1, -2], np.inf)],
)
def test_a_bag_over_two_shards_is_divided_once(combiner, weights, divisor):
    def work(exchange):
        engine = sharded_embedding(one_table(combiner=combiner), exchange)
        engine.load("t", {"parameters": counting_rows()})
        batch = {"x": ragged() if exchange.rank else ragged([0, 1, 7], weights=weights)}
        found = engine.lookup(batch)["x"]
        engine.apply_gradients(batch, {"x": np.ones_like(found)})
        return found, rows_of(engine)

    (found, _), states = zip(*on_ranks(2, work), strict=True)
    np.testing.assert_allclose(found, np.dot(weights, [1, 2, 8]) / divisor, rtol=1e-6)
    moved = counting_rows() - joined(states)["t"]["parameters"]
    np.testing.assert_allclose(moved[[0, 1, 7], 0], np.divide(weights, divisor), atol=1e-6)


@pytest.mark.parametrize(
    ("combiner", "weights", "shares"),
    [
        ("mean", [0.1, 0.2, -0.3], [0, 0, 0]),  # zero in float32, but not in float64
        ("mean", [2.0**-140, 2.0**-140, 0], [0.5, 0.5, 0]),
        ("sqrtn", [1e-30, 0, 0], [0, 0, 0]),
    ],
)
def test_weights_that_cancel_or_underflow_act_as_in_one_process(combiner, weights, shares):
    def step(engine, batch):
        engine.load("t", {"parameters": counting_rows()})
        found = engine.lookup(batch)["x"]
        engine.apply_gradients(batch, {"x": np.ones_like(found)})
        return found, {"t": engine.retrieve("t")}

    features, bag = one_table(combiner=combiner), ragged([0, 1, 7], weights=weights)
    alone = step(er.Embedding(features), {"x": bag})
    (found, _), states = zip(
        *on_ranks(2, lambda x: step(sharded_embedding(features, x), {"x": ragged() if x.rank else bag})), strict=True
    )
    for activations, state in [alone, (found, joined(states))]:
        assert activations[0, 0] == np.dot(shares, [1, 2, 8])
        assert (counting_rows() - state["t"]["parameters"])[[0, 1, 7], 0].tolist() == shares


@pytest.mark.parametrize("ids", [[0, 1], [0, 7]], ids=["one rank", "two ranks"])
def test_a_bag_whose_weights_cancel_passes_no_nan(ids):
    rows = counting_rows()
    rows[0] = np.nan

    def step(exchange):
        engine = sharded_embedding(one_table(combiner="mean"), exchange, placement={"t": "rows"})
        engine.load("t", {"parameters": rows})
        batch = {"x": ragged(ids, weights=[1, -1])}
        found = engine.lookup(batch).array
        engine.apply_gradients(batch, np.full_like(found, np.nan))
        return found, rows_of(engine)

    found, states = zip(*on_ranks(2, step), strict=True)
    np.testing.assert_array_equal(found, 0)
    np.testing.assert_array_equal(joined(states)["t"]["parameters"], rows)


class Counting:
    def __init__(self, exchange):
        self.rank, self.size, self.calls, self._exchange = exchange.rank, exchange.size, 0, exchange
        self.bytes = 0

    def start(self, sent, received):
        self.calls += 1
        self.bytes += sum(x.nbytes for rank, x in enumerate(sent) if rank != self.rank)
        return self._exchange.start(sent, received)


def step_on(exchange, features, batch, **options):
    """A lookup and its update. Returns the collectives and the bytes of each, and the engine."""
    engine = engine_of(sharded_embedding(features, counting := Counting(exchange), **options))
    counting.calls = counting.bytes = 0
    activations = engine.lookup(prepared := engine.prepare(batch))
    lookup, counting.calls, counting.bytes = (counting.calls, counting.bytes), 0, 0
    engine.update([(prepared, activations, 1.0)], engine.state.rates.resolve(None))
    return lookup, (counting.calls, counting.bytes), engine


@pytest.mark.parametrize("tables", [1, 20])
def test_a_step_takes_five_collectives_however_many_tables(tables):
    configs = [er.TableConfig(f"t{i}", vocabulary_size=9000, dim=1 + i % 3, optimizer=UNIT_SGD) for i in range(tables)]
    features = {config.name: er.FeatureConfig(config) for config in configs}
    batch = dict.fromkeys(features, np.arange(9000))
    for lookup, update, _ in on_ranks(2, lambda exchange: step_on(exchange, features, batch, device="reference")):
        assert (lookup[0], update[0]) == (3, 2)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("bags", "ids", "shares"),
    [
        (np.tile(np.arange(4000), 5), 2000, 2000),
        (er.Ragged(np.tile([0, 1, 2, 3999, 3998, 3997], 1000), np.arange(0, 6001, 6)), 3000 + 1001, 1000),
    ],
    ids=["a repeated id travels once", "long bags travel as sums"],
)
def test_ids_are_sent_once_and_only_for_the_lookup(backend, bags, ids, shares):
    lookup, update, _ = on_ranks(2, lambda x: step_on(x, one_table(4000), {"x": bags}, device=backend))[0]
    envelope, floats = 2048, 16 * shares
    assert lookup[1] == pytest.approx(envelope + 4 * ids + floats, abs=100)
    assert update[1] == envelope + floats


def test_owners_forget_a_batch_when_its_sender_has_dropped_it():
    def work(exchange):
        engine, batch = engine_of(sharded_embedding(one_table(), exchange)), {"x": np.arange(8)}
        engine.lookup(kept := engine.prepare(batch))
        for _ in range(5):
            engine.lookup(engine.prepare(batch))
        engine.update([(kept, ones(8, 4), 1.0)], engine.state.rates.resolve(None))
        return [len(questions) for questions in engine._owner._kept], rows_of(embedding_of(engine))

    counts, states = zip(*on_ranks(2, work), strict=True)
    assert counts == ([1, 1], [1, 1])
    np.testing.assert_allclose(
        joined(states)["t"]["parameters"], state_of(er.Embedding(one_table()))["t"]["parameters"] - 2
    )


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 30), max_size=9),
    combiner=st.sampled_from(["sum", "mean", "sqrtn"]),
    weighted=st.booleans(),
    place=st.sampled_from(["rows", 2]),
    backend=st.sampled_from(["cpu", "reference"]),
)
def test_bags_of_any_length_match(lengths, combiner, weighted, place, backend):
    rng, table = np.random.default_rng(lengths), one_table(50, 150, combiner, er.optimizers.Momentum())["x"].table
    features = {"x": er.FeatureConfig(table, invalid_ids="drop", padding_id=3)}
    weights = rng.choice(np.float32([0, -1, 1, 2]), sum(lengths)) if weighted else None
    batch = {"x": er.Ragged(rng.integers(-2, 53, sum(lengths)), np.cumsum([0, *lengths]), weights)}
    steps = [(batch, rng.standard_normal((len(lengths), 150), np.float32))] * 2
    check_against_one_engine(features, 3, steps, backend, {"t": place})


@pytest.mark.parametrize(
    ("bad", "gradient", "message"),
    [
        ({"x": np.array([2**32 + 1])}, ones(1, 4), "'x' has id 4294967297"),
        ({"x": np.array([-1])}, ones(1, 4), "'x' has id -1"),
        ({"x": er.Ragged([1, 2, 3], [0, 3, 1, 3])}, ones(3, 4), "never decrease"),
        ({"y": np.array([1])}, ones(1, 4), "'y'"),
        ({"x": np.array([1])}, ones(2, 4), "shape"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all_with_nothing_changed(bad, gradient, message):
    good = {"x": np.array([0, 7])}

    def work(exchange):
        engine = sharded_embedding(one_table(), exchange)
        batch, given = (bad, gradient) if exchange.rank == 1 else (good, ones(2, 4))
        with pytest.raises(er.InvalidArgumentError, match=message if exchange.rank == 1 else f"On rank 1: .*{message}"):
            engine.lookup(batch), engine.apply_gradients(batch, given)
        with pytest.raises(er.InvalidArgumentError, match=message):
            engine.apply_gradients(batch, given)
        engine.lookup(good)  # the ranks are still in step
        return rows_of(engine)

    np.testing.assert_equal(joined(on_ranks(3, work)), state_of(er.Embedding(one_table())))


def test_a_bad_load_on_one_rank_changes_no_rank():
    def work(exchange):
        engine = sharded_embedding(one_table(), exchange)
        with pytest.raises(er.InvalidArgumentError, match=r"shape \[4, 4\]"):
            engine.load("t", {"parameters": ones(4 + exchange.rank, 4)})
        return rows_of(engine)

    np.testing.assert_equal(joined(on_ranks(2, work)), state_of(er.Embedding(one_table())))


def test_ranks_count_on_from_the_latest_hit_that_any_of_them_loaded():
    def step(engine, ids):
        engine.load("t", {"parameters": 50 * ones(8, 1), "last_hit_step": 10 * counting_rows(8, 1)})
        engine.apply_gradients({"x": ids}, ones(len(ids), 1))
        return {"t": engine.retrieve("t")}

    features = one_table(dim=1, optimizer=er.optimizers.FrequencyEstimator(tau=0.5))
    states = on_ranks(2, lambda exchange: step(sharded_embedding(features, exchange), [7 * exchange.rank]))
    assert joined(states)["t"]["last_hit_step"][[0, 7], 0].tolist() == [81, 81]
    assert_close(joined(states), step(er.Embedding(features), [0, 7]))


def test_ranks_that_make_different_calls_are_told_so():
    def work(exchange):
        engine, batch = sharded_embedding(one_table(), exchange), {"x": np.array([1])}
        return engine.lookup(batch) if exchange.rank else engine.apply_gradients(batch, ones(1, 4))

    for error in outcomes(2, work):
        assert isinstance(error, ExchangeError)
        assert "at lookup" in str(error)
        assert "at update" in str(error)


@pytest.mark.parametrize(
    ("differing", "message"),
    [
        (lambda rank: {"features": one_table(rows=8 + rank)}, "table 't'"),
        (lambda rank: {"features": one_table(optimizer=er.optimizers.Momentum(momentum=rank / 2))}, "table 't'"),
        (lambda rank: {"features": one_table(initializer=er.initializers.Constant(rank))}, "table 't'"),
        (lambda rank: {"features": one_table(), "placement": {"t": rank}}, "table 't'"),
        (lambda rank: {"features": one_table(), "seed": rank}, "the seed"),
    ],
)
def test_ranks_must_agree_on_the_tables(differing, message):
    for error in outcomes(2, lambda exchange: sharded_embedding(exchange=exchange, **differing(exchange.rank))):
        assert isinstance(error, er.InvalidArgumentError)
        assert f"disagree about {message}" in str(error)


def test_a_function_that_each_rank_makes_for_itself_is_no_disagreement():
    @dataclass(frozen=True, kw_only=True)
    class Scheduled(er.optimizers.SGD):
        schedule: Callable

    optimizers = [Scheduled(schedule=lambda count: 1 / count) for _ in range(2)]
    engines = on_ranks(2, lambda x: engine_of(sharded_embedding(one_table(optimizer=optimizers[x.rank]), x)))
    assert [engine.placement.rows("t", engine.exchange.rank) for engine in engines] == [range(4), range(4, 8)]


def test_padding_keeps_its_place_on_any_rank():
    table = one_table()["x"].table
    features = {"x": er.FeatureConfig(table, max_sequence_length=3, invalid_ids="zero", padding_id=4)}
    step = {"x": ragged([-1, 4, 5, 6], [0, 8, 7], [], [4, 1])}, np.arange(48, dtype=np.float32).reshape(4, 12)
    check_against_one_engine(features, 2, [step], placement={"t": "rows"})
