import contextlib
import importlib.util

import pytest


@pytest.fixture
def with_64_bits():
    """Enables int64 in whichever of JAX and Keras are installed."""
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("keras"):
            config = importlib.import_module("keras").config
            stack.callback(config.set_x64_mode, config.x64_mode())
            config.set_x64_mode("explicit_x64")
        if importlib.util.find_spec("jax") and not (importlib.util.find_spec("keras") and config.backend() == "jax"):
            stack.enter_context(importlib.import_module("jax").enable_x64())
        yield
