"""The arithmetic of a sharded step on a GPU. Rows and gradients stay there.

Ids are cut up by the CPU's kernels, since the host must know the length of every message before it can send one.
"""

from collections.abc import Sequence

import numpy as np
import torch

from embedrock.backends.cpu.sharding.splitter import NativeSplitter
from embedrock.backends.cuda.gpu import Gpu
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Bags, Buffer, RejectedBags, Route, Scalar
from embedrock.backends.sharding import Partition, Shares, by_dim, width_of
from embedrock.dtypes import float32


class CudaSplitter:
    def __init__(self, gpu: Gpu, routes: Sequence[Route], partition: Partition) -> None:
        self._gpu, self._routes, self._native = gpu, routes, NativeSplitter(routes, partition)

    def split(self, parts: Sequence[Bags]) -> Shares:
        parts = [Bags(size, *(x if x is None else np.asarray(x) for x in arrays)) for size, *arrays in parts]
        if any(x.offsets is not None and (x.offsets[0], x.offsets[-1]) != (0, len(x.ids)) for x in parts):
            raise RejectedBags  # nobody has looked at those of a device's tensor yet
        return self._native.split(parts)

    def combine(self, shares: Shares, answers: DeviceArray) -> DeviceArray:
        activations = self._zeros(shares.entries.size, width_of(self._routes))
        for dim, cells, places, scales in by_dim(self._routes, shares.entries):
            self._add(activations.view(-1), cells, answers.tensor, places, self._gpu.tensor(scales), dim)
        return DeviceArray(activations)

    def spread(self, shares: Shares, gradients: Sequence[Buffer | None], factor: Scalar) -> DeviceArray:
        totals, whole = self._zeros(int(shares.edges[-1, 2])), self._zeros(shares.entries.size, width_of(self._routes))
        for route, gradient in zip(self._routes, gradients, strict=False):
            if gradient is not None:
                whole[:, route.columns if gradients[1:] else slice(None)] = self._gpu.tensor(gradient)
        for dim, cells, places, scales in by_dim(self._routes, shares.entries):
            self._add(totals, places, whole.view(-1), cells, self._gpu.tensor(scales) * factor, dim)
        return DeviceArray(totals)

    def _zeros(self, *shape: int) -> torch.Tensor:
        return self._gpu.empty(*shape, dtype=float32).zero_()

    def _add(
        self, target: torch.Tensor, to: np.ndarray, source: torch.Tensor, of: np.ndarray, scales: torch.Tensor, dim: int
    ) -> None:
        """Add the runs of `dim` floats that start at `of`, each times its scale, to those that start at `to`."""
        columns = torch.arange(dim, device=self._gpu.device)
        written, read = (self._gpu.tensor(starts)[:, None] + columns for starts in (to, of))
        # On a GPU this sorts, where index_add_ would use atomics, and so add in a different order each time.
        target.index_put_((written,), source[read] * scales[:, None], accumulate=True)
