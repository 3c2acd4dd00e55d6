"""First values, shards, copies, threads and forks."""

import contextlib
import copy
import gc
import itertools
import os
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
from engines import BUILT_IN, counting_rows, dim_for, engine_of, ones, state_of
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er


def first_values(name="items", rows=4000, dim=16, seed=0, device="cpu", **fields):
    table = er.TableConfig(name, vocabulary_size=rows, dim=dim, **fields)
    return er.Embedding({"x": er.FeatureConfig(table)}, seed=seed, device=device).retrieve(name)["parameters"]


def test_first_values_never_change(device):
    values = first_values(rows=1000, dim=4, seed=7, device=device)
    assert values[[0, 999]].view(np.uint32).tolist() == [
        [3188710987, 1045095797, 3197565114, 3200551160],
        [3198997739, 1015579577, 3157383749, 3187692978],
    ]


def test_first_values_depend_on_seed_name_row_and_column_alone():
    unit = er.initializers.TruncatedNormal(stddev=1)
    values = first_values(dim=200, initializer=unit)
    np.testing.assert_array_equal(first_values(dim=200, initializer=unit, device="reference"), values)
    np.testing.assert_array_equal(
        first_values(rows=9, dim=3, initializer=unit, optimizer=er.optimizers.Adam()), values[:9, :3]
    )
    for other in (
        first_values(seed=1, dim=200),
        first_values("users", dim=200),
        np.roll(values, 1, 0),
        np.roll(values, 1, 1),
    ):
        assert abs(np.corrcoef(values.ravel(), other.ravel())[0, 1]) < 0.005  # over four standard errors


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (None, scipy.stats.truncnorm(-2, 2, scale=0.25)),
        (er.initializers.TruncatedNormal(mean=3, stddev=0.5), scipy.stats.truncnorm(-2, 2, 3, 0.5)),
        (er.initializers.Uniform(minval=-1, maxval=3), scipy.stats.uniform(-1, 4)),
    ],
)
def test_first_values_follow_their_distribution(initializer, distribution):
    values = first_values(initializer=initializer).ravel()
    assert scipy.stats.kstest(values, distribution.cdf).pvalue > 0.01
    assert distribution.ppf(0) <= values.min() < values.max() <= distribution.ppf(1)


def test_a_constant_initializer_fills_the_table():
    assert (first_values(initializer=er.initializers.Constant(0.5)) == 0.5).all()


@pytest.mark.parametrize(
    ("strategy", "shards"),
    [("div", [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]), ("mod", [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]])],
)
def test_shards_hold_the_rows_that_a_tpu_gives_them(strategy, shards):
    engine = engine_of(counting_rows(10, 1) - 1)
    for shard_id, rows in enumerate(shards):
        assert (
            engine.retrieve("t", num_shards=4, shard_id=shard_id, sharding_strategy=strategy)["parameters"]
            .ravel()
            .tolist()
            == rows
        )


shardings = st.tuples(st.integers(1, 12), st.sampled_from(["div", "mod"]))


@given(
    kind=st.sampled_from(BUILT_IN),
    dim=st.sampled_from([1, 7]),
    first=shardings,
    second=shardings,
    ids=st.lists(st.integers(0, 9), min_size=1),
)
def test_shards_carry_a_trained_table_between_any_two_layouts(kind, dim, first, second, ids):
    table = er.TableConfig("t", vocabulary_size=10, dim=dim_for(kind, dim), optimizer=kind())
    source, target = (er.Embedding({"x": er.FeatureConfig(table)}, seed=seed) for seed in (0, 1))
    source.apply_gradients({"x": ids}, ones(len(ids), table.dim))

    def shards(count, strategy):
        for shard_id, rows in enumerate(np.array_split(np.arange(10), count)):
            rows = rows if strategy == "div" else np.arange(shard_id, 10, count)
            yield rows, {"num_shards": count, "shard_id": shard_id, "sharding_strategy": strategy}

    whole = target.retrieve("t")
    for rows, shard in shards(*first):
        for name, values in source.retrieve("t", **shard).items():
            whole[name][rows] = values
    for rows, shard in shards(*second):
        target.load("t", {name: values[rows] for name, values in whole.items()}, **shard)

    np.testing.assert_equal(target.retrieve("t"), source.retrieve("t"))


def test_loading_one_shards_parameters_resets_only_its_slots(device):
    engine = engine_of(optimizer=er.optimizers.Adagrad(initial_accumulator_value=2), device=device)
    engine.apply_gradients({"x": np.arange(8)}, ones(8, 4))
    engine.load("t", {"parameters": ones(3, 4)}, num_shards=3, shard_id=1, sharding_strategy="mod")
    engine.load("t", {"parameters": ones(0, 4)}, num_shards=12, shard_id=11, sharding_strategy="mod")
    assert engine.retrieve("t")["accumulators"][:, 0].tolist() == [3, 2, 3, 3, 2, 3, 3, 2]


