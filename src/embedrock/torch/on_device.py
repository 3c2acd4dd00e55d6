"""The driver of tables on a GPU. Tensors stay there, and a forward's check of the ids is the one wait of a step."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Bags
from embedrock.embedding.batch import Activations, AnyBatch, Batch
from embedrock.embedding.inputs import Inputs
from embedrock.torch import batches, weights
from embedrock.torch.drivers import Driver, Lookup, Number, Record


class DeviceDriver(Driver):
    @property
    def _device(self) -> Device:
        return cast(Device, self.local._tables.backend)

    def lookup(self, batch: Any, *, keep: bool) -> tuple[Activations, Lookup, AnyBatch]:
        given = self._recognize(batch)
        own = batches.converted(given, self._convert, keep)
        inputs, pending = self._prepare(own), None
        if isinstance(given, Batch) and (keep or weights.learned(given)):  # then it may be cut by feature later
            edges = batches.edges_of(inputs.parts[0], len(given.keys))
            pending = self._device.fetch(edges) if isinstance(edges, DeviceArray) else None
        found = self.local._lookup(inputs)  # whose check is queued behind that copy, so one wait serves both
        return found, Lookup(own, inputs, pending().tolist() if pending else None), given

    def lookup_checked(self, batch: AnyBatch) -> Activations:
        with self._device.without_verdicts():
            return super().lookup_checked(batch)

    def update(self, records: Sequence[Record], rates: np.ndarray) -> None:
        with self._device.without_verdicts():  # the ids are our own copies, which the forwards checked
            super().update(records, rates)

    def gradient_norm(self, records: Sequence[Record], order: float) -> Number:
        left_out = self.frozen | self.counting
        if not (pairs := self._pairs(records, left_out, 1.0)):
            return torch.zeros((), device=self._device.torch_device)
        (plan, _), parts, matrices = self.local._router.read_update(pairs, left_out)
        return cast(torch.Tensor, self._device.gradient_norm(plan, parts, matrices, order).tensor)

    def number(self, x: float | torch.Tensor) -> Number:
        return x.detach().double().reshape(()) if isinstance(x, torch.Tensor) else float(x)

    @staticmethod
    def _convert(x: Any, copy: bool) -> Any:
        if isinstance(x, torch.Tensor):
            return x.clone() if copy else x
        return batches.as_array(x, copy)

    def _prepare(self, batch: AnyBatch) -> Inputs:
        """Ids from the host are copied in once, and not at each use. So the activations stay on the device, too."""
        inputs, place = self.local._read(batch), self._device.place
        parts = [Bags(size, *(x if x is None else place(x) for x in arrays)) for size, *arrays in inputs.parts]
        return inputs._replace(parts=parts)

    def _gradient(self, tensor: torch.Tensor, factor: Number) -> torch.Tensor:
        return tensor * factor if isinstance(factor, torch.Tensor) or factor != 1 else tensor
