import runpy
from pathlib import Path

import numpy as np

from embedrock import risc

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_ops.py"))


def test_the_page_of_ops_is_current():
    assert GENERATOR["PAGE"].read_text(encoding="utf-8") == GENERATOR["page"](), "Run python docs/generate_ops.py"


def test_a_function_that_numpy_lacks_says_what_it_does():
    assert [name for name in risc.__all__ if not getattr(risc, name).__doc__ and not hasattr(np, name)] == []
