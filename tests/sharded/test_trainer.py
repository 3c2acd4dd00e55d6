"""`embedrock train` in several processes."""

import contextlib
import dataclasses
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import event_logs
import numpy as np
import pandas as pd
import pytest
import timed_logs
from click_logs import make_rows, write
from ranks import on_ranks, outcomes
from torch.distributed import HashStore

import embedrock as er
from embedrock import checkpoint
from embedrock.exchange import ALONE
from embedrock.models.listener import Listener
from embedrock.models.settings import Settings
from embedrock.torch.distributed import name_attempt
from embedrock.training.options import Job
from embedrock.training.recipe import Recipe
from embedrock.training.run import run

OPTIONS = {"multi": {"tags": "|"}, "layers": [8], "dim": 4, "dropout": 0.0, "batch_size": 64}


@pytest.fixture
def data(tmp_path):
    """The last batch of an epoch has one example, so that some ranks get none."""
    return write(tmp_path / "train.csv", make_rows(577)), write(tmp_path / "valid.csv", make_rows(101, seed=1))


def job(data, out, resume=False, **options):
    return Job([data[0]], [data[1]], [data[1]], out, resume, options=OPTIONS | options)


def in_threads(size, job):
    return on_ranks(size, lambda exchange: run(job, Listener(), exchange).results)


def test_ranks_train_the_model_of_one_process_and_another_number_resumes_it(data, tmp_path):
    alone = run(job(data, None, epochs=2), Listener())
    in_threads(3, job(data, tmp_path / "out", epochs=1))
    for results in in_threads(2, job(data, tmp_path / "out", resume=True, epochs=2)):
        assert results["test"] == pytest.approx(alone.results["test"], abs=1e-4)
        assert results["history"][0]["train"] == pytest.approx(alone.results["history"][0]["train"], abs=1e-4)
    np.testing.assert_allclose(er.Model.load(tmp_path / "out").predict(data[1]), alone.predict(data[1]), atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ranks_continue_a_model_of_several_labels_as_one_process_does(tmp_path):
    options = {"labels": ["click", "share"], "ignore": ["spend"], "time": "when", "group": "user", "weight": "w"}
    timed_logs.train(timed_logs.make_log(600), out=tmp_path / "old", epochs=2, **options)
    log, test = (timed_logs.make_log(600, seed=day, day=day, items=range(20, 90)) for day in (7, 14))
    new = Job(log, test=test, options={"refit": True}, init_model=tmp_path / "old")
    alone = run(new, Listener())
    for results in in_threads(3, dataclasses.replace(new, out=tmp_path / "new")):
        assert results["test"]["loss"] == pytest.approx(alone.results["test"]["loss"], abs=1e-4)
        assert results["diagnostics"]["previous"]["loss"] == pytest.approx(
            alone.results["diagnostics"]["previous"]["loss"]
        )
    np.testing.assert_allclose(er.Model.load(tmp_path / "new").predict(test), alone.predict(test), atol=1e-4)


def test_ranks_with_different_numbers_of_threads_stay_in_step(data, monkeypatch):
    own = threading.local()
    monkeypatch.setattr("embedrock.data.dataset.storage.PILE_BYTES", 4000)
    monkeypatch.setattr("embedrock.training.feed.get_num_threads", lambda: own.threads)

    def work(exchange):
        own.threads = 1 + exchange.rank
        return run(job(data, None, epochs=1), Listener(), exchange).results["test"]

    assert on_ranks(2, work) == [pytest.approx(work(ALONE), abs=1e-4)] * 2


def test_ranks_train_two_towers(tmp_path):
    log, options = event_logs.events()[["history", "item"]], {"item": "item", "sequence": {"history": "item"}}
    first, second = in_threads(2, Job(log, test=log[::9], out=tmp_path, options=options | {"model": "two-tower"}))
    assert first["test"] == second["test"]
    assert er.Model.load(tmp_path).evaluate(log[::9])["recall"] == first["test"]["recall"] > 0.6


def test_ranks_keep_the_same_batch_norm_statistics(data):
    def work(exchange):
        return run(job(data, None, epochs=1, batch_norm=True), Listener(), exchange)._parts.dense.arrays()

    first, second = on_ranks(2, work)
    np.testing.assert_equal(first, second)
    assert first["statistics/norm0/mean"].any()


@pytest.mark.parametrize(("other", "message"), [("valid.csv", "different rows"), ("missing.csv", "missing.csv")])
def test_a_rank_with_another_file_stops_all(other, message, data, tmp_path):
    files = data, (tmp_path / other, data[1])
    for error in outcomes(2, lambda exchange: run(job(files[exchange.rank], None), Listener(), exchange)):
        assert isinstance(error, er.InvalidArgumentError)
        assert message in str(error)


@pytest.mark.slow
def test_ranks_on_gpus_train_the_model_of_the_cpu(tmp_path):
    pytest.importorskip("triton")
    on_cpu = Job(make_rows(70), options=OPTIONS | {"epochs": 1, "batch_size": 32, "batch_norm": True})
    expected, found = (in_threads(2, dataclasses.replace(on_cpu, device=device))[0] for device in ("cpu", "cuda"))
    assert found["valid"] == pytest.approx(expected["valid"], abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "ranks", "size"), [(2_000_000, 1, 1024), (2_000_000, 2, 2048), (2_000_000, 16, 2048), (90_000, 4, 1024)]
)
def test_each_rank_gets_a_whole_batch_only_if_that_leaves_enough_steps(rows, ranks, size):
    assert Recipe.of(Settings(), rows, 39, ranks=ranks).batch_size == size
    assert Recipe.of(Settings(recipe="classic"), rows, 39, ranks=ranks).batch_size == 1024


