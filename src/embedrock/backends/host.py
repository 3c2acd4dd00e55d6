"""The part of a back end that is the same wherever buffers are NumPy arrays."""

import contextlib
from collections.abc import Sequence

import numpy as np

from embedrock import machine
from embedrock.backends.protocol import Host, Partition, Route, Splitter


class HostMemory:
    on_host = True
    without_verdicts = staticmethod(contextlib.nullcontext)  # on the host, a check costs no wait

    def available_memory(self) -> int:
        return machine.available_memory()

    def upload(self, values: np.ndarray, destination: np.ndarray) -> None:
        destination[...] = values

    def download(self, source: np.ndarray) -> np.ndarray:
        return np.array(source, order="C")

    def splitter(self: Host, routes: Sequence[Route], partition: Partition) -> Splitter:
        from embedrock.backends.splitter import NumPySplitter  # SciPy is slow to import

        return NumPySplitter(self, routes, partition)
