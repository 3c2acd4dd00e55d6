"""The part of a back end that is the same wherever buffers are NumPy arrays."""

import contextlib

import numpy as np

from embedrock import machine


class HostMemory:
    on_host = True
    without_verdicts = staticmethod(contextlib.nullcontext)  # on the host, a check costs no wait

    def available_memory(self) -> int:
        return machine.available_memory()

    def upload(self, values: np.ndarray, destination: np.ndarray) -> None:
        destination[...] = values

    def download(self, source: np.ndarray) -> np.ndarray:
        return np.array(source, order="C")
