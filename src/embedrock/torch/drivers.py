"""What the module asks of its tables, whether they are in this process or spread over many."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from embedrock.embedding.batch import Activations, AnyBatch, Batch
from embedrock.embedding.engine import Embedding
from embedrock.embedding.inputs import Inputs
from embedrock.embedding.keys import with_integer_keys
from embedrock.embedding.sharded.engine import ShardedEmbedding
from embedrock.embedding.sharded.exchange import Call, gather
from embedrock.errors import InvalidArgumentError
from embedrock.torch import batches
from embedrock.torch.distributed import Round
from embedrock.torch.threads import on_torchs_threads


class Lookup(NamedTuple):
    """The ids of one forward."""

    batch: AnyBatch
    prepared: Any
    """The batch as the engine has read it."""


class Record(NamedTuple):
    """What one backward leaves for `step`. It holds autograd's own tensors, not copies."""

    lookup: Lookup
    gradients: Mapping[str | None, torch.Tensor]
    """By feature, or under None for the whole array. A feature that the loss does not depend on has none."""
    versions: Sequence[int]
    factor: float = 1.0


class Driver:
    engine: Embedding | ShardedEmbedding

    def __init__(self, engine: Embedding) -> None:
        self.local, self.engine = engine, engine
        self.frozen: frozenset[str] = frozenset()
        """Tables that the user has frozen for now."""
        configs = {name: table.config for name, table in engine._tables.items()}
        self.trainable = frozenset(name for name, config in configs.items() if config.optimizer is not None)
        self.counting = frozenset(name for name, table in engine._tables.items() if table.counts_every_call)
        """Tables that count their ids and ignore gradients."""
        self.tables = {name: feature.table.name for name, feature in engine.features.items()}

    def lookup(self, batch: Any, *, keep: bool) -> tuple[Activations, Lookup, AnyBatch]:
        """The activations, what an update needs if `keep`, and the caller's own tensors as a Batch or dict."""
        given = self._recognize(batch)
        plain = batches.to_numpy(given, copy=keep)
        inputs = self.local._read(plain)
        return on_torchs_threads(_count_ids(inputs), self.local._lookup, inputs), Lookup(plain, inputs), given

    def update(self, records: Sequence[Record], rates: np.ndarray) -> None:
        if pairs := self._pairs(records, self.frozen, 1.0):
            ids = sum([_count_ids(inputs) for inputs, _ in pairs])
            on_torchs_threads(ids, self.local._update, pairs, rates, paused=self.frozen)

    def gradient_norm(self, records: Sequence[Record], order: float) -> float:
        engine, left_out = ShardedEmbedding.around(self.local), self.frozen | self.counting
        on_host = (self._on_host(*pair) for pair in self._pairs(records, left_out, 1.0))
        pairs = [(engine.prepare(inputs), gradients) for inputs, gradients in on_host]
        return engine.gradient_norm(pairs, order, factor=1.0, paused=left_out)

    def on_any_rank(self, flag: bool) -> bool:
        return flag

    def _recognize(self, batch: Any) -> AnyBatch:
        given, keyed = batches.recognize(batch, self.tables), self.local._keyed
        return with_integer_keys(given, keyed) if keyed else given

    def _prepare(self, batch: AnyBatch) -> Any:
        return self.local._read(batch)

    def _gradient(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy()

    def _on_host(self, inputs: Any, gradients: Any) -> tuple[Any, Any]:
        return inputs, gradients

    def _pairs(self, records: Sequence[Record], paused: frozenset[str], applied: float) -> list[tuple[Any, Any]]:
        """The engine's batches and gradients. It will multiply them by `applied`, so only the rest is done here."""
        pairs: list[tuple[Any, Any]] = []
        tables, training = self.tables, self.trainable - paused if paused else self.trainable
        for (batch, prepared), tensors, versions, factor in records:
            if versions != [tensor._version for tensor in tensors.values()]:
                raise InvalidArgumentError(
                    "A gradient of the tables' activations was changed in place between backward() and step(). "
                    "It is not copied, so give each backward() a tensor of its own. If a dense parameter's .grad "
                    "shares its memory, as after torch.cat with that parameter, multiply the activations by 1 first."
                )
            arrays = {name: self._gradient(tensor) for name, tensor in tensors.items()}
            if factor != applied:
                arrays = {name: array * np.float32(factor / applied) for name, array in arrays.items()}
            features = batch.keys if isinstance(batch, Batch) else batch
            if None in arrays:
                if any(tables[name] in training for name in features):
                    pairs.append((prepared, arrays[None]))
            elif trained := [name for name in features if name in arrays and tables[name] in training]:
                # A row of a feature without a gradient must not count as touched: momentum would move it.
                if any(name not in arrays and tables[name] in training for name in features):
                    prepared, arrays = self._prepare(batches.select(batch, trained)), {n: arrays[n] for n in trained}
                pairs.append((prepared, arrays))
        return pairs


def _count_ids(inputs: Inputs) -> int:
    return sum([len(bags.ids) for bags in inputs.parts])


class ShardedDriver(Driver):
    """Gradients are averaged over the ranks, as DistributedDataParallel's are."""

    engine: ShardedEmbedding

    def __init__(self, engine: ShardedEmbedding) -> None:
        super().__init__(engine.local)
        self.engine, self.round = engine, Round()

    def lookup(self, batch: Any, *, keep: bool) -> tuple[Activations, Lookup, AnyBatch]:
        self.round.take(Call.LOOKUP)
        with self.engine.announcing_errors(Call.LOOKUP):
            given = self._recognize(batch)
            plain = batches.to_numpy(given, copy=keep)
            request = self._prepare(plain)
        return self.engine.fetch(request), Lookup(plain, request), given

    def update(self, records: Sequence[Record], rates: np.ndarray) -> None:
        pairs, factor = self._averaged(Call.UPDATE, records, self.frozen)
        self.engine.update(pairs, rates, factor=factor, paused=self.frozen)

    def gradient_norm(self, records: Sequence[Record], order: float) -> float:
        left_out = self.frozen | self.counting
        pairs, factor = self._averaged(Call.GRADIENT_NORM, records, left_out)
        return self.engine.gradient_norm(pairs, order, factor=factor, paused=left_out)

    def on_any_rank(self, flag: bool) -> bool:
        self.round.take(Call.AGREEMENT)
        return any(gather(self.engine.exchange, flag))

    def _prepare(self, batch: AnyBatch) -> Any:
        return self.engine.prepare(self.local._read(batch))

    def _averaged(
        self, call: Call, records: Sequence[Record], paused: frozenset[str]
    ) -> tuple[list[tuple[Any, Any]], float]:
        self.round.take(call)
        applied = (records and records[0].factor) or 1.0
        with self.engine.announcing_errors(call):
            pairs = self._pairs(records, paused, applied)
        return pairs, applied / self.engine.exchange.size
