import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import embedrock as er

# Seeded, so that a failure repeats. No deadline, because the first example of a shape compiles its kernels.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before torch can import Triton


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="Run the tests that take a device on this one.")
    parser.addoption("--part", default="1/1", metavar="K/N", help="Run the K-th of N equal parts of the tests.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = map(int, config.getoption("part").split("/"))
    if not 1 <= part <= parts:
        raise pytest.UsageError(f"There is no part {part} of {parts}.")
    items[:] = items[part - 1 :: parts]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.getoption("device") or ["cpu", "reference"])


@pytest.fixture(autouse=True)
def _restore_thread_count():
    threads = er.get_num_threads()
    yield
    er.set_num_threads(threads)
