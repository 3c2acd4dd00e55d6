"""`BorrowedTables`, the tables of converted modules. Pickles name the classes here.

A table's rows are the memory of the module's own `weight`, so whatever reads or writes that parameter still does. Only
its gradient is recorded elsewhere. `weight.grad` stays None, so torch's optimizers skip the parameter.
"""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from embedrock.backends import get_backend
from embedrock.backends.protocol import Buffer, Combiner
from embedrock.dtypes import bfloat16
from embedrock.embedding.config import STORED_DTYPES, FeatureConfig, TableConfig
from embedrock.embedding.formats import flat
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.state.storage import Borrowed
from embedrock.embedding.step.interface import Prepared
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.torch.entries import memory_of
from embedrock.torch.recorder import TorchRecorder, to_host
from embedrock.torch.steps import Steps

Slots = dict[str, torch.Tensor]
"""A table's slots and step count."""


class Use(NamedTuple):
    """How a module, or a key of a collection, reads a table."""

    table: str
    combiner: Combiner
    padding_id: int | None


def obstacle(weight: torch.Tensor) -> str | None:
    """Say why a weight cannot be a table's rows, if it cannot."""
    if type(weight) is not nn.Parameter:
        return f"is a {type(weight).__name__}"
    if not (weight.is_cpu or weight.is_cuda):
        return f"is on the device {weight.device}"
    if _dtype_name(weight) not in STORED_DTYPES:
        return f"is {_dtype_name(weight)}"
    if not weight.numel() or weight.layout != torch.strided or not weight.is_contiguous():
        return "is empty or not contiguous"
    if weight._backward_hooks or hasattr(weight, "_in_backward_optimizers"):
        return "has a hook on its gradient, which lookups would pass by"
    return None


class BorrowedTables(Steps):
    """Each table gets its optimizer's slots when its weight first needs a gradient."""

    how_to_train = "Call `sparse = embedrock.torch.convert(model, optimizer=...)` on a copy of a model too"

    def __init__(
        self,
        weights: dict[str, nn.Parameter],
        uses: dict[str, Use],
        optimizer: Optimizer,
        handle: nn.Parameter | None = None,
        slots: Mapping[str, Slots] = {},
    ) -> None:
        self.weights, self.uses, self.optimizer = weights, uses, optimizer
        if handle is None:
            handle = nn.Parameter(next(iter(weights.values())).new_zeros(1))
        self._hooks: dict[str, Any] = {}
        self._is_released = False
        self._seen: list[tuple[int, bool, bool]] = []
        super().__init__(TorchRecorder(self._build(slots)), handle)
        weakref.finalize(self, _remove, self._hooks).atexit = False
        self.refresh()

    @property
    def trains(self) -> bool:
        return any(weight.requires_grad for weight in self.weights.values())

    def refresh(self) -> None:
        if self._is_released:
            raise InvalidArgumentError(
                "A later convert() has replaced these tables. Use the optimizer that it returned."
            )
        seen = [(x.data_ptr(), bool(x._backward_hooks), x.requires_grad) for x in self.weights.values()]
        if seen == self._seen and (self.handle.requires_grad or not self.trains):
            return
        changed = self._seen and [own[:2] for own in seen] != [own[:2] for own in self._seen]
        training = {name for name, weight in self.weights.items() if weight.requires_grad}
        if changed or training - self.recorder.trainable:
            self._rebuild()
        self.recorder.frozen, self._seen = self.recorder.trainable - training, seen
        self.handle.requires_grad_(self.handle.requires_grad or bool(training))
        for name in training - self._hooks.keys():
            hook = functools.partial(_take_gradient, weakref.ref(self), name)
            self._hooks[name] = self.weights[name].register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def parameters_of(self, table: str) -> list[nn.Parameter]:
        # Lightning freezes and unfreezes the parameters of one optimizer at a time.
        return [*super().parameters_of(table), self.weights[table]]

    def first_rates(self, learning_rates: Any) -> dict[str, float]:
        return dict.fromkeys(self.weights, self.optimizer.learning_rate)  # type: ignore[arg-type]

    def record(self, prepared: Prepared, gradients: dict[str | None, torch.Tensor]) -> None:
        # A view may share its memory with a dense parameter's .grad, which clipping changes before the step.
        super().record(prepared, {name: x if x._base is None else x.clone() for name, x in gradients.items()})

    def apply(self, rates: np.ndarray) -> None:
        self.refresh()
        super().apply(rates)

    def slots(self, table: str) -> Slots:
        """Return views of a table's slots and step count. It has none if it has never trained."""
        memory = memory_of(self.recorder.engine.state, table) if table in self.recorder.trainable else {}
        return {name: tensor for name, tensor in memory.items() if name != "parameters"}

    def slots_for(self, weight: nn.Parameter, optimizer: Optimizer) -> Slots:
        """Return the slots with which other tables can go on training a weight, if there are any."""
        for name, own in self.weights.items():
            config = self.recorder.engine.state.tables[name].config
            if own is weight and (config.optimizer, config.vocabulary_size, config.dim) == (optimizer, *weight.shape):
                return self.slots(name)
        return {}

    def load(self, table: str, given: Mapping[str, Any]) -> Collection[str]:
        """After the weight was loaded, load its slots from `given` or else reset them. Return the keys used."""
        self.refresh()
        if flat.COUNT in given and table not in self.recorder.trainable:
            self._rebuild(table)
        names = self.slots(table).keys()
        taken = {name: given[name] for name in names} if names <= given.keys() else {}
        _load(self.recorder.engine.state, table, taken)
        return taken

    def release(self) -> None:
        """Give the weights up, to other tables or to torch."""
        _remove(self._hooks)
        self._is_released = True

    def _rebuild(self, *trained: str) -> None:
        """Build the tables anew around the weights' present memory. Their former memory may be gone."""
        engine = self._build({name: self.slots(name) for name in (*self.recorder.trainable, *trained)})
        if engine.state.device != self.recorder.engine.state.device:
            self.check_may_move()
        self.recorder.attach(engine)
        self._seen = []

    @torch.inference_mode(False)
    def _build(self, slots: Mapping[str, Slots]) -> LocalEngine:
        configs, devices = {}, {_device_of(weight) for weight in self.weights.values()}
        for name, weight in self.weights.items():
            if why := obstacle(weight) or (len(devices) > 1 and "is on another device than the rest of its collection"):
                raise InvalidArgumentError(f"The weight of {name!r} {why}. Use embedrock.torch.revert(model).")
            optimizer = self.optimizer if weight.requires_grad or name in slots else None
            rows, dim = weight.shape
            configs[name] = TableConfig(
                name, vocabulary_size=rows, dim=dim, combiner="sum", optimizer=optimizer, dtype=_dtype_name(weight)
            )
        (device,) = devices
        whole = {_whole(name): FeatureConfig(config) for name, config in configs.items()}
        storage = Borrowed({name: _buffer(weight.data, device) for name, weight in self.weights.items()})
        state = EngineState(EngineSpec(whole), device, storage)
        for name in configs:
            _load(state, name, slots.get(name, {}))
        features = {
            name: FeatureConfig(dataclasses.replace(configs[table], combiner=combiner), padding_id=padding_id)
            for name, (table, combiner, padding_id) in self.uses.items()
        }
        return LocalEngine(state, features | whole)

    def __getstate__(self) -> dict[str, Any]:
        slots = {name: self.slots(name) for name in self.recorder.trainable}
        return {name: vars(self)[name] for name in ("weights", "uses", "optimizer", "handle")} | {"slots": slots}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BorrowedTables.__init__(self, **state)


