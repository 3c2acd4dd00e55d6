"""The GPU benchmark runs, and its sides agree, on a workload small enough for the interpreter. No time is judged."""

import importlib.util
from pathlib import Path

import pytest

from embedrock.backends import get_backend


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "row-wise Adagrad", "Adam"])
def test_the_sides_agree_and_fill_a_table(optimizer, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    gpu, device = importlib.import_module("gpu"), get_backend("cuda").gpu.device
    data = gpu.Data(gpu.Workload((50, 9), dim=8, batch_size=4, bag_length=2), device)
    data.ids = data.ids[:2]
    with_fbgemm = gpu.has_cuda_fbgemm() if device.type == "cuda" else bool(importlib.util.find_spec("fbgemm_gpu"))

    *_, (label, _, times_torch, times_fbgemm, _) = gpu.measure(
        data, optimizer, gpu.copy_bandwidth(data, 64), with_fbgemm
    )

    assert label == f"step, {optimizer}"
    assert (times_torch != "-", times_fbgemm != "-") == (
        optimizer != "row-wise Adagrad",
        with_fbgemm and optimizer != "Adam",
    )
