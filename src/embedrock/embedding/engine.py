"""`Embedding`, the engine that users hold."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from embedrock import arguments, machine
from embedrock.backends import get_backend
from embedrock.backends.devices import Device
from embedrock.backends.keys import COUNTERS
from embedrock.backends.protocol import Combiner, Host, NotFinite, RejectedBags
from embedrock.dtypes import float32
from embedrock.embedding.batch import Activations, AnyBatch, ArrayLike
from embedrock.embedding.config import FeatureConfig, TableConfig, tables_of
from embedrock.embedding.diagnosis import explain
from embedrock.embedding.inputs import Inputs, read_batch, read_out, simplified
from embedrock.embedding.keys import with_integer_keys
from embedrock.embedding.routing import Router
from embedrock.embedding.shards import Strategy, shard_rows
from embedrock.embedding.storage import Storage, storage_in
from embedrock.embedding.tables import Tables
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer

if TYPE_CHECKING:
    from embedrock import tpu_config

default_engine: contextvars.ContextVar[Embedding | None] = contextvars.ContextVar("default_engine", default=None)


class Embedding:
    """Embedding tables, and the features that read them.

    With a `directory`, rows and slots live in a file there and may exceed the memory. That file is deleted with the
    engine: only checkpoints last.

    An engine is safe to call from several threads, survives `fork`, and can be pickled and deep-copied.
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        *,
        seed: int = 0,
        device: str = "cpu",
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._build(features, seed, device, storage=storage_in(directory))
        for table in self._tables.values():
            table.initialize()

    def _build(
        self,
        features: Mapping[str, FeatureConfig],
        seed: int,
        device: str,
        held: Mapping[str, range] | None = None,
        storage: Storage | None = None,
    ) -> None:
        """All of `__init__` but the first values, for callers that are about to fill every row."""
        configs = tables_of(features)
        self._features, self._seed, self._device = dict(features), arguments.integer("seed", seed), device
        self._tables = Tables(list(configs.values()), self._seed, get_backend(device), held, storage or Storage())
        self._keyed = frozenset(name for name, feature in features.items() if feature.table.keys is not None)
        self._simplifies = self._tables.backend.on_host and not any(f.max_sequence_length for f in features.values())
        self._router = Router(self._features, self._tables)
        self._dropped = {name: 0 for name, feature in features.items() if feature.invalid_ids == "drop"}
        self._tpu_config: tpu_config.Configuration | None = None

    @property
    def features(self) -> Mapping[str, FeatureConfig]:
        """The features, in the order of their columns."""
        return MappingProxyType(self._features)

    @property
    def device(self) -> str:
        return self._device

    @property
    def num_learning_rate_tags(self) -> int:
        """How many `learning_rates` each update takes."""
        return self._tables.rates.tag_count

    @property
    def dropped_ids(self) -> dict[str, int]:
        """For each feature with `invalid_ids="drop"`, how many ids its lookups have left out."""
        with self._tables.lock:
            return dict(self._dropped)

    @property
    def key_counts(self) -> dict[str, dict[str, int]]:
        """For each table with `DynamicKeys`, the keys that it has "held" now, and "admitted" and "evicted" so far."""
        with self._tables.lock:
            maps = {name: table.keys for name, table in self._tables.items() if table.keys is not None}
            return {
                name: dict(zip(COUNTERS[1:], keys.counters[1:].tolist(), strict=True)) for name, keys in maps.items()
            }

    def lookup(self, batch: AnyBatch, *, out: ArrayLike | None = None) -> Activations:
        """Combine each bag's rows. The result is new, unless a float32 `out` of `[batch, sum of dims]` is given."""
        return self._lookup(self._read(batch), out, batch)

    def _read(self, batch: AnyBatch) -> Inputs:
        if self._keyed:
            self._tables.storage.check_keys_readable()
            batch = with_integer_keys(batch, self._keyed)
        inputs = read_batch(batch, self._tables.backend)
        return simplified(inputs, cast(Host, self._tables.backend)) if self._simplifies else inputs

    def _lookup(self, inputs: Inputs, out: ArrayLike | None = None, batch: Any = None) -> Activations:
        """With `out` comes the caller's own `batch`, which it must not overlap."""
        arrangement = self._router.arrange(inputs)
        shape, backend = (inputs.size, arrangement.width), self._tables.backend
        if out is None:
            machine.check_fits(shape, float32.itemsize, "The batch")
        array = backend.empty(*shape, float32) if out is None else read_out(out, shape, batch, inputs)
        plan = self._router.lookup_plan(arrangement)
        try:
            with self._tables.lock:
                if out is not None and backend.on_host:  # there, a bad id is found after earlier bags are written
                    plan.check(inputs.parts)
                if (dropped := plan.lookup(inputs.parts, [array])) is not None:
                    for name, count in zip(arrangement.spans, dropped.tolist(), strict=True):
                        if count:
                            self._dropped[name] += count
        except RejectedBags:
            raise explain([inputs], self._features, backend) from None
        return Activations(inputs.hand_over(array, out), arrangement.spans)

    def apply_gradients(
        self,
        batch: AnyBatch,
        gradients: Mapping[str, ArrayLike] | ArrayLike,
        *,
        learning_rates: Sequence[float] | None = None,
        skip_nonfinite: bool = False,
    ) -> bool:
        """Sum each row's gradient over all features of its table, and apply the table's optimizer once.

        `gradients` are float32, shaped like the activations: by feature, or as one array. `learning_rates` has one
        rate for each dynamic tag. With `skip_nonfinite`, a NaN or an infinity among the gradients or the batch's
        weights skips the whole step. Returns whether the step was applied.
        """
        rates, skip = self._tables.rates.resolve(learning_rates), arguments.flag("skip_nonfinite", skip_nonfinite)
        return self._update([(self._read(batch), gradients)], rates, skip_nonfinite=skip)

    def _update(
        self,
        pairs: Sequence[tuple[Inputs, Any]],
        rates: np.ndarray,
        *,
        skip_nonfinite: bool = False,
        paused: frozenset[str] = frozenset(),
    ) -> bool:
        """One step from several batches and their gradients, at a float32 rate for each table but the `paused`."""
        tables = self._tables
        tables.storage.check_writable()
        (plan, steps), parts, matrices = self._router.read_update(pairs, paused)
        tables.rates.check(rates, steps)
        try:
            if skip_nonfinite and not tables.backend.on_host:  # to ask beforehand would be a second wait
                plan = cast(Device, tables.backend).finite_only(plan)
            elif skip_nonfinite:
                weights = [bags.weights[None] for bags in parts if bags.weights is not None]
                if not cast(Host, tables.backend).all_finite(matrices + weights):
                    with tables.lock:
                        plan.check(parts)
                    return False
            tables.step(plan, parts, matrices, rates, steps)
        except NotFinite:
            return False
        except RejectedBags:
            raise explain((inputs for inputs, _ in pairs), self._features, tables.backend) from None
        return True

    def retrieve(
        self, table: str, *, num_shards: int = 1, shard_id: int = 0, sharding_strategy: Strategy = "div"
    ) -> dict[str, np.ndarray]:
        """A copy of one shard of a table: its "parameters", `[rows, dim]`, and each slot under its name.

        All are float32. With `DynamicKeys` there is a row for each key that is held, and "keys" lists those.
        """
        found = self._tables.named(table)
        return self._tables.retrieve(found, _shard_of(found.config, num_shards, shard_id, sharding_strategy))

    def load(
        self,
        table: str,
        state: Mapping[str, ArrayLike],
        *,
        num_shards: int = 1,
        shard_id: int = 0,
        sharding_strategy: Strategy = "div",
    ) -> None:
        """Copy in what `retrieve` returns. "parameters" alone also resets the slots, to continue from those values."""
        found = self._tables.named(table)
        self._tables.load(found, _shard_of(found.config, num_shards, shard_id, sharding_strategy), state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the configuration and the state of one step to a folder, atomically."""
        from embedrock.embedding import persistence

        persistence.save(self, path)

    def export(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """As `save`, for serving: the tables are frozen, and have no slots.

        `dtype` is "float32", "float16", "bfloat16", or row-wise "int8" or "int4". By default it is each table's own.
        """
        from embedrock.embedding import persistence

        persistence.export(self, path, dtype)

    @staticmethod
    def restore(
        path: str | os.PathLike[str],
        *,
        optimizers: Sequence[type[Optimizer]] = (),
        device: str = "cpu",
        read_only: bool = False,
        directory: str | os.PathLike[str] | None = None,
    ) -> Embedding:
        """The engine that `save` or `export` wrote. `optimizers` are the classes of your own that it uses.

        With `read_only`, lookups read the rows from the checkpoint's own files, quantized or not, and nothing else can
        be done to the tables. `directory` is as for a new engine.
        """
        from embedrock.embedding import persistence

        return persistence.restore(path, optimizers=optimizers, device=device, read_only=read_only, directory=directory)

    @staticmethod
    def from_tpu_config(
        config: tpu_config.Source,
        *,
        combiners: Mapping[str, Combiner] | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> Embedding:
        """The engine for a TensorFlow `TPUEmbeddingConfiguration`, binary or text, given as a path or as bytes.

        The configuration holds no combiners: `combiners` gives them by table name.
        """
        from embedrock.embedding import from_tpu

        return from_tpu.build(config, combiners=combiners, seed=seed, device=device)

    def load_tf_checkpoint(self, prefix: str | os.PathLike[str], *, object_path: str | None = None) -> None:
        """Load every table and its slots from a TensorFlow 2 checkpoint. `object_path` picks one of several."""
        from embedrock.embedding import from_tensorflow

        from_tensorflow.load(self, prefix, object_path=object_path)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Inside this block, the TPU embedding ops of `er.raw_ops` work on this engine."""
        token = default_engine.set(self)
        try:
            yield self
        finally:
            default_engine.reset(token)

    def __repr__(self) -> str:
        return f"<Embedding of {len(self._features)} features and {len(self._tables)} tables on {self._device}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._tables.lock:
            return {
                "arguments": (self._features, self._seed, self._device),
                "tables": {name: self._tables.retrieve(t, t.held, history=True) for name, t in self._tables.items()},
                "counts": self._tables.counts.copy(),
                "latest_rates": self._tables.latest_rates,
                "dropped": self.dropped_ids,
                "tpu_config": self._tpu_config,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(*state["arguments"])
        for name, arrays in state["tables"].items():
            self.load(name, arrays)
        self._tables.counts[:] = state["counts"]
        self._tables.latest_rates = state["latest_rates"]
        self._dropped.update(state["dropped"])
        self._tpu_config = state["tpu_config"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copy_to(self._device)  # the state is a copy already, which deepcopy would copy again

    def _copy_to(self, device: str) -> Self:
        copy = object.__new__(type(self))
        copy.__setstate__(self.__getstate__() | {"arguments": (self._features, self._seed, device)})
        return copy


def _shard_of(table: TableConfig, num_shards: int, shard_id: int, strategy: Strategy) -> range:
    rows = shard_rows(table.vocabulary_size, num_shards, shard_id, strategy)
    if table.keys is not None and num_shards > 1:
        raise InvalidArgumentError(
            f"Table {table.name!r} has DynamicKeys, whose rows have no fixed numbers, so num_shards must be 1."
        )
    return rows
