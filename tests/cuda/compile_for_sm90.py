"""Compiles for an H100 every kernel that some uses of the public interface launch. It needs no GPU, and runs none.

Triton cannot both interpret and compile in one process, so `test_compilation.py` starts this as a program.
Its arguments name the uses, and it prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import mock_h100
import numpy as np
import torch
import triton
from device_tensors import move
from engines import BUILT_IN, dim_for, ragged
from row_functions import FUNCTIONS, Applying
from torch_modules import ids, tables_of

import embedrock as er
from embedrock.backends import get_backend
from embedrock.dtypes import FLOATS, INTEGERS
from embedrock.optimizers.averaged import AveragedAdam

FLUSHING = r"\s(?!ex2\.)\S+\.ftz\S*\.f32"  # but for the first guess that libdevice's float64 `erf` refines


def loops_of(ptx):
    """The text of each loop that has no other inside it, from its label to the last jump back there."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\$L__BB\w+):", ptx, re.MULTILINE)}
    ends = {found[1]: found.end() for found in re.finditer(r"bra(?:\.uni)?\s+(\$L__BB\w+)", ptx)}
    headers = re.findall(r"^(\$L__BB\w+):[^\n]*(?:\n\s*//[^\n]*)*?This Inner Loop Header", ptx, re.MULTILINE)
    return [ptx[labels[label] : ends[label]] for label in headers]


def describe(compiled):
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": compiled.name,
        "sm_90": ".target sm_90" in ptx,
        "atomics": "atom." in ptx,
        "inexact": re.findall(r"arith\.remf", compiled.asm["ttir"]) + re.findall(FLUSHING, ptx),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loops": [
            {"barriers": len(re.findall(r"\bbar(?:rier)?\.", loop)), "loads": len(re.findall(r"ld\.global", loop))}
            | {"vectors": loop.count("ld.global.v4"), "adds floats": bool(re.search(r"add(\.rn)?\.f(32|64)", loop))}
            for loop in loops_of(ptx)
        ],
    }


def train(optimizer, dim=64, batch=None, feature=None, **table):
    config = er.TableConfig("t", vocabulary_size=9, dim=dim, optimizer=optimizer, **table)
    engine = er.Embedding({"x": er.FeatureConfig(config, **feature or {})}, device="cuda")
    batch = {"x": ragged([1] * 300, [2]) if batch is None else batch}
    engine.apply_gradients(batch, engine.lookup(batch).array)
    return engine


def plain():
    train(er.optimizers.RowWiseAdagrad(), combiner="mean")


def widths():
    for dim in (1, 4, 8, 16, 128, 300):
        train(er.optimizers.SGD(), dim, combiner="sum")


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
    mock_h100.install()
    kernels, warmup = {}, triton.JITFunction.warmup
    triton.JITFunction.warmup = lambda *a, **k: kernels.setdefault(id(found := warmup(*a, **k)), found)
    for use in sys.argv[1:]:
        globals()[use]()
    for compiled in kernels.values():
        print(json.dumps(describe(compiled)))
