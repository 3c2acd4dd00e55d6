"""Nothing becomes public by accident. `tests/released/test_interface.py` checks that nothing released is lost."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from released.test_interface import MODULES, ONLY_RETURNED, arguments_of, flags, members_of

import embedrock as er

LISTS = Path(__file__).parents[1] / "released" / "interface.txt", Path(__file__).with_name("added_names.txt")
CORE = "er", "er.initializers", "er.optimizers", "er.risc", "er.raw_ops"
BINDINGS = "torch", "sklearn", "tensorflow", "keras", "jax"
ADVICE = "Make a new name internal, or add it to added_names.txt. Remove from there a name that is no longer public."


def spelled_out(entries):
    """Give each name, and `name word` for each of its arguments or flags, without positions and defaults."""
    return {f"{name} {re.sub('^[0-9]+:|=.*', '', fact)}".strip() for name, facts in entries for fact in ("", *facts)}


def listed(path, prefix):
    lines = [line.split() for line in path.read_text().splitlines() if line and not line.startswith("#")]
    return spelled_out((name, facts) for name, *facts in lines if name.startswith(prefix))


def offered(title):
    module = MODULES.get(title) or importlib.import_module(title)
    for key in module.__all__:
        name, value = f"{title}.{key}", getattr(module, key)
        is_opaque = inspect.isclass(value) and (issubclass(value, Exception) or value in ONLY_RETURNED)
        yield name, arguments_of(value) if callable(value) and not is_opaque else ()
        if inspect.isclass(value):  # a field is listed as an argument
            fields = {f"{name}.{field}" for field in inspect.get_annotations(value)}
            yield from (entry for entry in members_of(name, value) if entry[0] not in fields)


def assert_all_are_listed(entries, prefix):
    released, added = (listed(path, prefix) for path in LISTS)
    assert spelled_out(entries) - released == added - released, ADVICE


def test_every_public_name_of_the_library_is_listed():
    assert_all_are_listed([entry for title in CORE for entry in offered(title)], "er.")


@pytest.mark.parametrize("framework", BINDINGS)
def test_every_public_name_of_a_binding_is_listed(framework):
    pytest.importorskip(framework)
    assert_all_are_listed(offered(f"embedrock.{framework}"), f"embedrock.{framework}.")


def test_every_command_and_flag_is_listed():
    assert_all_are_listed(flags(), "flags:")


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