def test_load_and_retrieve_copy(device):
    engine, rows = engine_of(device=device), ones(8, 4)
    engine.load("t", {"parameters": rows})
    rows[:] = engine.retrieve("t")["parameters"][:] = 0
    assert engine.retrieve("t")["parameters"].all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, lambda engine: pickle.loads(pickle.dumps(engine))])
def test_a_copy_continues_by_itself(duplicate):
    engine = engine_of(optimizer=er.optimizers.Adam(bias_correction=True), invalid_ids="drop")
    engine.lookup({"x": [-1]})
    engine.apply_gradients({"x": [1]}, ones(1, 4))
    other, before = duplicate(engine), state_of(engine)

    other.apply_gradients({"x": [1]}, ones(1, 4))
    np.testing.assert_equal(state_of(engine), before)
    engine.apply_gradients({"x": [1]}, ones(1, 4))
    np.testing.assert_equal(state_of(engine), state_of(other))
    assert other.dropped_ids == {"x": 1}


def test_a_dropped_engine_frees_its_tables_at_once():
    gc.disable()
    try:
        engine = engine_of()
        engine.apply_gradients({"x": [1]}, engine.lookup({"x": [1]}))
        memory = weakref.ref(engine._engine.state.tables["t"].for_update.arrays[0])
        del engine
        assert memory() is None
    finally:
        gc.enable()


EVERY_ROW = {"x": np.arange(20_000)}


def zeroed_engine():
    return engine_of(np.zeros((20_000, 16), np.float32))


def test_threads_lose_no_update_and_see_no_half_step():
    engines, gradient = [zeroed_engine(), zeroed_engine()], ones(20_000, 16)

    def work(number):
        engine = engines[number % 2]
        er.set_num_threads(1 + number % 3)
        engine.apply_gradients(EVERY_ROW, gradient)
        return np.ptp(engine.lookup(EVERY_ROW).array)

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(work, range(80)))
    assert all((engine.retrieve("t")["parameters"] == -40).all() for engine in engines)


def test_ids_that_change_during_a_call_cannot_reach_outside_the_table():
    engine, ids, offsets, stop = zeroed_engine(), np.arange(20_000), np.arange(20_001), threading.Event()

    def vandalize():
        while not stop.is_set():
            ids[1:-1], offsets[1:-1] = 2**45, -(2**45)
            ids[:], offsets[:] = np.arange(20_000), np.arange(20_001)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(vandalize)
        try:
            for _ in range(100):
                for call in (engine.lookup, lambda batch: engine.apply_gradients(batch, np.zeros((20_000, 16), "f4"))):
                    with contextlib.suppress(er.InvalidArgumentError):
                        call({"x": er.Ragged(ids, offsets)})
        finally:
            stop.set()
    assert not engine.retrieve("t")["parameters"].any()


def interrupts(point, function, *args):
    """Whether the function got as far as that Python call, where it meets a Ctrl-C."""
    calls = itertools.count()

    def profile(frame, event, argument):
        if event == "call" and next(calls) == point:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_anywhere_in_an_update_leaves_whole_steps_and_a_usable_engine():
    er.set_num_threads(1)
    engine = engine_of(np.zeros((200_000, 1), np.float32))
    small, large = (({"x": np.arange(count)}, ones(count, 1)) for count in (1, 200_000))
    engine.apply_gradients(*large)

    def train(point):
        engine.apply_gradients(*small)
        interrupted = interrupts(point, engine.apply_gradients, *large)
        engine.apply_gradients(*small)
        return interrupted

    for point in itertools.count():
        with ThreadPoolExecutor(1) as pool:  # a new thread, whose scratch memory must grow for the large batch
            interrupted = pool.submit(train, point).result()
            assert engine._engine.state.lock.acquire(timeout=5)
            engine._engine.state.lock.release()
        assert np.ptp(engine.retrieve("t")["parameters"][1:]) == 0
        if not interrupted:
            break
    assert point > 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_training_gets_whole_tables_of_its_own():
    engine, gradient, stop = zeroed_engine(), ones(20_000, 16), threading.Event()

    def train():
        while not stop.wait(0.001):
            engine.apply_gradients(EVERY_ROW, gradient)

    def child():
        before = engine.lookup(EVERY_ROW).array
        engine.apply_gradients(EVERY_ROW, -1000 * gradient)
        return np.ptp(before) == 0 and (engine.lookup(EVERY_ROW).array == before + 1000).all()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(train)
        try:
            for _ in range(5):
                if (pid := os.fork()) == 0:
                    try:
                        os._exit(0 if child() else 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            stop.set()
    assert engine.retrieve("t")["parameters"].max() <= 0
