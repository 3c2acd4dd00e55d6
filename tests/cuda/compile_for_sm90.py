"""Compiles for an H100 every kernel that some uses of the public interface launch. It needs no GPU, and runs none.

Triton cannot both interpret and compile in one process, so `test_compilation.py` starts this as a program.
Its arguments name the uses, and it prints a line of JSON for each launch.
"""

import json
import sys

import numpy as np
import torch
import triton
from device_tensors import move
from engines import BUILT_IN, dim_for, ragged
from row_functions import FUNCTIONS, Applying
from torch_modules import ids, tables_of
from triton.backends.compiler import GPUTarget

import embedrock as er
from embedrock.backends import get_backend
from embedrock.backends.cuda import backend, gpu
from embedrock.dtypes import FLOATS, INTEGERS
from embedrock.locks import Lock
from embedrock.optimizers.averaged import AveragedAdam


class H100:
    """All that Triton's compiler asks of a driver."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompilingGpu(gpu.Gpu):
    def __init__(self):
        self.device, self._interpreter = torch.device("cpu"), Lock()

    def launch(self, kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **gpu.OPTIONS)
        ptx = compiled.asm["ptx"]
        facts = {"cubin": len(compiled.asm["cubin"]), "sm_90": ".target sm_90" in ptx, "atomics": "atom." in ptx}
        print(json.dumps({"kernel": compiled.name, "vectors": "ld.global.v4" in ptx, **facts}), flush=True)


def train(optimizer, dim=64, batch=None, feature=None, **table):
    config = er.TableConfig("t", vocabulary_size=9, dim=dim, optimizer=optimizer, **table)
    engine = er.Embedding({"x": er.FeatureConfig(config, **feature or {})}, device="cuda")
    batch = {"x": ragged([1] * 300, [2]) if batch is None else batch}
    engine.apply_gradients(batch, engine.lookup(batch).array)
    return engine


def plain():
    train(er.optimizers.RowWiseAdagrad(), combiner="sum")


def optimizers():
    clipped = {"clipvalue": 1.0, "clip_weight_min": -1.0, "clip_weight_max": 1.0, "weight_decay_factor": 0.1}
    variants = [er.optimizers.Adam(lazy_adam=False, bias_correction=True), er.optimizers.SGD(**clipped)]
    variants.append(AveragedAdam(prior_factor=0.1, epsilon=0.1, span=9, warm_up=9))
    for optimizer in [*(kind() for kind in BUILT_IN), *variants]:
        dim = dim_for(type(optimizer), 64)
        train(optimizer, dim).load("t", {"parameters": np.ones((9, dim), np.float32)})


def functions():
    train(Applying(names=tuple(FUNCTIONS)), 5)


def formats():
    sgd = er.optimizers.SGD()
    train(sgd, 1, np.int32([1, 2]))
    train(sgd, 300, ragged([1, 2], [3], weights=[1, 2, 3]), combiner="sqrtn")
    train(sgd, 7, feature={"max_sequence_length": 3, "invalid_ids": "drop"})
    train(sgd, quantization_config=er.QuantizationConfig(num_buckets=16, lower=-1.0, upper=1.0))
    train(er.optimizers.RowWiseAdagrad(), 2048)
    for dtype in ("bfloat16", "float16"):
        train(sgd, dtype=dtype)


def guards():
    """The scan for NaN, and the norm of the gradient."""
    train(er.optimizers.SGD()).apply_gradients({"x": [1]}, np.ones((1, 64), np.float32), skip_nonfinite=True)
    tables = move(tables_of(), "cuda")
    tables.optimizer()
    tables(ids(1)).array.sum().backward()
    for order in (2, 1.5, torch.inf):
        tables.handle.grad.norm(order)


def segments():
    ids = np.zeros(300, np.int32)
    for dtype in sorted(FLOATS | INTEGERS, key=str):
        data = get_backend("cuda").place(np.ones((2, 8), dtype))
        er.sparse_segment_sum(data, ids, ids)
        if dtype in FLOATS:
            er.sparse_segment_mean_grad(data, ids, ids, 2)


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100())
    backend.Gpu, gpu.INTERPRETED = CompilingGpu, True  # memory is the host's, but tiles stay those of a GPU
    for use in sys.argv[1:]:
        globals()[use]()
