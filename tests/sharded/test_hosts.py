"""`embedrock train` on hosts made of network namespaces, each with its own launcher. It needs root and iproute2."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from click_logs import make_rows, write

import embedrock as er
from embedrock import checkpoint

TIMEOUT = 15
OPTIONS = {"dim": 4, "batch_size": 64, "epochs": 3, "layers": 8}

pytestmark = pytest.mark.slow


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The names of a switch and of four hosts on it. None has a route to anywhere else."""
    switch, *names = (f"embedrock-{os.getpid()}-{name}" for name in ("switch", 0, 1, 2, 3))
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"netns delete {switch}")
        ip(f"-n {switch} link add bridge0 up type bridge")
        for number, name in enumerate(names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {switch} link add port{number} up master bridge0 type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add 198.18.0.{number + 1}/24 dev eth0")
            for device in "eth0", "lo":
                ip(f"-n {name} link set {device} up")
        yield switch, names


def processes_in(host):
    return map(int, subprocess.run(["ip", "netns", "pids", host], capture_output=True, check=True).stdout.split())


def kill(host):
    for process in processes_in(host):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


@contextlib.contextmanager
def launched(names, folder, port):
    """Yields the launchers. Each writes to the files `<number>.out` and `<number>.err`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    flags += ["--out=model", "--resume", "--json", "--checkpoint-every=0.5", f"--rank-timeout={TIMEOUT}"]
    launchers = []
    try:
        for number, name in enumerate(names):
            place = f"--nnodes={len(names)} --node-rank={number} --master-addr=198.18.0.1 --master-port={port}"
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", *place.split()]
            with open(folder / f"{number}.out", "w") as out, open(folder / f"{number}.err", "w") as err:
                options = {
                    "cwd": folder,
                    "stdout": out,
                    "stderr": err,
                    "env": os.environ | {"GLOO_SOCKET_IFNAME": "eth0"},
                }
                launchers.append(subprocess.Popen([*command, "-m", "embedrock", "train", "log", *flags], **options))
        yield launchers
    finally:
        for name in names:
            kill(name)
        for launcher in launchers:
            launcher.wait()


def progress_in(path):
    with checkpoint.reading(path) as reader:
        return reader.section("training")["progress"]


@pytest.mark.parametrize("fault", ["cut off", "killed"])
def test_the_loss_of_a_host_ends_the_rest_and_three_finish_the_run(fault, hosts, tmp_path):
    (switch, names), latest = hosts, tmp_path / "model" / "unfinished" / "latest"
    (tmp_path / "log").mkdir()
    for number in range(8):
        write(tmp_path / "log" / f"{number}.csv", make_rows(2000, seed=number))

    with launched(names, tmp_path, 29500) as launchers:
        while not checkpoint.exists(latest):
            assert launchers[0].poll() is None, (tmp_path / "0.err").read_text()
            time.sleep(0.01)
        ip(f"-n {switch} link set port3 nomaster") if fault == "cut off" else kill(names[3])
        start, errors = time.monotonic(), [tmp_path / f"{number}.err" for number in range(3)]
        while not all("lost touch with another" in error.read_text() for error in errors):
            assert time.monotonic() - start < TIMEOUT + 5, [error.read_text() for error in errors]
            time.sleep(0.1)
        print(f"\n{fault}: the rest said so after {time.monotonic() - start:.1f} s")
        assert all(launcher.wait(60) for launcher in launchers[:3])
    saved = progress_in(latest)

    with launched(names[:3], tmp_path, 29501) as launchers:
        assert [launcher.wait(300) for launcher in launchers] == [0] * 3, errors[0].read_text()
    resumed, alone = (
        json.loads((tmp_path / "0.out").read_text()),
        er.train(tmp_path / "log", **OPTIONS | {"layers": [8]}),
    )
    assert saved["steps"] > 0
    assert "starts from the beginning" not in errors[0].read_text()
    assert progress_in(tmp_path / "model")["steps"] == 3 * 14_400 // 64
    for found, expected in zip(resumed["history"], alone.results["history"], strict=True):
        assert found["train"] == pytest.approx(expected["train"], abs=1e-4)
        assert found["valid"] == pytest.approx(expected["valid"], abs=1e-3)
