"""Every kernel compiles for an H100, with every optimizer. That needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def kernels_of(use):
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, HERE / "compile_for_sm90.py", use]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    kernels = list(map(json.loads, result.stdout.splitlines()))
    assert all(kernel["sm_90"] for kernel in kernels)
    assert [kernel["inexact"] for kernel in kernels] == [[]] * len(kernels)
    assert {kernel["kernel"] for kernel in kernels} >= {"combine", "list_terms", "arrange_terms", "step_rows"}
    return kernels


def hot_loops(kernels):
    """The loops that sum rows, gradients, weights or subtotals, with their kernels' names."""
    return [(kernel["kernel"], loop) for kernel in kernels for loop in kernel["loops"] if loop["adds floats"]]


@pytest.mark.parametrize("use", ["plain", pytest.param("widths", marks=pytest.mark.slow)])
def test_the_hot_loops_have_no_barrier_and_nothing_spills(use):
    kernels = kernels_of(use)
    assert {name for name, _ in hot_loops(kernels)} >= {"combine", "arrange_terms", "step_rows"}
    assert [found for found in hot_loops(kernels) if found[1]["barriers"]] == []
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    if use == "plain":
        assert not any(kernel["atomics"] for kernel in kernels if kernel["kernel"] == "step_rows")
        with_vectors = [name for name, loop in hot_loops(kernels) if loop["vectors"]]
        assert with_vectors == ["combine"] * 3 + ["arrange_terms"] + ["step_rows"] * 2  # all that read rows


@pytest.mark.slow
@pytest.mark.parametrize("use", ["optimizers", "functions", "formats", "guards", "segments"])
def test_every_variant_compiles_to_exact_arithmetic(use):
    assert kernels_of(use)
