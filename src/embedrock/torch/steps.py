"""Carries gradients from a module's backward passes to its optimizer's step."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch

from embedrock.binding.recorder import Record
from embedrock.embedding.step.exchange import Call
from embedrock.embedding.step.interface import Prepared
from embedrock.errors import InvalidArgumentError
from embedrock.torch.gradient import TableGradient
from embedrock.torch.recorder import TorchRecorder, versions

_SUSPICIOUS_DISCARDS = 3  # one or two in a row are a loop that skips bad batches


@dataclass
class Steps:
    """The state that a module shares with its optimizer. Each method takes the module's parameter, `handle`."""

    recorder: TorchRecorder
    has_optimizer: bool = False
    unapplied: list[Record] | None = None
    """The gradient's own list of records, which survives here when another optimizer's `zero_grad` drops it."""
    version: int = 0
    """The handle's version at the latest backward pass."""
    discards: int = 0
    """How many steps in a row have found their gradient cleared by another optimizer."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(self, handle: torch.Tensor, prepared: Prepared, gradients: dict[str | None, torch.Tensor]) -> None:
        """Keep the gradients of one backward pass. They are autograd's own tensors, not copies."""
        if not self.has_optimizer:
            raise InvalidArgumentError(
                "Nothing would apply the tables' gradients: torch's optimizers cannot. Call `sparse = "
                "tables.optimizer()`, and `sparse.step()` after each backward. To keep them fixed, call "
                "`tables.requires_grad_(False)`."
            )
        gradients = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in gradients.items()}
        if (gradient := self._gradient(handle)) is None:
            gradient = TableGradient.start(handle, self.recorder)
        gradient.records.append(Record(prepared, gradients, 1.0, versions(gradients.values())))
        gradient.unscaled = None
        self.unapplied, self.version = gradient.records, handle._version

    def apply(self, handle: torch.Tensor, rates: np.ndarray) -> None:
        """Update the tables from all that was recorded."""
        try:
            gradient = self._gradient(handle)
        except InvalidArgumentError as error:
            self.recorder.abort(Call.UPDATE, error)
        records = [] if gradient is None else gradient.records
        if not records and self.unapplied and self.version != handle._version:
            # A dense optimizer that was given `model.parameters()` has stepped and then cleared its gradients.
            records = self.unapplied
        self.discards = self.discards + 1 if self.unapplied and not records else 0
        self.recorder.step(records, rates)
        self.unapplied = None
        if self.discards == _SUSPICIOUS_DISCARDS:
            warnings.warn(
                "The tables are not training: a zero_grad() keeps clearing their gradient before their step(). "
                "Call their step() first, or keep their parameter, `handle`, from the dense optimizer.",
                stacklevel=1,
            )

    def is_pending(self, handle: torch.Tensor) -> bool:
        """Return whether a backward pass is waiting for its step."""
        return bool(self.unapplied and (gradient := self._gradient(handle)) is not None and gradient.records)

    def _gradient(self, handle: torch.Tensor) -> TableGradient | None:
        gradient = handle.grad
        if gradient is None or isinstance(gradient, TableGradient):
            return gradient
        if self.unapplied:
            raise InvalidArgumentError(
                "The .grad of the tables' parameter was replaced, and with it the recorded gradients. Scale it in "
                "place, as with mul_(), and keep the tables beside DistributedDataParallel rather than inside it."
            )
        return None  # the handle's own gradient, as from a penalty on all parameters
