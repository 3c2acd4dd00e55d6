"""How the memory and the time of `embedrock train` grow with its file, for logs whose vocabularies do not.

python benchmarks/ingest.py [ROWS ...]      # by default 500,000 and 5,000,000, which needs 12 GB of temporary disk
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile

from timing import print_table

ROWS = (500_000, 5_000_000)
LARGEST_COLUMN = 20_000  # the smaller log then holds nearly every value twice, so both train the same tables
LOGS = {
    "Criteo's layout": None,
    "cells of 1 KB": (1000, 1),
    "lists of 200 ids": (5, 200),
}  # bytes of an item, and items


def write(path: str, log: str, rows: int) -> None:
    import numpy as np

    from embedrock.data.synthetic import CRITEO_SIZES, write_click_log

    with open(path, "wb") as file:
        if LOGS[log] is None:
            write_click_log(file, rows, seed=0, sizes=[min(size, LARGEST_COLUMN) for size in CRITEO_SIZES])
            return
        (size, items), random = LOGS[log], np.random.default_rng(0)
        words = np.array([f"w{index}".rjust(size, "x") + "|" for index in range(5000)], "S")
        file.write(b"label,price,text\n")
        for _ in range(0, rows, 10_000):
            cells = zip(random.random(10_000), words[random.integers(len(words), size=(10_000, items))], strict=True)
            file.writelines(b"%d,%f,%b\n" % (price < random.random(), price, x.tobytes()[:-1]) for price, x in cells)


def measure(log: str, rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "log")
        # In a process of its own, because a child's peak memory is never below its parent's size when it was started.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write, (path, log, rows))
        command = [sys.executable, "-m", "embedrock", "train", path, "--model", "lr", "--epochs", "1", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            results = json.load(process.stdout)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {**results["seconds"], "peak": peak, "size": os.path.getsize(path)}


def main(sizes: tuple[int, ...] = ROWS) -> None:
    table = []
    for log in LOGS:
        runs = [measure(log, rows) for rows in sizes]
        for rows, run in zip(sizes, runs, strict=True):
            peak = f"{run['peak'] / 1e6:.0f} MB ({run['peak'] / runs[0]['peak']:.2f}x)"
            table.append([log, f"{rows:,}", f"{run['size'] / 1e6:,.0f} MB", f"{run['reading']:.1f} s", peak])
    print_table(["log", "rows", "file", "read and encode", "peak memory"], table)


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or ROWS)
