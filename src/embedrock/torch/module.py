"""`Embedding`, the module that users hold."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from embedrock.backends import get_backend
from embedrock.embedding import engine as engines
from embedrock.embedding.batch import Span
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.sharded.engine import ShardedEmbedding
from embedrock.embedding.sharded.exchange import Call
from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.torch import conversion, state, weights
from embedrock.torch.activations import Activations
from embedrock.torch.distributed import GroupExchange, Shadow, check_not_replicated
from embedrock.torch.drivers import Driver, Lookup, Record, ShardedDriver
from embedrock.torch.gradient import TableGradient
from embedrock.torch.on_device import DeviceDriver
from embedrock.torch.optimizer import TableOptimizer

_SUSPICIOUS_DISCARDS = 3  # one or two in a row are a loop that skips bad batches


@dataclasses.dataclass
class _Steps:
    """What passes between a module and its optimizer. A copy of the module starts without it."""

    has_optimizer: bool = False
    unapplied: list[Record] | None = None
    """The gradient's own list. It outlasts a `zero_grad` from outside."""
    version: int = 0
    """Of the handle, at the latest backward."""
    discards: int = 0
    """Steps in a row that found their gradient cleared from outside."""


class Embedding(nn.Module, Joinable):
    """Embedding tables as a module. A backward records ids and gradients, and `optimizer().step()` applies them.

    With a `group`, the tables are sharded over its ranks, and gradients are averaged over them. `placement` may give
    some tables a rank or "rows". All ranks must then make the same calls in the same order.
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        *,
        seed: int = 0,
        group: dist.ProcessGroup | None = None,
        placement: Mapping[str, Place] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if group is None:
            _refuse_placement(placement)
            self._adopt(engines.Embedding(features, directory=directory, seed=seed))
        else:
            self._adopt(
                ShardedEmbedding(features, GroupExchange(group), placement=placement, directory=directory, seed=seed)
            )

    def _adopt(self, engine: engines.Embedding | ShardedEmbedding) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.handle = nn.Parameter(torch.zeros(1, dtype=torch.float32, device="cpu"))
        """Stands for the tables among a model's parameters. Its gradient answers for theirs."""
        self._driver = ShardedDriver(engine) if isinstance(engine, ShardedEmbedding) else Driver(engine)
        self._steps = _Steps()

    @classmethod
    def from_modules(
        cls,
        modules: Mapping[str, nn.Embedding | nn.EmbeddingBag],
        *,
        optimizer: Optimizer | None,
        group: dist.ProcessGroup | None = None,
    ) -> Self:
        """A feature for each of torch's modules, with a copy of its weights. One that needs no gradient is frozen."""
        tables = cls(conversion.features_of(modules, optimizer), group=group)
        for name in tables._driver.local._tables:
            tables.load(name, {"parameters": modules[name].weight})
        return tables

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        *,
        optimizers: Sequence[type[Optimizer]] = (),
        group: dist.ProcessGroup | None = None,
        placement: Mapping[str, Place] | None = None,
        read_only: bool = False,
        directory: str | os.PathLike[str] | None = None,
    ) -> Self:
        """The tables of a checkpoint that any number of processes wrote. `optimizers` are your own classes in it."""
        from embedrock.embedding.sharded import persistence

        tables = object.__new__(cls)
        if group is None:
            _refuse_placement(placement)
            tables._adopt(
                engines.Embedding.restore(path, optimizers=optimizers, read_only=read_only, directory=directory)
            )
        elif read_only:
            raise InvalidArgumentError(
                "read_only=True takes no group: each process maps all tables, and they share the pages."
            )
        else:
            tables._adopt(
                persistence.restore(
                    path, GroupExchange(group), optimizers=optimizers, placement=placement, directory=directory
                )
            )
        return tables

    @property
    def features(self) -> Mapping[str, FeatureConfig]:
        """The features, in the order of their columns."""
        return self._driver.local.features

    @property
    def dropped_ids(self) -> dict[str, int]:
        """For each feature with `invalid_ids="drop"`, how many ids this process's lookups have left out."""
        return self._driver.local.dropped_ids

    @property
    def key_counts(self) -> dict[str, dict[str, int]]:
        """For each table with `DynamicKeys`, the keys that this process has "held", "admitted" and "evicted"."""
        return self._driver.local.key_counts

    @property
    def placement(self) -> Placement:
        """Each table's rank, or "rows" if it is split. It prints as a table, and has `rows(table, rank)`."""
        engine = self._driver.engine
        return engine.placement if isinstance(engine, ShardedEmbedding) else Placement(self.features, 1, None)

    def forward(self, batch: Any) -> Activations:
        """Look up a dict of id tensors or `er.Ragged`, an `er.Batch`, or a KeyedJaggedTensor."""
        return self._forward(batch, torch.compiler.is_compiling())  # type: ignore[no-any-return]

    def optimizer(self, *, learning_rates: Sequence[float] | None = None) -> torch.optim.Optimizer:
        """The torch optimizer of the tables. `learning_rates` gives a first rate for each dynamic tag."""
        return TableOptimizer(self, learning_rates)

    def freeze(self, *tables: str) -> None:
        """Leave these tables out of steps, with their slots and step counts, until `unfreeze`."""
        self._driver.frozen |= self._named(tables)

    def unfreeze(self, *tables: str) -> None:
        if fixed := sorted(self._named(tables) - self._driver.trainable):
            raise InvalidArgumentError(f"Table {fixed[0]!r} has no optimizer, so it cannot be trained.")
        self._driver.frozen -= self._named(tables)

    def retrieve(self, table: str) -> dict[str, torch.Tensor]:
        """A copy of a table's "parameters" and of each slot. Of a sharded table, these are this rank's rows."""
        return {key: torch.from_numpy(array) for key, array in self._driver.engine.retrieve(table).items()}

    def load(self, table: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Copy in what `retrieve` returns, or a whole table. "parameters" alone also resets the slots."""
        arrays = {key: state.to_host(x) for key, x in tensors.items()} if isinstance(tensors, Mapping) else tensors
        self._driver.engine.load(table, arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an atomic checkpoint, without the copy of the tables that `state_dict` makes."""
        self._driver.engine.save(path)

    def export(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Write the tables without slots, for serving, as `er.Embedding.export` does."""
        self._driver.engine.export(path, dtype=dtype)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.handle.grad = self._steps.unapplied = None

    def extra_repr(self) -> str:
        return f"{len(self.features)} features, {len(self._driver.local._tables)} tables"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, batch: Any, compiling: bool) -> Activations:
        driver, handle = self._driver, self.handle
        Join.notify_join_context(self)
        records = torch.is_grad_enabled() and handle.requires_grad and not driver.frozen >= driver.trainable
        if not isinstance(driver, ShardedDriver):
            if records:
                check_not_replicated()
        elif not self._join_config.enable or self._join_config.throw_on_early_termination:
            driver.round.clear()  # no rank will be serving
        found, lookup, given = driver.lookup(batch, keep=records)
        array, spans = torch.as_tensor(found.array, device=handle.device), found._spans
        if records:
            result = Activations.recorded(array, spans, handle, functools.partial(self._record, lookup, spans))
        else:
            result = Activations(array, spans)
        if torch.is_grad_enabled() and (learned := weights.learned(given)):
            result = result.plus(weights.carriers(driver, driver.select(given, learned, lookup.edges), handle.device))
        if handle.dtype != torch.float32:  # the model was cast; the tables stay as they are
            result = result.cast(handle.dtype)
        if compiling:
            result.split()  # here, so that asking for a feature does not break the graph again
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _record(self, lookup: Lookup, spans: Mapping[str, Span], gradients: dict[str | None, torch.Tensor]) -> None:
        if not self._steps.has_optimizer:
            raise InvalidArgumentError(
                "Nothing would apply the tables' gradients: torch's optimizers cannot. Call `sparse = "
                "tables.optimizer()`, and `sparse.step()` after each backward. To keep them fixed, call "
                "`tables.requires_grad_(False)`."
            )
        driver, handle = self._driver, self.handle
        gradients = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in gradients.items()}
        if driver.counting and gradients and None not in gradients:  # these need their ids counted, used or not
            some = next(iter(gradients.values()))
            for name in spans.keys() - gradients.keys():
                if driver.tables[name] in driver.counting:
                    gradients[name] = some.new_zeros(len(some), *spans[name].shape)
        if (gradient := self._gradient()) is None:
            gradient = TableGradient.start(handle, driver)
        gradient.records.append(Record(lookup, gradients, [tensor._version for tensor in gradients.values()]))
        gradient.unscaled = None
        self._steps.unapplied, self._steps.version = gradient.records, handle._version

    def _gradient(self) -> TableGradient | None:
        gradient = self.handle.grad
        if gradient is None or isinstance(gradient, TableGradient):
            return gradient
        if self._steps.unapplied:
            raise InvalidArgumentError(
                "The .grad of the tables' parameter was replaced, and with it the recorded gradients. Scale it in "
                "place, as with mul_(), and keep the tables beside DistributedDataParallel rather than inside it."
            )
        return None  # the handle's own, as from a penalty on all parameters

    def _step(self, rates: np.ndarray) -> None:
        steps, gradient = self._steps, self._gradient()
        records = [] if gradient is None else gradient.records
        if not records and steps.unapplied and steps.version != self.handle._version:
            # A dense optimizer that was given `model.parameters()` has stepped and then cleared its gradients.
            records = steps.unapplied
        steps.discards = steps.discards + 1 if steps.unapplied and not records else 0
        self._driver.update(records, rates)
        steps.unapplied = None
        if steps.discards == _SUSPICIOUS_DISCARDS:
            warnings.warn(
                "The tables are not training: a zero_grad() keeps clearing their gradient before their step(). "
                "Call their step() first, or keep their parameter, `handle`, from the dense optimizer.",
                stacklevel=1,
            )

    def _named(self, tables: Sequence[str]) -> frozenset[str]:
        if not tables:
            raise InvalidArgumentError("Name at least one table. requires_grad_() freezes or unfreezes them all.")
        return frozenset(self._driver.local._tables.named(name).config.name for name in tables)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.zeros_like(self.handle))
        if moved.device.type != "cpu" and (not moved.is_cuda or isinstance(self._driver, ShardedDriver)):
            raise InvalidArgumentError(
                f"The tables cannot move to {moved.device}. Move the other modules, and the activations with .to()."
            )
        if moved.is_cpu and moved.untyped_storage().is_shared():
            raise InvalidArgumentError("The tables cannot be put in shared memory. Shard them with group= instead.")
        if moved.device != self.handle.device:
            if moved.is_cuda:
                get_backend("cuda").adopt(moved)  # type: ignore[attr-defined]  # which refuses a second GPU
            self._move(moved.device.type)
        with torch._C.DisableTorchFunctionSubclass():  # a cast sets the gradient's .data
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _move(self, device: str) -> None:
        if self._steps.unapplied and (gradient := self._gradient()) is not None and gradient.records:
            raise InvalidArgumentError("The tables cannot move between backward() and step(). Step or zero_grad first.")
        old = self._driver
        self._driver = (Driver if device == "cpu" else DeviceDriver)(old.local._copy_to(device))
        self._driver.frozen = old.frozen
        self.zero_grad()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.placement.ranks > 1:
            warnings.warn(
                "The state_dict of sharded tables has only this rank's rows, so saving it on one rank loses the rest. "
                "Call tables.save(path) on every rank.",
                stacklevel=1,
            )
        destination.update(state.describe(self._driver.local._tables, prefix))

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        missing, unexpected = state.restore(self._driver.local._tables, state_dict, prefix)
        missing_keys += missing
        unexpected_keys += unexpected

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled_call_impl": None, "_steps": _Steps()}

    def join_hook(self, **kwargs: Any) -> JoinHook:
        driver = self._sharded()
        driver.round.clear()
        return Shadow(driver.round, Call.LOOKUP, driver.engine.serve_lookup)

    @property
    def join_device(self) -> torch.device:
        return self._exchange().device

    @property
    def join_process_group(self) -> Any:
        return self._exchange().group

    def _sharded(self) -> ShardedDriver:
        if not isinstance(self._driver, ShardedDriver):
            raise InvalidArgumentError("Only sharded tables can be joined: build them with group=.")
        return self._driver

    def _exchange(self) -> GroupExchange:
        exchange = self._sharded().engine.exchange
        assert isinstance(exchange, GroupExchange)
        return exchange


def _refuse_placement(placement: object) -> None:
    if placement is not None:
        raise InvalidArgumentError("placement needs a group, such as torch.distributed.group.WORLD.")
