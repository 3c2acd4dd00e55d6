"""Names whose modules are imported on first use behave like any others."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(("package", "module"), [("optimizers", "optimizers.ftrl"), ("risc", "risc.ops.linalg")])
def test_a_name_is_listed_before_its_module_is_imported(package, module):
    script = f"""
import sys
import embedrock.{package} as package

assert set(package.__all__) <= set(dir(package))
assert not hasattr(package, "InvalidArgumentError")  # which its modules have
assert "embedrock.{module}" not in sys.modules
assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
assert "embedrock.{module}" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_public_name_can_be_the_first_that_is_used():
    script = """
import os, numpy, embedrock

for name in embedrock.__all__:
    if os.fork() == 0:
        value = getattr(embedrock, name)
        os._exit(not getattr(value, "__module__", value.__name__).startswith("embedrock."))
    assert os.wait()[1] == 0, name
"""
    subprocess.run([sys.executable, "-c", script], check=True)
