"""How `embedrock train` scales with its file: one DeepFM epoch on generated Criteo-format logs of one vocabulary.

python benchmarks/ingest.py [ROWS ...]      # by default 500,000 and 5,000,000, which needs 3.5 GB of temporary disk
"""

import json
import os
import subprocess
import sys
import tempfile

from timing import print_table

ROWS = (500_000, 5_000_000)
LARGEST_COLUMN = 20_000  # the smaller log then holds nearly every value twice, so both train the same tables

# In a process of its own, because a child's peak memory is never below its parent's size when it was started.
GENERATE = f"""
import sys
from embedrock.data.synthetic import CRITEO_SIZES, write_click_log
with open(sys.argv[1], "wb") as file:
    write_click_log(file, int(sys.argv[2]), seed=0, sizes=[min(size, {LARGEST_COLUMN}) for size in CRITEO_SIZES])
"""


def measure(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "log.tsv")
        subprocess.run([sys.executable, "-c", GENERATE, path, str(rows)], check=True)
        command = [sys.executable, "-m", "embedrock", "train", path, "--epochs", "1", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            results = json.load(process.stdout)
            peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**results["seconds"], "peak": peak, "table rows": sum(c["table_rows"] for c in results["columns"])}


def main(sizes: tuple[int, ...] = ROWS) -> None:
    runs = {rows: measure(rows) for rows in sizes}
    first = runs[sizes[0]]
    print_table(
        ["rows", "table rows", "read and encode", "one epoch", "reading / epoch", "in all", "peak memory"],
        [
            [
                f"{rows:,}",
                f"{run['table rows']:,}",
                f"{run['reading']:.1f} s",
                f"{run['training']:.1f} s",
                f"{run['reading'] / run['training']:.2f}",
                f"{run['total']:.1f} s ({run['total'] / first['total']:.1f}x)",
                f"{run['peak'] / 1e6:.0f} MB ({run['peak'] / first['peak']:.2f}x)",
            ]
            for rows, run in runs.items()
        ],
    )


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or ROWS)
