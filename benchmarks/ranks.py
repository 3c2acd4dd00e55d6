"""What more ranks cost and gain, on loopback: `python benchmarks/ranks.py [traffic | train [ROWS [ROUNDS]]]`.

`traffic` measures each rank's memory and the bytes that it sends. `train` times the command, from a file to a model.
"""

import compileall
import dataclasses
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from timing import print_table
from workloads import WORKLOADS, Workload

import embedrock as er
import embedrock.torch
from embedrock.data.synthetic import write_click_log

OPTIMIZER = er.optimizers.RowWiseAdagrad()
STEPS = 3
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
RUNS = {
    "one process": ("", ""),
    "two ranks": (TORCHRUN, ""),
    "two ranks, `--batch-size 1024`": (TORCHRUN, "--batch-size 1024"),
}


class Metered:
    """Counts the bytes that this rank sends to others."""

    def __init__(self, exchange: object) -> None:
        self.rank, self.size, self.bytes, self._exchange = exchange.rank, exchange.size, 0, exchange

    def start(self, sent: Sequence[np.ndarray], received: Sequence[int]) -> Callable[[], np.ndarray]:
        self.bytes += sum(vector.nbytes for rank, vector in enumerate(sent) if rank != self.rank)
        return self._exchange.start(sent, received)


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def traffic_of(workload: Workload) -> str:
    """The most that any rank has of: its tables, the memory that steps add, and the bytes that it sends in a step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    workload = dataclasses.replace(workload, batch_count=STEPS * size)
    batches, gradient = workload.batches[rank::size], torch.from_numpy(workload.gradient)

    def stepped(tables: embedrock.torch.Embedding, batches: list[er.Batch]) -> None:
        sparse = tables.optimizer()
        for batch in batches:
            tables(batch).array.backward(gradient[: len(batch.values) // workload.bag_length // len(batch.keys)])
            sparse.step()
            sparse.zero_grad()

    tiny = dataclasses.replace(workload, sizes=(size,) * len(workload.sizes), batch_size=1)
    stepped(embedrock.torch.Embedding(tiny.features(OPTIMIZER), group=dist.group.WORLD), tiny.batches[:1])  # compiles
    start = resident_bytes()
    tables = embedrock.torch.Embedding(workload.features(OPTIMIZER), group=dist.group.WORLD)
    built, engine = resident_bytes(), tables._steps.recorder.engine
    engine.exchange = Metered(engine.exchange)
    stepped(tables, batches)
    found = torch.tensor([built - start, resident_bytes() - built, engine.exchange.bytes / STEPS]) / 1e6
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return "{:.0f} MB | {:.0f} MB | {:.2f} MB".format(*found)


def rank_main(rank: int, size: int, store: str, name: str) -> None:
    er.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    found = traffic_of(WORKLOADS[name])
    if rank == 0:
        print(f"| {name} | {size} | {found} |", flush=True)
    dist.destroy_process_group()


def traffic() -> None:
    print_table(["workload", "ranks", "tables", "added by steps", "sent in a step"], [])
    for name in "one-hot", "multi-hot":
        for size in 2, 4, 8:
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(rank_main, (size, Path(folder, "store").as_uri(), name), size)


def timed(folder: str, launcher: str, flags: str) -> tuple[float, ...]:
    """Run the command on one core for each process. Return its seconds: in all, outside the run, reading, training."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: 2 if launcher else 1]))
    words = f"taskset -c {cores} {sys.executable} {launcher} -m embedrock train train --json {flags}"
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        done = subprocess.run([*words.split(), "--out", out], cwd=folder, capture_output=True, check=True)
        total, seconds = time.perf_counter() - start, json.loads(done.stdout)["seconds"]
        auc = er.Model.load(out).evaluate(Path(folder, "test"))["auc"]
    return total, total - seconds["total"], seconds["reading"], seconds["training"], auc


def train(rows: int = 2_000_000, rounds: int = 3) -> None:
    compileall.compile_dir(Path(embedrock.__file__).parent, quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as folder:
        for seed, (name, count) in enumerate({"train": rows, "test": rows // 10}.items()):
            with open(Path(folder, name), "wb") as file:
                write_click_log(file, count, seed=seed)
        samples = [[timed(folder, *run) for run in RUNS.values()] for _ in range(rounds)]
    found = [[*map(statistics.median, zip(*own, strict=True))] for own in zip(*samples, strict=True)]
    print_table(
        ["", "speed", "in all", "starting and ending", "reading", "training", "test AUC"],
        [
            [name, f"{found[0][0] / seconds[0]:.2f}", *(f"{x:.1f} s" for x in seconds), f"{auc:.4f}"]
            for name, (*seconds, auc) in zip(RUNS, found, strict=True)
        ],
    )


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for job in [traffic, train]:
        if sys.argv[1:2] in ([], [job.__name__]):
            job(*map(int, sys.argv[2:]))
