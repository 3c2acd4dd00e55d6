"""How a step's cost grows with each size and with threads, and what starting costs."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from timing import medians, milliseconds, print_table
from workloads import BATCHES, Workload

import embedrock as er

BASE = Workload((100_000,) * 26, dim=16, batch_size=2048, bag_length=2)
TENFOLD = {
    "batch, 2,048 to 20,480": replace(BASE, batch_size=20_480),
    "ids a bag, 2 to 20": replace(BASE, bag_length=20),
    "rows, 100,000 to 1,000,000": replace(BASE, sizes=(1_000_000,) * 26),
    "tables, 26 to 260": replace(BASE, sizes=(100_000,) * 260),
}
ONE_TABLE = Workload((4_000_000,), dim=64, batch_size=4096, bag_length=32)
IMPORT = "import time; start = time.perf_counter(); from embedrock import Embedding; print(time.perf_counter() - start)"
FIRST_STEP = """
import time, scaling
step = scaling.build(scaling.BASE)
start = time.perf_counter()
step(0)
print(time.perf_counter() - start)
"""


def build(workload: Workload) -> Callable[[int], None]:
    return workload.stepper(er.Embedding(workload.features(er.optimizers.Adagrad())))


def speedup(workload: Workload, threads: int) -> float:
    step = build(workload)

    def on(count: int) -> Callable[[int], object]:
        return lambda batch: (er.set_num_threads(count), step(batch))

    times = medians({"one": on(1), "all": on(threads)}, BATCHES, rounds=3)
    return times["one"] / times["all"]


def in_a_new_process(code: str) -> str:
    command = [sys.executable, "-c", code]
    return milliseconds(
        statistics.median(float(subprocess.check_output(command, cwd=Path(__file__).parent)) for _ in range(5))
    )


def main() -> None:
    base, threads, rows = build(BASE), er.get_num_threads(), []
    for label, workload in TENFOLD.items():
        times = medians({"base": base, "tenfold": build(workload)}, BATCHES, rounds=2)
        rows.append([f"ten times the {label}", f"{times['tenfold'] / times['base']:.1f} times the time"])
    for label, workload in (("skewed", ONE_TABLE), ("uniform", replace(ONE_TABLE, skewed=False))):
        rows.append(
            [f"{threads} threads on one table, {label} ids", f"{speedup(workload, threads):.2f} times one thread"]
        )
    rows.append(["`from embedrock import Embedding`", in_a_new_process(IMPORT)])
    rows.append(["the first step with 26 tables, which compiles", in_a_new_process(FIRST_STEP)])
    print_table(["", ""], rows)


if __name__ == "__main__":
    main()
