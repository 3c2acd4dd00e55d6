"""The driver of tables on a GPU, which leaves tensors where they are."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch

from embedrock.backends.devices import Device
from embedrock.backends.protocol import Bags
from embedrock.embedding.batch import Activations, AnyBatch
from embedrock.embedding.inputs import Inputs
from embedrock.torch import batches
from embedrock.torch.drivers import Driver, Lookup


class DeviceDriver(Driver):
    def lookup(self, batch: Any, *, keep: bool) -> tuple[Activations, Lookup, AnyBatch]:
        given = batches.recognize(batch, self.tables)
        own = batches.converted(given, self._on_device, keep)
        inputs = self._prepare(own)
        return self.local._lookup(inputs), Lookup(own, inputs), given

    def _on_device(self, x: Any, copy: bool) -> Any:
        if isinstance(x, torch.Tensor):
            return x.to(cast(Device, self.local._tables.backend).torch_device, copy=copy)
        return x.copy() if copy and isinstance(x, np.ndarray | list) else x

    def _prepare(self, batch: AnyBatch) -> Any:
        return self.local._read(batch)

    def _gradient(self, tensor: torch.Tensor) -> Any:
        return tensor

    def _on_host(self, inputs: Inputs, gradients: Any) -> tuple[Inputs, Any]:
        parts = [Bags(size, *(x if x is None else np.asarray(x) for x in arrays)) for size, *arrays in inputs.parts]
        if isinstance(gradients, Mapping):
            gradients = {name: tensor.numpy(force=True) for name, tensor in gradients.items()}
        else:
            gradients = gradients.numpy(force=True)
        return inputs._replace(parts=parts, device=None), gradients
