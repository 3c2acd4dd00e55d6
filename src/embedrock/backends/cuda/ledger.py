"""The device's record of steps and faults, for an engine whose calls never wait."""

from collections.abc import Sequence

import numpy as np
import torch

from embedrock.backends.cuda.gpu import Gpu
from embedrock.backends.cuda.kernels.records import TALLY_WORDS
from embedrock.dtypes import int64


class CudaLedger:
    """Implements `Ledger`. Its tallies only grow, so the host can read them at any time and subtract its last read."""

    def __init__(self, gpu: Gpu, counts: np.ndarray, features: int) -> None:
        self._gpu, self._seen = gpu, np.zeros((features, TALLY_WORDS.value), np.int64)
        with torch.inference_mode(False):
            self.counts, self.tallies = gpu.tensor(counts), gpu.tensor(self._seen)
        self._staging = gpu.staging(*self._seen.shape, dtype=int64)
        self._staging.array[:] = 0
        self._captured: list[object] = []

    def is_capturing(self) -> bool:
        with self._gpu.current():
            return self._gpu.is_capturing()

    def keep(self, memory: Sequence[object]) -> None:
        """Keep what a CUDA graph will read whenever it is replayed."""
        self._captured += memory

    def news(self, *, wait: bool) -> np.ndarray | None:
        gpu, staging = self._gpu, self._staging
        with gpu.current():
            if gpu.is_capturing():
                return None
            if wait:
                torch.get_device_module(gpu.device).synchronize()  # a graph may have been replayed on any stream
                tallies = gpu.fetch(self.tallies, staging)().copy()
            elif staging.copied.query():
                tallies = staging.array.copy()
                gpu.fetch(self.tallies, staging)
            else:
                return None
        news: np.ndarray = tallies - self._seen
        self._seen = tallies
        return news if np.count_nonzero(news) else None
