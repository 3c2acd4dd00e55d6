"""From a file to a linear model and its predictions, beside Vowpal Wabbit, and reading beside Polars.

pip install '.[benchmark]'
python benchmarks/files.py [ROWS [ROUNDS]]      # by default 2,000,000 rows, which needs 3 GB of temporary disk
"""

import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from timing import print_table

import embedrock
from embedrock.data.sources.names import CRITEO_CATEGORIES, CRITEO_NUMBERS
from embedrock.data.synthetic import write_click_log

NAMES = ["label", *CRITEO_NUMBERS, *CRITEO_CATEGORIES]
OURS, PEER = "-m embedrock", "-m vowpalwabbit --quiet"
TRAIN = "--model lr --epochs 1 --json --out"

COMMANDS = {
    "Vowpal Wabbit trains": f"{PEER} -d train.vw -b 24 --loss_function logistic -f model.vw",
    "train on text": f"{OURS} train train.tsv {TRAIN} model",
    "train on Parquet": f"{OURS} train train.parquet {TRAIN} other",
    "Vowpal Wabbit predicts": f"{PEER} -d train.vw -t -i model.vw --link logistic -p predictions.txt",
    "predict on text": f"{OURS} predict model train.tsv",
    "predict on Parquet": f"{OURS} predict model train.parquet",
}
"""Each is timed as a whole process."""

_START = "import embedrock as er, pandas as pd, polars as pl; model = er.Model.load('model'); er.train; data = "
_DATA = {
    "text": "'train.tsv'",
    "pandas": "pd.read_parquet('train.parquet')",
    "Polars": "pl.read_parquet('train.parquet')",
}
CALLS = {
    "Polars reads": ("import polars as pl", "pl.read_csv('train.tsv', separator='\\t', has_header=False)"),
    "Arrow reads": (
        "import pyarrow.csv as csv",
        "csv.read_csv('train.tsv', csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter='\\t'))",
    ),
    **{f"er.train on {x}": (_START + data, "er.train(data, model='lr', epochs=1)") for x, data in _DATA.items()},
    **{f"Model.predict on {x}": (_START + data, "model.predict(data)") for x, data in _DATA.items()},
}
"""Each is the first call in a new process, after its set-up."""

COMPARED = [
    ("train on text", "Vowpal Wabbit trains"),
    ("read and encode", "Polars reads"),
    ("read and encode", "Arrow reads"),
    ("predict on text", "Vowpal Wabbit predicts"),
    *((f"{work} on Parquet", f"{work} on text") for work in ("train", "predict")),
    *((f"{call} on {x}", f"{call} on text") for call in ("er.train", "Model.predict") for x in ("pandas", "Polars")),
]


def write_files(folder: Path, name: str, rows: int, seed: int) -> np.ndarray:
    """Write a log as text, as Parquet, and in the peer's format with its numbers in buckets. Return the labels."""
    with open(folder / f"{name}.tsv", "wb") as file:
        labels, _ = write_click_log(file, rows, seed=seed)
    types = dict.fromkeys(NAMES, pl.Int64) | dict.fromkeys(CRITEO_CATEGORIES, pl.String)
    log = pl.read_csv(folder / f"{name}.tsv", separator="\t", has_header=False, schema=types)
    log.write_parquet(folder / f"{name}.parquet")
    buckets = [pl.lit(f"{x[1:]}_") + (4 * pl.col(x).log1p()).cast(pl.Int32).cast(pl.String) for x in CRITEO_NUMBERS]
    line = pl.concat_str(
        2 * pl.col("label") - 1, pl.lit("|"), *buckets, *CRITEO_CATEGORIES, separator=" ", ignore_nulls=True
    )
    log.select(line).write_csv(folder / f"{name}.vw", include_header=False, quote_style="never")
    return labels


def run(folder: Path, *arguments: str) -> tuple[float, Path]:
    """Run Python. Return its seconds, and the file that has its output."""
    with open(folder / "output", "wb") as output:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=folder, stdout=output, stderr=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start, folder / "output"


def one_round(folder: Path) -> dict[str, float]:
    seconds = {}
    for name, command in COMMANDS.items():
        seconds[name], output = run(folder, *command.split())
        if name == "train on text":
            seconds["read and encode"] = json.loads(output.read_text())["seconds"]["reading"]
    for name, (setup, call) in CALLS.items():
        program = f"{setup}\nimport time\nstart = time.perf_counter()\n{call}\nprint(time.perf_counter() - start)"
        seconds[name] = float(run(folder, "-c", program)[1].read_text())
    return seconds


def main(rows: int = 2_000_000, rounds: int = 5) -> None:
    compileall.compile_dir(Path(embedrock.__file__).parent, quiet=1)  # as an installation does
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name), "train", rows, seed=0)
        labels = write_files(folder, "test", rows // 10, seed=1)
        samples = [one_round(folder) for _ in range(1 + rounds)][1:]  # the first warms up
        run(folder, *COMMANDS["Vowpal Wabbit predicts"].replace("train.vw", "test.vw").split())
        theirs = roc_auc_score(labels, np.loadtxt(folder / "predictions.txt"))
        ours = embedrock.Model.load(folder / "model").evaluate(folder / "test.tsv")["auc"]
    median = {name: statistics.median(sample[name] for sample in samples) for name in samples[0]}
    print_table(
        ["work", "time", "beside", "time", "speed"],
        [[a, f"{median[a]:.2f} s", b, f"{median[b]:.2f} s", f"{median[b] / median[a]:.2f}x"] for a, b in COMPARED],
    )
    print(f"\nTest AUC: {ours:.4f}, and {theirs:.4f} for Vowpal Wabbit.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
