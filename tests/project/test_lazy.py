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
