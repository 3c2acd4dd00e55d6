"""The examples run, and learn."""

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("example", "needs"), [("tpu_embedding", "tensorflow"), ("keras_clicks", "keras"), ("jax_clicks", "optax")]
)
def test_an_example_lowers_its_loss(example, needs, capsys):
    pytest.importorskip(needs)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2
