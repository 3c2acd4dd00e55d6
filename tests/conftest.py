import pytest
from hypothesis import HealthCheck, settings

import embedrock as er

# Seeded, so that a failure repeats. No deadline, because the first example of a shape compiles its kernels.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _restore_thread_count():
    threads = er.get_num_threads()
    yield
    er.set_num_threads(threads)
