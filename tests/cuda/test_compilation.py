"""Every kernel compiles for an H100, with every optimizer. That needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def launches_of(use):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, HERE / "compile_for_sm90.py", use]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    launches = list(map(json.loads, result.stdout.splitlines()))
    assert all(launch["sm_90"] and launch["cubin"] for launch in launches)
    return launches


def test_rows_move_in_vectors_and_without_atomics():
    launches = launches_of("plain")
    assert {launch["kernel"] for launch in launches if launch["atomics"]} == {"check_bags"}  # it counts dropped ids
    assert [launch["vectors"] for launch in launches if launch["kernel"] in ("combine", "step_rows")] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("use", ["optimizers", "functions", "formats", "guards", "segments"])
def test_every_variant_compiles(use):
    assert {launch["kernel"] for launch in launches_of(use)} >= {"check_bags", "combine", "list_terms", "step_rows"}
