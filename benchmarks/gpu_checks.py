"""Short uses that between them launch each kind of GPU kernel. Given a name, this compares one with the reference."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import embedrock as er
from embedrock import optimizers, risc
from embedrock.backends import get_backend
from embedrock.embedding.engine import engine_of

ROWS, ADAM = 500, optimizers.Adam(bias_correction=True)


def engine_on(device: str, optimizer: Any = ADAM, dim: int = 64, feature: Any = (), **options: Any) -> er.Embedding:
    tables = [er.TableConfig(name, vocabulary_size=ROWS, dim=dim, optimizer=optimizer, **options) for name in "ab"]
    return er.Embedding({x.name: er.FeatureConfig(x, **dict(feature)) for x in tables}, device=device)


def on(device: str, array: np.ndarray) -> Any:
    return get_backend(device).place(array).tensor if device == "cuda" else array


def to_host(x: Any) -> np.ndarray:
    return x.cpu().numpy() if isinstance(x, torch.Tensor) else x


def batch_on(device: str, longest: int = 9, weighted: bool = False, least_id: int = 0) -> er.Batch:
    """Two features of 40 bags, or of single ids if `longest` is 0. Half of the ids are the same one."""
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, longest, *rng.integers(9, size=79)])
    count = offsets[-1] if longest else 80
    ids, weights = rng.integers(least_id, ROWS, count) * rng.integers(2, size=count), rng.random(count, np.float32)
    arrays = ids, offsets if longest else None, weights if weighted else None
    return er.Batch(["a", "b"], *(x if x is None else on(device, x) for x in arrays))


def trained(engine: er.Embedding, batch: er.Batch, steps: int = 2, **options: Any) -> list[Any]:
    found = []
    for _ in range(steps):
        found.append(engine.lookup(batch).array)
        engine.apply_gradients(batch, abs(found[-1]) + 1, **options)
    return [found[-1], *state_of(engine)]


def state_of(engine: er.Embedding) -> list[np.ndarray]:
    return [np.array([*engine.dropped_ids.values()]), *(x for name in "ab" for x in engine.retrieve(name).values())]


def faults(device: str) -> list[Any]:
    engine, batch, verdicts = engine_on(device), batch_on(device), []
    gradient = on(device, np.full((40, 128), np.nan, np.float32))
    for bad in (batch_on(device, least_id=-ROWS), dataclasses.replace(batch, offsets=batch.offsets**2)):
        try:
            engine.apply_gradients(bad, gradient)
        except er.InvalidArgumentError as error:
            verdicts.append(len(str(error)))
    verdicts.append(engine.apply_gradients(batch, gradient, skip_nonfinite=True))
    return [np.array(verdicts), *state_of(engine)]


def captured(device: str) -> list[Any]:
    """One step and then three more, which on a card are replays of a CUDA graph."""
    engine, batch = engine_on(device), batch_on(device)
    gradient = on(device, np.ones((40, 128), np.float32))

    def step() -> None:
        engine.lookup(batch)
        engine.apply_gradients(batch, gradient)

    engine.never_wait()
    step()
    again = step
    if device == "cuda" and gradient.is_cuda and torch.__version__ >= "2.11":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        again = graph.replay
    for _ in range(3):
        again()
    engine.synchronize()
    return state_of(engine)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arithmetic(optimizers.Optimizer):
    """Keeps the results of the functions that a card computes otherwise than Triton's interpreter."""

    def slots(self) -> dict[str, optimizers.Slot]:
        return dict.fromkeys(["fmod", "remainder", "floor", "root", "power"], optimizers.Slot(fill=0.0))

    def update(self, row: Any, gradient: Any, step: Any) -> Any:
        x, y = row.parameters, gradient
        rests = {"fmod": risc.fmod(x, y), "remainder": risc.remainder(x, y)}
        return row.replace(**rests, floor=risc.floor(x), root=risc.sqrt(x) * 1e20, power=risc.power(x, y))


def arithmetic(device: str) -> list[Any]:
    values = np.float32([0, 1, -3, 2.5, 1e20, 1e-40, -1e-40, np.inf, -np.inf, np.nan])
    x, y = (np.resize(grid, (ROWS, 1)) for grid in np.meshgrid(values, values))
    engine = engine_on(device, Arithmetic(), 1, combiner="sum")
    engine.load("a", {"parameters": x})
    engine.apply_gradients({"a": np.arange(ROWS)}, y)
    return state_of(engine)


def norm(device: str) -> list[Any]:
    engine = engine_of(engine_on(device))
    terms = [(engine.prepare(batch_on(device)), on(device, np.ones((40, 128), np.float32)), 1.0)]
    return [engine.gradient_norm(terms, order) for order in (2.0, np.inf)]


def segments(device: str) -> list[Any]:
    data, ids = np.arange(4000, dtype=np.float32).reshape(ROWS, 8), np.arange(900) % ROWS
    if device != "cuda":  # on the host these ops always run in LLVM's kernels, which the machine may lack
        means, gradient = data[ids].reshape(3, 300, 8).mean(axis=1), np.zeros_like(data)
        np.add.at(gradient, ids, means.repeat(300, axis=0) / 300)
        return [means, gradient]
    data, ids, segment_ids = (on(device, x) for x in (data, ids, np.arange(900) // 300))
    means = er.sparse_segment_mean(data, ids, segment_ids)
    return [means, er.sparse_segment_mean_grad(means, ids, segment_ids, ROWS)]


def narrow(dtype: str, device: str) -> list[Any]:
    """16-bit rows and 32-bit ids. No id repeats, so no sum's order can change a rounding."""
    engine, ids = engine_on(device, SGD, dtype=dtype), np.arange(80, dtype=np.int32)
    return trained(engine, er.Batch(["a", "b"], on(device, ids), None))


SGD, LEVELS = optimizers.SGD(), er.QuantizationConfig(num_buckets=16, lower=-1.0, upper=1.0)
SEQUENCE = {"max_sequence_length": 4, "invalid_ids": "drop"}
CHECKS: dict[str, Callable[[str], list[Any]]] = {
    "one_hot": lambda x: trained(engine_on(x, optimizers.Adagrad(), 16), batch_on(x, 0)),
    "long_bags": lambda x: trained(engine_on(x, combiner="sqrtn"), batch_on(x, 3000, weighted=True)),
    "odd_rows": lambda x: trained(engine_on(x, SGD, 301, combiner="mean"), batch_on(x, 300)),
    "whole_rows": lambda x: trained(engine_on(x, optimizers.RowWiseAdagrad(), 512), batch_on(x)),
    "every_row": lambda x: trained(engine_on(x, optimizers.Adam(lazy_adam=False)), batch_on(x)),
    "sequences": lambda x: trained(engine_on(x, SGD, 8, SEQUENCE), batch_on(x, least_id=-ROWS)),
    "bfloat16": lambda x: narrow("bfloat16", x),
    "float16": lambda x: narrow("float16", x),
    "quantized": lambda x: trained(engine_on(x, SGD, quantization_config=LEVELS), batch_on(x), 1),
    **{check.__name__: check for check in (faults, captured, arithmetic, norm, segments)},
}

if __name__ == "__main__":
    for found, expected in zip(*map(CHECKS[sys.argv[1]], ("cuda", "reference")), strict=True):
        np.testing.assert_allclose(to_host(found), to_host(expected), rtol=1e-4, atol=1e-5)  # sums in another order
