"""Resident memory beside the bytes of the tables themselves, each figure from a process of its own. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import print_table
from workloads import Workload

import embedrock as er

OPTIMIZERS = {
    "SGD": er.optimizers.SGD(),
    "RowWiseAdagrad": er.optimizers.RowWiseAdagrad(),
    "Adam": er.optimizers.Adam(),
}


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_during(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident()
    action()
    return resident("VmHWM") - before


def table_overhead(dim: int, optimizer: str, rows: int) -> list[str]:
    small, large = (Workload((size,), dim, batch_size=4096, bag_length=4, skewed=False) for size in (100_000, rows))
    warm = er.Embedding(small.features(OPTIMIZERS[optimizer]))
    small.stepper(warm)(0)
    row_bytes = sum(array[0].nbytes for array in warm.retrieve("f0", num_shards=1000).values())
    engines = []
    built = peak_during(lambda: engines.append(er.Embedding(large.features(OPTIMIZERS[optimizer]))))
    step = large.stepper(engines[0])
    step(0)
    stepped = peak_during(lambda: [step(batch) for batch in range(20)])
    return [f"{optimizer}, {rows:,} by {dim}", f"{built / (rows * row_bytes):.3f}", f"{stepped / 1e6:.1f} MB"]


def growth(what: str, count: int) -> list[str]:
    """Memory gained over `count` rounds, after a tenth as many to warm up."""
    workload = Workload((10_000,) * 4, dim=16, batch_size=512, bag_length=1)
    features, ids, rng = workload.features(er.optimizers.Adam()), workload.batches[0].values, np.random.default_rng(0)
    engine = er.Embedding(features)

    def run(rounds: int) -> int:
        for size in rng.integers(1, 513, rounds):
            used = er.Embedding(features) if what == "engines" else engine
            batch = er.Batch(workload.keys, ids[: 4 * size], None)
            used.lookup(batch)
            used.apply_gradients(batch, workload.gradient[:size])
        return resident()

    before = run(count // 10)
    return [f"{count:,} {what}", f"{(run(count) - before) / 1e6:.1f} MB"]


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        cases = [(dim, name, 64_000_000 // dim) for dim in (16, 64) for name in OPTIMIZERS]
        rows = [pool.submit(table_overhead, *case).result() for case in cases]
        print_table(["table", "peak while built, over its bytes", "peak added by warm steps"], rows)
        print_table(["after", "memory gained"], list(pool.map(growth, ["steps", "engines"], [100_000, 1000])))


if __name__ == "__main__":
    main()
