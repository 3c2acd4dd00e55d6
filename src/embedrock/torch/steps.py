"""Carries gradients from a module's backward passes to its optimizer's step."""

import itertools
import warnings
import weakref
from typing import Any

import numpy as np
import torch
from torch import nn

from embedrock.binding.recorder import Record
from embedrock.embedding.engine import embedding_of, engine_of
from embedrock.embedding.step.interface import Prepared
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call
from embedrock.torch.gradient import TableGradient
from embedrock.torch.recorder import TorchRecorder, versions
from embedrock.torch.weights import Weighing

_SUSPICIOUS_DISCARDS = 3  # one or two in a row are a loop that skips bad batches
_SUSPICIOUS_BACKWARDS = 512  # more than gradients are usually accumulated for
_numbers = itertools.count()
BY_NUMBER: "weakref.WeakValueDictionary[int, Steps]" = weakref.WeakValueDictionary()


class Steps:
    """The state that a module shares with its optimizer. Pickles name this class."""

    how_to_train = "Call `sparse = tables.optimizer()`"

    def __init__(self, recorder: TorchRecorder, handle: nn.Parameter) -> None:
        self.recorder, self.handle, self.has_optimizer = recorder, handle, False
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.number = next(_numbers)
        self.key = torch.tensor(self.number, device="cpu")
        """Names these tables in a graph. As a tensor it is an input, so that like modules share a compiled graph."""
        BY_NUMBER[self.number] = self
        self.weighings: weakref.WeakSet[Weighing] = weakref.WeakSet()
        """The forwards whose per-id weights are waiting for their gradient."""
        self._unapplied: list[Record] | None = None
        """The gradient's own list of records, which survives here when another optimizer's `zero_grad` drops it."""
        self._version = self._handle_version()
        """The handle's version at the latest backward pass."""
        self._discards = 0
        """How many steps in a row have found their gradient cleared by another optimizer."""
        self._backwards, self._latest_backward = 0, -1

    @property
    def trains(self) -> bool:
        return self.handle.requires_grad and not self.recorder.frozen >= self.recorder.trainable

    def refresh(self) -> None:
        """Take note of what the user has done to the module's parameters. Call this before using the tables."""
        if not self.has_optimizer and self._version != self._handle_version():
            self._version = self._handle_version()
            warnings.warn(
                "Something has written to the tables' parameter, `handle`, as a moving average or an initializer does. "
                "That does not reach their rows: use retrieve() and load().",
                stacklevel=1,
            )

    def parameters_of(self, table: str) -> list[nn.Parameter]:
        """Return what a table's group holds in the optimizer."""
        return [] if self.recorder.engine.state.tables[table].number else [self.handle]

    def first_rates(self, learning_rates: Any) -> dict[str, float]:
        """Return each table's learning rate, given one for each dynamic tag."""
        state = self.recorder.engine.state
        given = {name: t.config.optimizer and t.config.optimizer.learning_rate for name, t in state.tables.items()}
        pairs = zip(given.items(), state.rates.resolve(learning_rates).tolist(), strict=True)
        return {name: rate if isinstance(rate, float) else resolved for (name, rate), resolved in pairs}

    def is_asked_for(self) -> bool:
        """Return whether the running backward pass wants the tables' gradient. It may be for other inputs alone."""
        if torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]  # so it is a plain backward()
            return True
        try:
            return self.accumulator is not None and torch._C._will_engine_execute_node(self.accumulator)
        except RuntimeError:
            raise InvalidArgumentError(
                "torch.autograd.grad cannot return the tables' gradient. Leave their parameter, `handle`, out of its "
                "inputs: ask for the gradient of the activations, or call backward()."
            ) from None

    @property
    def accumulator(self) -> Any:
        """The handle's node in autograd's graph. Finding it takes autograd, which is off inside a custom op."""
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            return torch.autograd.graph.get_gradient_edge(self.handle).node if self.handle.requires_grad else None

    def record(self, prepared: Prepared, gradients: dict[str | None, torch.Tensor]) -> None:
        """Keep the gradients of one backward pass. They are autograd's own tensors, not copies."""
        if not self.has_optimizer:
            raise InvalidArgumentError(
                f"Nothing would apply the tables' gradients: torch's optimizers cannot. {self.how_to_train}, and "
                "`sparse.step()` after each backward. To keep them fixed, call their `requires_grad_(False)`."
            )
        if torch.is_grad_enabled():  # under create_graph=True
            gradients = {name: tensor.detach() for name, tensor in gradients.items()}
        if (gradient := self._gradient()) is None:
            gradient = TableGradient.start(self.handle, self.recorder)
        gradient.records.append(Record(prepared, gradients, 1.0, versions(gradients.values())))
        gradient.unscaled = gradient.overflowed = None
        self._unapplied, self._version = gradient.records, self.handle._version
        if (backward := torch._C._current_graph_task_id()) != self._latest_backward:
            self._backwards, self._latest_backward = self._backwards + 1, backward
            if self._backwards == _SUSPICIOUS_BACKWARDS:
                warnings.warn(
                    f"The tables are not training: {self._backwards} backward passes have reached them without a "
                    "step() of their own optimizer. Call its step() and zero_grad() beside the dense one's.",
                    stacklevel=1,
                )

    def apply(self, rates: np.ndarray) -> None:
        """Update the tables from all that was recorded."""
        try:
            gradient = self._gradient()
        except InvalidArgumentError as error:
            self.recorder.abort(Call.UPDATE, error)
        records = [] if gradient is None else gradient.records
        if not records and self._unapplied and self._version != self.handle._version:
            # A dense optimizer that was given `model.parameters()` has stepped and then cleared its gradients.
            records = self._unapplied
        self._discards = self._discards + 1 if self._unapplied and not records else 0
        if gradient is not None and gradient.overflowed:
            records = []
        while self.weighings:
            self.weighings.pop().keep_rows()
        self.recorder.step(records, rates)
        self._unapplied, self._backwards = None, 0
        if self._discards == _SUSPICIOUS_DISCARDS:
            warnings.warn(
                "The tables are not training: a zero_grad() keeps clearing their gradient before their step(). "
                "Call their step() first, or keep their parameter, `handle`, from the dense optimizer.",
                stacklevel=1,
            )

    def discard(self) -> None:
        self.handle.grad = self._unapplied = None

    def check_may_move(self) -> None:
        if self._unapplied and (gradient := self._gradient()) is not None and gradient.records:
            raise InvalidArgumentError("The tables cannot move between backward() and step(). Step or zero_grad first.")

    def _handle_version(self) -> int:
        return 0 if self.handle.is_inference() else self.handle._version

    def _gradient(self) -> TableGradient | None:
        gradient = self.handle.grad
        if gradient is None or isinstance(gradient, TableGradient):
            return gradient
        if self._unapplied:
            raise InvalidArgumentError(
                "The .grad of the tables' parameter was replaced, and with it the recorded gradients. Scale it in "
                "place, as with mul_(), and keep the tables beside DistributedDataParallel rather than inside it."
            )
        return None  # the handle's own gradient, as from a penalty on all parameters

    def __getstate__(self) -> dict[str, Any]:
        return {"tables": embedding_of(self.recorder.engine), "frozen": self.recorder.frozen, "handle": self.handle}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Steps.__init__(self, TorchRecorder(engine_of(state["tables"]), state["frozen"]), state["handle"])
