"""`Embedding`, the torch module."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from embedrock import arguments, retired
from embedrock.backends import get_backend
from embedrock.embedding import engine as engines
from embedrock.embedding.batch import Activations
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.formats import flat
from embedrock.embedding.sharded.engine import ShardedEngine
from embedrock.embedding.sharded.placement import Place, Placement
from embedrock.embedding.site import Site, moved_to
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.step.interface import Engine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call
from embedrock.optimizers import Optimizer
from embedrock.torch import copying
from embedrock.torch.distributed import GroupExchange, IdleRankHook
from embedrock.torch.entries import entries_of
from embedrock.torch.holder import TableHolder
from embedrock.torch.lookups import is_exporting, look_up
from embedrock.torch.optimizer import TableOptimizer
from embedrock.torch.recorder import TorchRecorder, to_host
from embedrock.torch.steps import Steps

_Steps = retired.Retired
retired.register("torch.drivers.Driver", "torch.on_device.DeviceDriver")


class Embedding(TableHolder, Joinable):
    """Embedding tables as a torch module.

    A backward pass only records ids and gradients. The optimizer from `optimizer()` applies them in one fused update.

    Args:
        features: An `er.FeatureConfig` for each feature, by name. Their order is that of the activations' columns.
        seed: Decides the first values of the tables.
        group: A process group. The tables are then sharded over its ranks, and gradients are averaged over them. All
            ranks must make the same calls in the same order.
        placement: For some tables of a sharded module, the rank that holds it whole, or "rows" to split it.
        directory: A folder. The tables then live in a file there, and may be larger than the memory.
    Raises:
        InvalidArgumentError: The features or the placement are malformed, or the tables do not fit in memory.
    Example:
        >>> sgd, ones = er.optimizers.SGD(learning_rate=0.5), er.initializers.Constant(1)
        >>> items = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=sgd, initializer=ones)
        >>> tables = embedrock.torch.Embedding({"item": er.FeatureConfig(items, invalid_ids="drop")})
        >>> sparse = tables.optimizer()
        >>> tables({"item": torch.tensor([2])})["item"].sum().backward()
        >>> sparse.step()
        >>> sparse.zero_grad()
    """

    _version = 2  # a `state_dict` of version 1 lacks any parameters and buffers that a subclass has of its own

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        *,
        seed: int = 0,
        group: dist.ProcessGroup | None = None,
        placement: Mapping[str, Place] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        engine: Any = features  # `restore` passes an engine that is built already
        if not isinstance(engine, Engine):
            engine = _site(group, placement, directory).create(EngineSpec(features, seed))
        self.handle = nn.Parameter(torch.zeros(1, device="cpu"))
        """Represents the tables among a model's parameters, so that torch can clip, scale and clear their gradient."""
        self._steps = Steps(TorchRecorder(engine), self.handle)

    @classmethod
    def from_modules(
        cls,
        modules: Mapping[str, nn.Embedding | nn.EmbeddingBag],
        *,
        optimizer: Optimizer | None,
        group: dist.ProcessGroup | None = None,
    ) -> Self:
        """Build tables from torch's own embedding modules, with a copy of their weights.

        Args:
            modules: A module for each feature, by name. Modules that share their weight share a table.
            optimizer: The optimizer of every table. A weight that needs no gradient becomes a frozen table.
            group: A process group to shard the tables over.
        Returns:
            The new module.
        Raises:
            InvalidArgumentError: A module uses `max_norm`, `scale_grad_by_freq` or the mode "max", or is an
                `nn.Embedding` whose row for `padding_idx` is not zeros.
        Example:
            >>> bags = {"tags": torch.nn.EmbeddingBag(10, 4)}
            >>> embedrock.torch.Embedding.from_modules(bags, optimizer=er.optimizers.Adagrad())
            Embedding(1 features, 1 tables)
        """
        tables = cls(copying.features_of(modules, optimizer), group=group)
        for name in dict.fromkeys(feature.table.name for feature in tables.features.values()):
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
        """Build the module from a checkpoint that any number of processes wrote.

        Args:
            path: The checkpoint's folder.
            optimizers: The classes of your own that it uses. A checkpoint never imports code.
            group, placement, directory: As for a new module.
            read_only: Whether lookups read the rows straight from the checkpoint's files. It takes no `group`.
        Returns:
            The module, which continues exactly where the saved one stood.
        Raises:
            InvalidArgumentError: The checkpoint is missing, damaged or from a newer release.
        Example:
            >>> tables.save("checkpoint")
            >>> embedrock.torch.Embedding.restore("checkpoint").features == tables.features
            True
        """
        from embedrock.embedding.formats import checkpoints

        if arguments.flag("read_only", read_only) and group is not None:
            raise InvalidArgumentError(
                "read_only=True takes no group: each process maps all tables, and they share the pages."
            )
        engine = checkpoints.restore(path, _site(group, placement, directory), optimizers, read_only)
        tables = Embedding(engine)  # type: ignore[arg-type]
        tables.__class__ = cls  # a subclass's own constructor may take other arguments
        return cast(Self, tables)

    @property
    def features(self) -> Mapping[str, FeatureConfig]:
        """The features by name, in the order of their columns.

        Example:
            >>> list(tables.features)
            ['item']
        """
        return self._embedding.features

    @property
    def dropped_ids(self) -> dict[str, int]:
        """For each feature whose `invalid_ids` is "drop" or "zero", how many this process's lookups have left out.

        Example:
            >>> _ = tables({"item": torch.tensor([0, -1])})
            >>> tables.dropped_ids
            {'item': 1}
        """
        return self._embedding.dropped_ids

    @property
    def key_counts(self) -> dict[str, dict[str, int]]:
        """For each table with `DynamicKeys`, how many keys this process has "held", "admitted" and "evicted".

        Example:
            >>> users = er.TableConfig("users", vocabulary_size=100, dim=4, keys=er.DynamicKeys())
            >>> embedrock.torch.Embedding({"user": er.FeatureConfig(users)}).key_counts
            {'users': {'held': 0, 'admitted': 0, 'evicted': 0}}
        """
        return self._embedding.key_counts

    @property
    def placement(self) -> Placement:
        """Each table's rank, or "rows" if it is split. It prints as a table. `rows(table, rank)` gives a rank's rows.

        Example:
            >>> tables.placement.rows("items", 0)
            range(0, 4)
        """
        engine = self._engine
        return engine.placement if isinstance(engine, ShardedEngine) else Placement(self.features, 1, None)

    def forward(self, batch: Any) -> Activations:
        """Combine the rows of each bag into one vector.

        Args:
            batch: A dict from feature names to id tensors or `er.Ragged`, an `er.Batch`, or a KeyedJaggedTensor.
        Returns:
            The `er.Activations`, as tensors that autograd follows back to the tables.
        Raises:
            InvalidArgumentError: The batch is malformed, or an id is out of range.
        Example:
            >>> tables({"item": torch.tensor([0, 2])})["item"].tolist()
            [[1.0, 1.0], [0.5, 0.5]]
        """
        if self._steps.recorder.is_sharded and not is_exporting():
            self._notify_join()
        return look_up(self._steps, self.handle, batch)

    def optimizer(self, *, learning_rates: Sequence[float] | None = None) -> torch.optim.Optimizer:
        """Make the torch optimizer that applies the tables' gradients.

        Args:
            learning_rates: A first rate for each `DynamicLearningRate` tag.
        Returns:
            An optimizer with a parameter group for each table, whose "lr" torch's schedulers can change.
        Example:
            >>> [(group["name"], group["lr"]) for group in tables.optimizer().param_groups]
            [('items', 0.5)]
        """
        return TableOptimizer({self._steps: list(self._engine.state.tables)}, learning_rates)

    def freeze(self, *tables: str) -> None:
        """Leave tables out of steps until `unfreeze`. Their slots and step counts stay as they are.

        Args:
            *tables: The names of one or more tables.
        Raises:
            InvalidArgumentError: There is no such table.
        Example:
            >>> tables.freeze("items")
            >>> tables({"item": torch.tensor([0])}).array.requires_grad
            False
        """
        self._steps.recorder.freeze(_at_least_one(tables))

    def unfreeze(self, *tables: str) -> None:
        """Let frozen tables train again.

        Args:
            *tables: The names of one or more tables.
        Raises:
            InvalidArgumentError: There is no such table, or it has no optimizer.
        Example:
            >>> tables.freeze("items")
            >>> tables.unfreeze("items")
        """
        self._steps.recorder.unfreeze(_at_least_one(tables))

    def retrieve(self, table: str) -> dict[str, torch.Tensor]:
        """Copy a table and its optimizer's slots. Of a sharded table, this copies the rows that this rank holds.

        Args:
            table: The table's name.
        Returns:
            Tensors on the CPU, by name: "parameters" and each slot.
        Example:
            >>> tables.retrieve("items")["parameters"][:, 0].tolist()
            [1.0, 1.0, 0.5, 1.0]
        """
        return {key: torch.from_numpy(array) for key, array in self._embedding.retrieve(table).items()}

    def load(self, table: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Overwrite a table with the given values.

        Args:
            table: The table's name.
            tensors: What `retrieve` returns, or the same for the whole of a sharded table. If only "parameters" is
                given, the optimizer's slots are reset.
        Raises:
            InvalidArgumentError: A name or shape does not match the table. The table is then unchanged.
        Example:
            >>> tables.load("items", {"parameters": torch.zeros(4, 2)})
        """
        arrays = {key: to_host(x) for key, x in tensors.items()} if isinstance(tensors, Mapping) else tensors
        self._embedding.load(table, arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically, without the copy of the tables that `state_dict` makes. All ranks call this.

        Args:
            path: The folder, which is created if it is missing.
        Raises:
            OSError: The files cannot be written.
        Example:
            >>> tables.save("checkpoint")
        """
        self._embedding.save(path)

    def export(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Write the tables without their slots, for serving. All ranks call this.

        Args:
            path, dtype: As for `er.Embedding.export`.
        Example:
            >>> tables.export("serving", dtype="float16")
        """
        self._embedding.export(path, dtype=dtype)

    def extra_repr(self) -> str:
        return f"{len(self.features)} features, {len(self._engine.state.tables)} tables"

    def join_hook(self, **kwargs: Any) -> JoinHook:
        engine, round = self._steps.recorder.sharded_engine(), self._steps.recorder.round
        round.clear()
        return IdleRankHook(round, Call.LOOKUP, engine.serve_lookup)

    @property
    def join_device(self) -> torch.device:
        return self._steps.recorder.join_device

    @property
    def join_process_group(self) -> Any:
        return self._steps.recorder.join_process_group

    @property
    def _engine(self) -> Engine:
        return self._steps.recorder.engine

    @property
    def _embedding(self) -> engines.Embedding:
        return engines.embedding_of(self._engine)

    @torch.compiler.disable(reason="The tables are sharded.")  # type: ignore[untyped-decorator, no-untyped-call]
    def _notify_join(self) -> None:
        Join.notify_join_context(self)
        if not self._join_config.enable or self._join_config.throw_on_early_termination:
            self._steps.recorder.round.clear()  # no rank will be serving

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        moved = fn(torch.zeros_like(self.handle))
        if moved.device.type != "cpu" and not moved.is_cuda:
            raise InvalidArgumentError(
                f"The tables cannot move to {moved.device}. Move the other modules, and the activations with .to()."
            )
        if moved.is_cpu and moved.untyped_storage().is_shared():
            raise InvalidArgumentError("The tables cannot be put in shared memory. Shard them with group= instead.")
        if moved.device != self.handle.device:
            if moved.is_cuda:
                get_backend("cuda").adopt(moved)  # type: ignore[attr-defined]  # which refuses a second GPU
            self._move(moved.device.type)
        return super()._apply(fn, recurse)

    def _move(self, device: str) -> None:
        self._steps.check_may_move()
        self._steps.recorder.attach(moved_to(self._engine, device))
        self._steps.discard()

    def _table_entries(self, prefix: str) -> dict[str, torch.Tensor]:
        if sharded := self._engine.exchange.size > 1:
            warnings.warn(
                "The state_dict of sharded tables has only this rank's rows, so saving it on one rank loses the rest. "
                "Call tables.save(path) on every rank.",
                stacklevel=1,
            )
        return entries_of(self._engine.state, prefix, sharded=sharded)

    def _load_tables(self, state_dict: dict[str, Any], prefix: str) -> tuple[list[str], list[str]]:
        return flat.load(self._engine.state, state_dict, prefix, to_host)

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = state.pop("_driver", None)  # as release 0.1.0 pickled it
        if isinstance(found := (old.local, old.frozen) if old else state["_steps"], tuple):
            recorder = TorchRecorder(engines.engine_of(found[0]), found[1])
            state["_steps"] = Steps(recorder, state["_parameters"]["handle"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _site(
    group: dist.ProcessGroup | None, placement: Mapping[str, Place] | None, directory: str | os.PathLike[str] | None
) -> Site:
    if group is not None:
        return Site("cpu", directory, GroupExchange(group), placement)
    if placement is not None:
        raise InvalidArgumentError("placement needs a group, such as torch.distributed.group.WORLD.")
    return Site("cpu", directory)


def _at_least_one(tables: Sequence[str]) -> Sequence[str]:
    if not tables:
        raise InvalidArgumentError("Name at least one table. requires_grad_() freezes or unfreezes them all.")
    return tables
