"""After `never_wait`, an engine trains as before, and a bad batch is reported by a later call."""

import copy

import numpy as np
import pytest
import torch
from device_tensors import on_device, to_device, to_host
from engines import counting_rows, engine_of, ones, ragged, state_of
from waits import waiting

import embedrock as er
from embedrock.backends import get_backend

ADAM = er.optimizers.Adam(bias_correction=True)  # which reads the step count
GOOD, BAD = {"x": ragged([1, 2], [1] * 130)}, {"x": ragged([1, 8], [1])}


def step(engine, batch):
    found = engine.lookup(batch).array
    engine.apply_gradients(batch, found)
    return found


def test_it_trains_counts_and_saves_as_an_engine_that_waits(tmp_path):
    engines = [engine_of(optimizer=ADAM, features="yx", invalid_ids="drop", device="cuda") for _ in range(2)]
    good, bad = on_device((GOOD, BAD))
    for engine in engines:
        step(engine, bad)
    engines[0].never_wait()
    for engine, waits in zip(engines, (0, 4), strict=True):
        with waiting(waits):
            step(engine, good)
            step(engine, bad)
    engines[0].synchronize()
    assert engines[0].dropped_ids == {"y": 0, "x": 2}

    engines[0].save(tmp_path)
    engines += er.Embedding.restore(tmp_path, device="cuda"), copy.deepcopy(engines[0])
    for engine in engines:
        step(engine, good)
        np.testing.assert_equal(state_of(engine), state_of(engines[0]))
    for engine in engines[:2]:
        engine.load("t", {"parameters": counting_rows()})  # which restarts the step count
        step(engine, good)
    np.testing.assert_equal(*map(state_of, engines[:2]))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (BAD, "'x' had ids outside 0 to 7"),
        ({"x": er.Ragged(np.zeros(300, int), np.array([0, 2**40, 300]))}, "'x' had offsets that decrease"),
    ],
)
def test_a_bad_batch_gives_zeros_changes_nothing_and_is_reported_later(bad, cause):
    engine, twin = (engine_of(optimizer=ADAM, combiner="mean", features="yx", device="cuda") for _ in range(2))
    (good, bad), out = on_device((GOOD, bad)), to_device(ones(2, 4))
    engine.never_wait()

    engine.lookup(bad, out=out)
    with pytest.raises(er.InvalidArgumentError, match=cause):
        engine.synchronize()
    assert not to_host(out).any()

    engine.apply_gradients(bad, out + 1)
    with pytest.raises(er.InvalidArgumentError, match=cause):  # noqa: PT012
        for _ in range(3):
            to_host(engine.lookup(good).array)
    engine.synchronize()
    for each in (engine, twin):
        step(each, good)
    np.testing.assert_equal(state_of(engine), state_of(twin))


def test_a_bad_step_raises_once():
    engine, (good, bad) = engine_of(device="cuda"), on_device((GOOD, BAD))
    engine.never_wait()
    step(engine, bad)
    with pytest.raises(er.InvalidArgumentError, match="ids outside"):  # noqa: PT012
        for _ in range(3):
            to_host(engine.lookup(good).array)
    engine.synchronize()


def test_on_the_cpu_errors_stay_immediate():
    engine = engine_of()
    engine.never_wait()
    with pytest.raises(er.InvalidArgumentError, match="id 8"):
        engine.lookup(BAD)
    engine.synchronize()


def test_what_would_wait_or_be_frozen_in_a_graph_is_refused(monkeypatch):
    engine = engine_of(optimizer=er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)), device="cuda")
    good, gradient, waits = on_device(GOOD), to_device(ones(2, 4)), engine_of(device="cuda")
    engine.never_wait()
    with pytest.raises(er.InvalidArgumentError, match="skip_nonfinite"):
        engine.apply_gradients(good, gradient, learning_rates=[1], skip_nonfinite=True)
    monkeypatch.setattr(get_backend("cuda").gpu, "is_capturing", lambda: True)
    for message, call in {
        "never_wait": lambda: waits.lookup(good),
        "on the host": lambda: engine.lookup(GOOD),
        "learning_rates": lambda: engine.apply_gradients(good, gradient, learning_rates=[1]),
    }.items():
        with pytest.raises(er.InvalidArgumentError, match=message):
            call()


def test_a_step_that_is_being_captured_uses_no_event(monkeypatch):
    engine, twin = (engine_of(optimizer=ADAM, device="cuda") for _ in range(2))
    good, gpu = on_device(GOOD), get_backend("cuda").gpu
    engine.never_wait()
    for each in (engine, twin, twin):
        step(each, good)
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "is_capturing", lambda: True)
        for name in ("record", "query", "synchronize"):
            patch.setattr(torch.get_device_module(gpu.device).Event, name, None)
        step(engine, good)
    np.testing.assert_equal(state_of(engine), state_of(twin))


@pytest.mark.skipif(not torch.cuda.is_available() or torch.__version__ < "2.11", reason="needs CUDA graphs")
def test_a_graph_follows_its_ids_and_counts_its_replays():
    engine, twin = (engine_of(optimizer=ADAM, device="cuda") for _ in range(2))
    ids, graph = to_device([1, 2]), torch.cuda.CUDAGraph()
    engine.never_wait()
    for each in (engine, twin):
        step(each, {"x": ids})
    with torch.cuda.graph(graph):
        step(engine, {"x": ids})
    for id in (3, 1, 1):
        ids[0] = id
        graph.replay()
        step(twin, {"x": ids})
    ids[0] = 8
    graph.replay()
    with pytest.raises(er.InvalidArgumentError, match="ids outside"):
        engine.synchronize()
    np.testing.assert_equal(state_of(engine), state_of(twin))
