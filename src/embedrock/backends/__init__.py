"""Back ends do the arithmetic. Each is chosen by name and imported when first used."""

import functools
import importlib
import os
import sys
from typing import Any, cast

from embedrock import arguments
from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Backend
from embedrock.errors import InvalidArgumentError

DEVICES = ("cpu", "cuda", "reference")


def get_backend(device: str) -> Backend:
    return _load(arguments.choice("device", device, DEVICES))


def device_of(x: Any) -> Device | None:
    """Return the GPU back end if `x` is in its memory, else None. In Triton's interpreter, every tensor is."""
    is_tensor = isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
    if type(x) is DeviceArray or (is_tensor and (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")):
        return cast(Device, _load("cuda"))
    return None


@functools.cache
def _load(device: str) -> Backend:
    try:
        backend: Backend = importlib.import_module(f"{__name__}.{device}.backend").create()
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        raise InvalidArgumentError(
            f"device={device!r} needs {error.name}, which is not installed. Install Embedrock with its `cuda` extra."
        ) from None
    return backend
