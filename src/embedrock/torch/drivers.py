"""What the module asks of its tables, whether they are in this process or spread over many."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from embedrock.embedding.batch import Activations, AnyBatch, Batch
from embedrock.embedding.engine import Embedding
from embedrock.embedding.inputs import Inputs, read_batch
from embedrock.embedding.keys import with_integer_keys
from embedrock.embedding.sharded.engine import ShardedEmbedding
from embedrock.embedding.sharded.exchange import Call, gather
from embedrock.errors import InvalidArgumentError
from embedrock.torch import batches
from embedrock.torch.distributed import Round
from embedrock.torch.threads import on_torchs_threads

Number: TypeAlias = float | torch.Tensor
"""A tensor only with tables on a GPU, where to read it would be to wait."""


class Lookup(NamedTuple):
    """The ids of one forward."""

    batch: AnyBatch
    prepared: Any
    """The batch as the engine has read it."""
    edges: Sequence[int] | None = None
    """Those of a Batch on a GPU, if they have been copied to the host."""


class Record(NamedTuple):
    """What one backward leaves for `step`. It holds autograd's own tensors, not copies."""

    lookup: Lookup
    gradients: Mapping[str | None, torch.Tensor]
    """By feature, or under None for the whole array. A feature that the loss does not depend on has none."""
    versions: Sequence[int]
    factor: Number = 1.0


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
        own = batches.converted(given, self._convert, keep)
        inputs = self._prepare(own)
        return on_torchs_threads(_count_ids(inputs), self.local._lookup, inputs), Lookup(own, inputs), given

    def lookup_checked(self, batch: AnyBatch) -> Activations:
        """For ids that are known to be good."""
        return self.lookup(batch, keep=False)[0]

    def select(self, batch: AnyBatch, names: Collection[str], edges: Sequence[int] | None) -> dict[str, Any]:
        """Some of a batch's features, as views. Without the `edges` of a Batch on a GPU, it waits for them."""
        if not isinstance(batch, Batch):
            return {name: batch[name] for name in names}
        (bags,) = read_batch(batches.converted(batch, self._convert, False), self.local._tables.backend).parts
        return batches.cut(batch, bags, names, edges or np.asarray(batches.edges_of(bags, len(batch.keys))).tolist())

    def update(self, records: Sequence[Record], rates: np.ndarray) -> None:
        if pairs := self._pairs(records, self.frozen, 1.0):
            ids = sum([_count_ids(inputs) for inputs, _ in pairs])
            on_torchs_threads(ids, self.local._update, pairs, rates, paused=self.frozen)

    def gradient_norm(self, records: Sequence[Record], order: float) -> Number:
        engine, left_out = ShardedEmbedding.around(self.local), self.frozen | self.counting
        pairs = [(engine.prepare(inputs), gradients) for inputs, gradients in self._pairs(records, left_out, 1.0)]
        return engine.gradient_norm(pairs, order, factor=1.0, paused=left_out)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        return flag

    def number(self, x: float | torch.Tensor) -> Number:
        return float(x)

    def _recognize(self, batch: Any) -> AnyBatch:
        given = batches.recognize(batch)
        if isinstance(given, Batch) and batches.is_keyed_jagged(batch):
            # In TorchRec one of these feeds several modules, and each takes its own keys.
            known = [key for key in given.keys if key in self.tables]
            if 0 < len(known) < len(given.keys):
                given = self.select(given, known, getattr(batch, "offset_per_key_or_none", list)())
        return with_integer_keys(given, self.local._keyed) if self.local._keyed else given

    _convert = staticmethod(batches.as_array)
    """One of a batch's arrays, as the engine takes it. A copy stays as it is if the caller refills the original."""

    def _prepare(self, batch: AnyBatch) -> Any:
        return on_torchs_threads(0, self.local._read, batch)  # its scan of large offsets must not wake our own threads

    def _gradient(self, tensor: torch.Tensor, factor: Number) -> Any:
        return tensor.numpy() if factor == 1 else tensor.numpy() * np.float32(factor)

    def _pairs(self, records: Sequence[Record], paused: frozenset[str], applied: float) -> list[tuple[Any, Any]]:
        """The engine's batches and gradients. It will multiply them by `applied`, so only the rest is done here."""
        pairs: list[tuple[Any, Any]] = []
        tables, training = self.tables, self.trainable - paused if paused else self.trainable
        for (batch, prepared, edges), tensors, versions, factor in records:
            if versions != [tensor._version for tensor in tensors.values()]:
                raise InvalidArgumentError(
                    "A gradient of the tables' activations was changed in place between backward() and step(). "
                    "It is not copied, so give each backward() a tensor of its own. If a dense parameter's .grad "
                    "shares its memory, as after torch.cat with that parameter, multiply the activations by 1 first."
                )
            arrays = {name: self._gradient(tensor, factor / applied) for name, tensor in tensors.items()}
            features = batch.keys if isinstance(batch, Batch) else batch
            if None in arrays:
                if any(tables[name] in training for name in features):
                    pairs.append((prepared, arrays[None]))
            elif trained := [name for name in features if name in arrays and tables[name] in training]:
                # A row of a feature without a gradient must not count as touched: momentum would move it.
                if any(name not in arrays and tables[name] in training for name in features):
                    prepared = self._prepare(self.select(batch, trained, edges))
                    arrays = {name: arrays[name] for name in trained}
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
            own = batches.converted(given, self._convert, keep)
            request = self._prepare(own)
        return self.engine.fetch(request), Lookup(own, request), given

    def update(self, records: Sequence[Record], rates: np.ndarray) -> None:
        pairs, factor = self._averaged(Call.UPDATE, records, self.frozen)
        self.engine.update(pairs, rates, factor=factor, paused=self.frozen)

    def gradient_norm(self, records: Sequence[Record], order: float) -> float:
        left_out = self.frozen | self.counting
        pairs, factor = self._averaged(Call.GRADIENT_NORM, records, left_out)
        return self.engine.gradient_norm(pairs, order, factor=factor, paused=left_out)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        self.round.take(Call.AGREEMENT)
        return flag.new_tensor(any(gather(self.engine.exchange, bool(flag))))

    def _prepare(self, batch: AnyBatch) -> Any:
        return self.engine.prepare(self.local._read(batch))

    def _averaged(
        self, call: Call, records: Sequence[Record], paused: frozenset[str]
    ) -> tuple[list[tuple[Any, Any]], float]:
        self.round.take(call)
        applied = float((records and records[0].factor) or 1.0)
        with self.engine.announcing_errors(call):
            pairs = self._pairs(records, paused, applied)
        return pairs, applied / self.engine.exchange.size
