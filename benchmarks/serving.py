"""Tables that are small or larger than memory.

`python benchmarks/serving.py` times lookups from exports beside float32 tables and FBGEMM's int8 inference module.
`python benchmarks/serving.py FOLDER` trains a table larger than this machine's memory there, and deletes it again.
"""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS, Workload

import embedrock as er
from embedrock import machine

OVERSIZE = 1.1
BATCH_SIZE, DIM, SECONDS = 4096, 128, 20


def fbgemm_int8(workload: Workload, engine: er.Embedding) -> Callable[[int], np.ndarray]:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe
    from fbgemm_gpu.split_embedding_configs import SparseType

    logging.disable(logging.WARNING)
    torch.set_num_threads(er.get_num_threads())
    specs = [("", size, workload.dim, SparseType.INT8, tbe.EmbeddingLocation.HOST) for size in workload.sizes]
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=SparseType.FP32)
    module.fill_random_weights()
    for (codes, scales), key in zip(module.split_embedding_weights(), workload.keys, strict=True):
        rows = torch.from_numpy(engine.retrieve(key)["parameters"])
        fused = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 8)
        codes.copy_(fused[:, :-4])
        scales.copy_(fused[:, -4:])
    batches = [
        (torch.from_numpy(batch.values).int(), torch.from_numpy(batch.offsets).int()) for batch in workload.batches
    ]
    return lambda number: module(*batches[number]).numpy()


def lookups(workload: Workload, folder: Path) -> dict[str, float]:
    def looking_up(engine: er.Embedding) -> Callable[[int], np.ndarray]:
        return lambda number: engine.lookup(workload.batches[number]).array

    engine = er.Embedding(workload.features(None))
    sides = {"float32, in memory": looking_up(engine), "FBGEMM int8": fbgemm_int8(workload, engine)}
    for dtype in ("float32", "bfloat16", "int8", "int4"):
        engine.export(folder / dtype, dtype=dtype)
        sides[f"{dtype} export"] = looking_up(er.Embedding.restore(folder / dtype, read_only=True))
    exact = sides["float32, in memory"](0)
    for name, side in sides.items():  # even 16 levels are within a tenth of the values' size
        assert np.linalg.norm(side(0) - exact) <= (0.1 if "int4" in name else 0.01) * np.linalg.norm(exact), name
    return medians(sides, BATCHES)


def train_skewed(rows: int, directory: str | None) -> list[str]:
    """Adagrad on Zipf ids that are never repeated as a batch, with the hot rows scattered over the table."""
    table = er.TableConfig("t", vocabulary_size=rows, dim=DIM, optimizer=er.optimizers.Adagrad())
    start = time.perf_counter()
    engine = er.Embedding({"x": er.FeatureConfig(table)}, directory=directory)
    built, rng, times = time.perf_counter() - start, np.random.default_rng(0), []
    gradient = rng.standard_normal((BATCH_SIZE, DIM), np.float32)
    while sum(times) < (SECONDS if directory else 1):
        ranks = (rows ** rng.random(BATCH_SIZE)).astype(np.int64)
        batch, start = {"x": ranks * 2_654_435_761 % rows}, time.perf_counter()
        engine.lookup(batch)
        engine.apply_gradients(batch, gradient)
        times.append(time.perf_counter() - start)
    late = times[len(times) // 2 :]
    size = f"{rows * 2 * DIM * 4 / 1e9:.1f} GB"
    return [size, f"{built:.0f} s", milliseconds(statistics.mean(late)), f"{BATCH_SIZE / statistics.mean(late):,.0f}"]


def beyond_memory(folder: str) -> None:
    rows = int(OVERSIZE * machine.total_memory()) // (2 * DIM * 4)
    cases = {
        "in memory": (rows // 16, None),
        "in a file": (rows // 16, folder),
        "in a file, beyond memory": (rows, folder),
    }
    print(f"With {machine.total_memory() / 1e9:.1f} GB of memory and {er.get_num_threads()} threads:")
    print_table(
        ["", "size", "to build", "a step", "ids a second"],
        [[name, *train_skewed(*case)] for name, case in cases.items()],
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        times = lookups(WORKLOADS["uniform"], Path(folder))
    print(f"A lookup on the uniform workload, on {er.get_num_threads()} threads:")
    rows = [[name, milliseconds(t), f"**{times['float32, in memory'] / t:.2f}**"] for name, t in times.items()]
    print_table(["", "time", "times float32's speed"], rows)


if __name__ == "__main__":
    beyond_memory(sys.argv[1]) if len(sys.argv) > 1 else main()