def _load(state: EngineState, table: str, slots: Slots) -> None:
    """Load a table's slots and step count, or start them afresh for the rows as they are."""
    if slots:
        arrays = memory_of(state, table) | slots
        flat.load(state, {f"{table}.{name}": tensor for name, tensor in arrays.items()}, "", to_host)
    elif state.tables[table].config.optimizer is not None:
        state.restart(table)


def _take_gradient(reference: "weakref.ref[BorrowedTables]", table: str, weight: torch.Tensor) -> None:
    """Record a gradient that has reached a weight by another way than a lookup."""
    if (tables := reference()) is None or (gradient := weight.grad) is None:
        return
    weight.grad = None
    warnings.warn(
        f"The model computes with the weight of {table!r} outside its lookups, as in a penalty or an output layer. "
        "That gradient is applied too, but it is as slow as in torch. An optimizer's weight decay is faster.",
        stacklevel=1,
    )
    if gradient.is_sparse:
        summed = gradient.coalesce()
        ids, gradient = summed.indices()[0], summed.values()
    else:
        ids = torch.arange(len(gradient), device=gradient.device)
    tables.refresh()
    tables.record(tables.recorder.read({_whole(table): ids}, record=False)[0], {None: gradient.float()})


def _remove(hooks: dict[str, Any]) -> None:
    while hooks:
        hooks.popitem()[1].remove()


def _whole(table: str) -> str:
    """Name the feature that reads single rows of a table, its padding too."""
    return f"{table}.weight"


def _device_of(weight: torch.Tensor) -> str:
    return weight.device.type


def _dtype_name(weight: torch.Tensor) -> Any:
    return str(weight.dtype).removeprefix("torch.")


def _buffer(rows: torch.Tensor, device: str) -> Buffer:
    if device != "cpu":
        return get_backend(device).adopt(rows)  # type: ignore[attr-defined]
    return rows.view(torch.int16).numpy().view(bfloat16) if rows.dtype == torch.bfloat16 else rows.numpy()
