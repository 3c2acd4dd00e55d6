"""One epoch of the default model, beside torch doing nothing but the matrix products of its steps.

pip install '.[torch]'
python benchmarks/epoch.py [ROWS [ROUNDS]]      # by default 1,000,000 rows
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import SETTLE_SECONDS, print_table

import embedrock as er
from embedrock.data.synthetic import write_click_log

BATCH = 1024
WIDTHS = (39 * 16, 256, 128, 1)  # of the default perceptron, on the log's 39 columns
PEER_STEPS = 200


def our_speed(log: Path) -> float:
    return float(er.train(log, epochs=1).results["examples_per_second"])


def peer_speed() -> float:
    """Each layer takes three products: its output, and the gradients of its input and of its weights."""
    products = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        x, weights, gradient = torch.randn(BATCH, inputs), torch.randn(inputs, outputs), torch.randn(BATCH, outputs)
        products += [(a, b, a @ b) for a, b in ((x, weights), (gradient, weights.T), (x.T, gradient))]
    start = time.perf_counter()
    for _ in range(PEER_STEPS):
        for a, b, result in products:
            torch.mm(a, b, out=result)
    return PEER_STEPS * BATCH / (time.perf_counter() - start)


def main(rows: int = 1_000_000, rounds: int = 5) -> None:
    torch.set_num_threads(threads := er.get_num_threads())
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        with open(log := Path(folder) / "train.tsv", "wb") as file:
            write_click_log(file, rows, seed=0)
        for _ in range(1 + rounds):
            time.sleep(SETTLE_SECONDS)
            ours = our_speed(log)
            time.sleep(SETTLE_SECONDS)
            samples.append((ours, peer_speed()))
    ours, theirs = map(statistics.median, zip(*samples[1:], strict=True))  # the first round warms up
    print_table(
        ["rows", "threads", "an epoch, examples/s", "torch's products, examples/s", "speed"],
        [[f"{rows:,}", threads, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
