import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import embedrock as er

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["page", "frameworks_page"])
def test_the_public_interface_is_the_one_in_the_reference(page):
    generator = runpy.run_path(str(DOCS / "generate_api.py"))
    for framework in generator["FRAMEWORKS"] if page != "page" else ():
        pytest.importorskip(framework)
    advice = "What is released may only gain: check the difference, then run python docs/generate_api.py"
    assert generator[page.upper()].read_text(encoding="utf-8") == generator[page](), advice


def test_importing_loads_nothing_heavy():
    heavy = [
        "torch",
        "tensorflow",
        "keras",
        "jax",
        "pyarrow",
        "llvmlite",
        "triton",
        "scipy",
        "google.protobuf",
        "matplotlib",
    ]
    code = f"import sys, embedrock; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_every_error_can_be_caught_as_ours_and_bad_input_as_a_value_error():
    assert issubclass(er.InvalidArgumentError, er.Error)
    assert issubclass(er.InvalidArgumentError, ValueError)
