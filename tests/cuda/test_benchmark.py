"""The GPU benchmark and the first-run command, on work that is small enough for the interpreter. No time is judged."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from embedrock.backends import get_backend

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "row-wise Adagrad", "Adam"])
def test_the_sides_agree_and_fill_a_table(optimizer, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    gpu, device = importlib.import_module("gpu"), get_backend("cuda").gpu.device
    data = gpu.Data(gpu.Workload((50, 9), dim=8, batch_size=4, bag_length=2), device)
    data.ids = data.ids[:2]
    with_fbgemm = gpu.has_cuda_fbgemm() if device.type == "cuda" else bool(importlib.util.find_spec("fbgemm_gpu"))

    *_, (label, _, _, times_torch, times_fbgemm, _) = gpu.measure(
        data, optimizer, gpu.copy_bandwidth(data, 64), with_fbgemm
    )

    assert label == f"step, {optimizer}"
    assert (times_torch != "-", times_fbgemm != "-") == (
        optimizer != "row-wise Adagrad",
        with_fbgemm and optimizer != "Adam",
    )


def first_run(tmp_path, *arguments, options=()):
    command = [sys.executable, *options, BENCHMARKS / "gpu_first_run.py", "--out", tmp_path / "results.md", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_first_run_names_the_packages_that_it_lacks(tmp_path):
    result = first_run(tmp_path, options=["-S"])
    assert (result.returncode, result.stderr) == (1, "Install these packages first: torch, triton, numpy, ml_dtypes\n")


@pytest.mark.slow
def test_the_checks_need_no_other_package(tmp_path, monkeypatch):
    for name in ("llvmlite", "pyarrow", "scipy", "threadpoolctl", "xxhash"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = first_run(tmp_path, "--only", "segments", "norm", "float16", "bfloat16")
    assert result.returncode == 0, (tmp_path / "results.md").read_text()


@pytest.mark.slow
def test_the_first_run_goes_on_past_a_failure_and_writes_every_result(tmp_path):
    result = first_run(tmp_path, "--only", "misspelt", "long_bags", "faults")
    text = (tmp_path / "results.md").read_text()
    assert result.returncode == 1
    assert all(line in text for line in ("misspelt: FAILED", "KeyError", "long_bags: passed", "faults: passed")), text
