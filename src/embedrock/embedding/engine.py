"""`Embedding`, the engine that users hold."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from embedrock import arguments, machine, tpu_config
from embedrock.backends import get_backend
from embedrock.backends.protocol import Bags, Buffer, Combiner, RejectedBags
from embedrock.dtypes import float32
from embedrock.embedding.batch import Activations, AnyBatch, ArrayLike
from embedrock.embedding.config import FeatureConfig, tables_of
from embedrock.embedding.diagnosis import explain
from embedrock.embedding.inputs import Inputs, read_batch, read_out
from embedrock.embedding.routing import Router, read_gradients
from embedrock.embedding.shards import Strategy, shard_rows
from embedrock.embedding.tables import Tables
from embedrock.optimizers import Optimizer

default_engine: contextvars.ContextVar[Embedding | None] = contextvars.ContextVar("default_engine", default=None)


class Embedding:
    """Embedding tables, and the features that read them.

    An engine is safe to call from several threads, survives `fork`, and can be pickled and deep-copied.
    """

    def __init__(self, features: Mapping[str, FeatureConfig], *, seed: int = 0, device: str = "cpu") -> None:
        self._build(features, seed, device)
        for table in self._tables.values():
            table.initialize()

    def _build(
        self, features: Mapping[str, FeatureConfig], seed: int, device: str, held: Mapping[str, range] | None = None
    ) -> None:
        """All of `__init__` but the first values, for callers that are about to fill every row."""
        configs = tables_of(features)
        self._features, self._seed, self._device = dict(features), arguments.integer("seed", seed), device
        self._tables = Tables(list(configs.values()), self._seed, get_backend(device), held)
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

    def lookup(self, batch: AnyBatch, *, out: np.ndarray | None = None) -> Activations:
        """Combine each bag's rows. The result is new, unless a float32 `out` of `[batch, sum of dims]` is given."""
        return self._lookup(read_batch(batch), out)

    def _lookup(self, inputs: Inputs, out: np.ndarray | None = None) -> Activations:
        arrangement = self._router.arrange(inputs)
        shape, backend = (inputs.size, arrangement.width), self._tables.backend
        if out is None:
            machine.check_fits(shape, float32.itemsize, "The batch")
        array = backend.empty(*shape, float32) if out is None else read_out(out, shape, inputs)
        plan = self._router.lookup_plan(arrangement)
        try:
            with self._tables.lock:
                if out is not None:  # a lookup finds a bad id only after it has written the bags before it
                    plan.check(inputs.parts)
                if (dropped := plan.lookup(inputs.parts, [array])) is not None:
                    for name, count in zip(arrangement.spans, dropped.tolist(), strict=True):
                        if count:
                            self._dropped[name] += count
        except RejectedBags:
            raise explain([inputs], self._features, backend) from None
        return Activations(array, arrangement.spans)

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
        rates = self._tables.rates.resolve(learning_rates)
        return self._update([(read_batch(batch), gradients)], rates, skip_nonfinite=skip_nonfinite)

    def _update(
        self,
        pairs: Sequence[tuple[Inputs, Any]],
        rates: np.ndarray,
        *,
        skip_nonfinite: bool = False,
        paused: frozenset[str] = frozenset(),
    ) -> bool:
        """One step from several batches and their gradients, at a float32 rate for each table but the `paused`."""
        tables, sources = self._tables, []
        parts: list[Bags] = []
        matrices: list[Buffer] = []
        for inputs, gradients in pairs:
            arrangement = self._router.arrange(inputs)
            found, features = read_gradients(gradients, arrangement, inputs.size)
            sources.append((arrangement, features))
            parts += inputs.parts
            matrices += found
        plan, steps = self._router.update_plan(tuple(sources), paused)
        tables.rates.check(rates, steps)
        try:
            if skip_nonfinite:
                weights = [bags.weights[None] for bags in parts if bags.weights is not None]
                if not tables.backend.all_finite(matrices + weights):
                    plan.check(parts)
                    return False
            tables.step(plan, parts, matrices, rates, steps)
        except RejectedBags:
            raise explain((inputs for inputs, _ in pairs), self._features, tables.backend) from None
        return True

    def retrieve(
        self, table: str, *, num_shards: int = 1, shard_id: int = 0, sharding_strategy: Strategy = "div"
    ) -> dict[str, np.ndarray]:
        """A copy of one shard of a table: its "parameters", `[rows, dim]`, and each slot under its name."""
        found = self._tables.named(table)
        return self._tables.retrieve(
            found, shard_rows(found.config.vocabulary_size, num_shards, shard_id, sharding_strategy)
        )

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
        self._tables.load(
            found, shard_rows(found.config.vocabulary_size, num_shards, shard_id, sharding_strategy), state
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the configuration and the state of one step to a folder, atomically."""
        from embedrock.embedding import persistence

        persistence.save(self, path)

    @staticmethod
    def restore(
        path: str | os.PathLike[str], *, optimizers: Sequence[type[Optimizer]] = (), device: str = "cpu"
    ) -> Embedding:
        """The engine that `save` wrote. `optimizers` are the classes of your own that it uses."""
        from embedrock.embedding import persistence

        return persistence.restore(path, optimizers=optimizers, device=device)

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
                "tables": {name: self.retrieve(name) for name in self._tables},
                "counts": self._tables.counts.copy(),
                "dropped": self.dropped_ids,
                "tpu_config": self._tpu_config,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(*state["arguments"])
        for name, arrays in state["tables"].items():
            self.load(name, arrays)
        self._tables.counts[:] = state["counts"]
        self._dropped.update(state["dropped"])
        self._tpu_config = state["tpu_config"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = object.__new__(type(self))  # the state is a copy already, which deepcopy would copy again
        copy.__setstate__(self.__getstate__())
        return copy
