"""Time and extra memory of saving and restoring 2 GB of tables, beside torch.save and torch.load."""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import print_table

import embedrock as er

ROWS, DIM, ROUNDS = 4_000_000, 64, 3
ARRAYS = ("parameters", "accumulators")
TABLE_BYTES = len(ARRAYS) * ROWS * DIM * 4
SAMPLE = {"num_shards": 1000, "shard_id": 999, "sharding_strategy": "mod"}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(action, tables_to_come=0):
    """The result, its seconds, and how far it raised the process's peak memory beyond any tables that it made."""
    before, start = peak_bytes(), time.perf_counter()
    result = action()
    return result, time.perf_counter() - start, peak_bytes() - before - tables_to_come


def fingerprint(engine):
    return [array.tobytes() for array in engine.retrieve("items", **SAMPLE).values()]


def save(folder):
    table = er.TableConfig("items", vocabulary_size=ROWS, dim=DIM, optimizer=er.optimizers.Adagrad())
    engine = er.Embedding({"item": er.FeatureConfig(table)})
    _, seconds, extra = measure(lambda: engine.save(folder))
    return fingerprint(engine), seconds, extra


def restore(folder):
    engine, seconds, extra = measure(lambda: er.Embedding.restore(folder), TABLE_BYTES)
    return fingerprint(engine), seconds, extra


def torch_save(folder):
    import torch

    tensors = {name: torch.full((ROWS, DIM), 0.1) for name in ARRAYS}

    def durably():
        with (folder / "torch.pt").open("wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    return measure(durably)


def torch_load(folder):
    import torch

    return None, *measure(lambda: torch.load(folder / "torch.pt"), TABLE_BYTES)[1:]


def in_new_process(side, folder):
    """A peak never falls, so each measurement needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(side, folder).result()


def main():
    sides = {
        "engine.save": save,
        "torch.save and fsync": torch_save,
        "Embedding.restore": restore,
        "torch.load": torch_load,
    }
    runs = {name: [] for name in sides}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for name, side in sides.items():
                runs[name].append(in_new_process(side, Path(folder)))
        assert runs["engine.save"][-1][0] == runs["Embedding.restore"][-1][0]

    rows = []
    for name, results in runs.items():
        _, seconds, extras = zip(*results, strict=True)
        extra = max(*extras, 0)
        rows.append(
            [name, f"{statistics.median(seconds):.2f} s", f"{extra / 1e6:.0f} MB", f"{extra / TABLE_BYTES:.1%}"]
        )
    print_table([f"{TABLE_BYTES / 1e9:.2f} GB", "median time", "most extra memory", "of the tables"], rows)


if __name__ == "__main__":
    main()
