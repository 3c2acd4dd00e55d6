"""Back ends do the arithmetic. Each is chosen by name and imported when first used."""

import functools
import importlib

from embedrock.backends.protocol import Backend
from embedrock.errors import InvalidArgumentError

DEVICES = ("cpu", "reference")


def get_backend(device: str) -> Backend:
    if not isinstance(device, str) or device not in DEVICES:
        raise InvalidArgumentError(f"device must be one of {', '.join(map(repr, DEVICES))}, but is {device!r}.")
    return _load(device)


@functools.cache
def _load(device: str) -> Backend:
    backend: Backend = importlib.import_module(f"{__name__}.{device}.backend").create()
    return backend