def test_predict_and_evaluate_under_torchrun_print_what_one_process_does_once(data, tmp_path):
    run(job(data, tmp_path / "out", epochs=1), Listener())

    def printed(launcher, command, *flags):
        words = [sys.executable, *launcher.split(), "-m", "embedrock", command, tmp_path / "out", *data, *flags]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        assert done.returncode == 0, done.stderr
        return done.stdout

    launchers = "", "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    alone, together = (pd.read_csv(io.StringIO(printed(x, "predict", "--keep", "tags"))) for x in launchers)
    pd.testing.assert_frame_equal(together, alone, atol=1e-6)
    alone, together = (json.loads(printed(launcher, "evaluate", "--json")) for launcher in launchers)
    assert together.pop("unseen") == alone.pop("unseen")
    assert together == pytest.approx(alone, abs=1e-5)


def test_a_script_on_one_rank_of_a_job_evaluates_alone(data, tmp_path):
    run(job(data, tmp_path / "out", epochs=1), Listener())
    in_job = os.environ | {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "x"}
    command = [sys.executable, "-m", "embedrock", "evaluate", tmp_path / "out", data[1], "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, env=in_job, timeout=60).stdout)["rows"] == 101


def children(pid):
    found = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, file.read_text().split())
    return found


def test_each_attempt_gets_a_name_of_its_own_from_a_store_that_is_kept():
    store = HashStore()

    def meet(exchange):
        time.sleep(0.02 * exchange.rank)  # so that rank 0 first finds what the last attempt left
        return name_attempt(store, exchange.rank, exchange.size, 60)

    (first,), (second,) = (set(on_ranks(3, meet)) for _ in range(2))
    assert first != second
    with pytest.raises(RuntimeError, match="rank 1 has not come"):
        name_attempt(store, 0, 3, 0.02)


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_torchrun_restarts_after_a_kill_and_finishes_the_run(nodes, data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    out, paths = tmp_path / "out", [tmp_path / "stdout", tmp_path / "stderr"]
    launcher = f"--nnodes {nodes} --nproc-per-node {2 // nodes} --max-restarts 1 --local-addr 127.0.0.1"
    launcher += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"
    flags = "--multi tags=| --layers 8 --dim 4 --dropout 0 --batch-size 64 --epochs 8 --patience 8 --resume --json"
    files = data[0], "--valid", data[1], "--test", data[1], "--out", out
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), "-m", "embedrock", "train", *files]
    with paths[0].open("a") as stdout, paths[1].open("a") as stderr:
        options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": stdout, "stderr": stderr}
        launchers = [subprocess.Popen([*command, *flags.split()], **options) for _ in range(nodes)]
    try:
        while launchers[-1].poll() is None and not checkpoint.exists(out / "unfinished" / "best"):
            time.sleep(0.005)
        for rank in children(launchers[-1].pid)[-1:]:
            os.kill(rank, signal.SIGKILL)
        statuses = [torchrun.wait(300) for torchrun in launchers]
    finally:
        for torchrun in launchers:
            torchrun.terminate()
            torchrun.wait()
    output, errors = (path.read_text() for path in paths)
    assert statuses == [0] * nodes, errors
    assert errors.count("label: label") == 2, "rank 0 alone prints, once in each attempt"
    assert errors.count("holds no run to resume") == 1
    alone = run(job(data, None, epochs=8, patience=8), Listener())
    assert json.loads(output)["test"] == pytest.approx(alone.results["test"], abs=1e-3)
