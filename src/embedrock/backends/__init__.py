"""Back ends do the arithmetic. Each is chosen by name and imported when first used."""

import functools
import importlib

from embedrock import arguments
from embedrock.backends.protocol import Backend

DEVICES = ("cpu", "reference")


def get_backend(device: str) -> Backend:
    return _load(arguments.choice("device", device, DEVICES))


@functools.cache
def _load(device: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{device}.backend").create()
    return backend
