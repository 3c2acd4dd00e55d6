"""Every test elsewhere that takes a `device`, on this one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
TAKES_A_DEVICE = re.compile(r"def test_\w+\([^)]*\bdevice\b")
HOST_ONLY = ("keys/*", "serving/test_directory.py", "serving/test_export.py")  # test_tensors.py checks the refusals
FILES = [
    path
    for path in sorted(TESTS.glob("*/test_*.py"))
    if TAKES_A_DEVICE.search(path.read_text()) and not any(map(path.match, HOST_ONLY))
]


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(TESTS)))
def test_the_file_passes(path):
    command = [sys.executable, "-m", "pytest", "-q", "--device", "cuda", "-k", "cuda", path]
    result = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
