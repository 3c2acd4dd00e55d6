"""A run in several processes. Tables are sharded, and every rank has the whole dense model.

All ranks draw the same batches and each works on its own run of examples, so the result does not depend on their
number beyond rounding, dropout and batch norm, and no rank can run out of data before another.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from embedrock import checkpoint, runtime
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.dataset import Dataset
from embedrock.data.examples import Examples, in_batches
from embedrock.embedding.sharded import persistence
from embedrock.embedding.sharded.engine import ShardedEmbedding
from embedrock.embedding.sharded.exchange import Call, Exchange, add_over_ranks, deliver, gather, split, together
from embedrock.errors import InvalidArgumentError
from embedrock.models import stored
from embedrock.models.dense import Dense
from embedrock.models.folder import RUN_SECTION, RunFolder
from embedrock.models.learner import PREDICTION_BATCH, Learner
from embedrock.models.ranks import Ranks
from embedrock.models.settings import Settings
from embedrock.models.tables import Tables
from embedrock.risc.trees import flatten

T = TypeVar("T")


class ManyRanks(Ranks):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.is_first = exchange, exchange.rank == 0

    def together(self) -> contextlib.AbstractContextManager[None]:
        return together(self._exchange)

    def from_first(self, value: T) -> T:
        return gather(self._exchange, value)[0]  # type: ignore[no-any-return]

    def check_same(self, what: str, value: Any) -> None:
        values = gather(self._exchange, value)
        for rank in (rank for rank, other in enumerate(values) if other != values[0]):
            raise InvalidArgumentError(f"Ranks 0 and {rank} have different {what}. Give all the same files and flags.")

    @contextlib.contextmanager
    def claim(self, out: AnyPath | None) -> Iterator[RunFolder]:
        with contextlib.ExitStack() as stack:
            with self.together():
                claimed = stack.enter_context(RunFolder.claim(out)) if self.is_first else None
            run = RunFolder(self.from_first(claimed and str(claimed.path)) or "")
            with self.together():
                if not run.unfinished.is_dir():
                    raise InvalidArgumentError(f"{run.path} is not there. Give --out a folder that all machines share.")
            yield run

    def new_learner(self, dataset: Dataset, settings: Settings, device: str) -> Learner:
        features = Tables(dataset.encoder, settings).features()
        engine = ShardedEmbedding(features, self._exchange, seed=settings.seed, device=device)
        with self.together():
            labels = dataset.label_mean, dataset.label_deviation
            learner = Learner.new(dataset.encoder, settings, *labels, device, engine.local)
        return _ShardedLearner(learner, engine)

    def save(self, path: Path, learner: Learner, run: dict[str, Any]) -> None:
        assert isinstance(learner, _ShardedLearner)
        with persistence.writing(learner.sharded, path) as writer:
            if writer:
                stored.write_beside_tables(learner, writer)
                writer.add_section(RUN_SECTION, run)

    def load(self, path: Path, device: str) -> Learner:
        engine = persistence.restore(path, self._exchange, device=device)
        with self.together(), checkpoint.reading(path) as reader:
            learner = stored.read(reader, device, engine=engine.local)
        return _ShardedLearner(learner, engine)


class _ShardedLearner(Learner):
    """Its methods take whole batches, and give every rank the results for all of their examples."""

    def __init__(self, learner: Learner, engine: ShardedEmbedding) -> None:
        vars(self).update(vars(learner))
        self.sharded, self._replica = engine, _Replica(self.dense, engine.exchange)

    def step(self, examples: Examples, count: int, rate_scale: float) -> float:
        own, engine = self._own(examples), self.sharded
        request, rate = engine.prepare(engine.local._read(self._tables.batch(own))), self.settings.learning_rate
        activations, targets = engine.fetch(request).array, self.output.targets(own.labels)
        loss, gradient = self._replica.step(activations, targets, count, rate_scale * rate, len(own) / len(examples))
        engine.update([(request, gradient)], engine.local._tables.rates.resolve(self._tables.rates(rate_scale)))
        return self._in_label_units(loss)

    def _logits(self, parts: Iterable[Examples]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        exchange = self.sharded.exchange
        for examples in in_batches(parts, PREDICTION_BATCH * exchange.size):
            activations = self.sharded.lookup(self._tables.batch(self._own(examples))).array
            own = self.dense.logits(activations) if len(activations) else np.empty(0, np.float32)
            yield examples.labels.copy(), np.concatenate(deliver(exchange, Call.AGREEMENT, [own] * exchange.size))

    def _own(self, examples: Examples) -> Examples:
        rank, size = self.sharded.exchange.rank, self.sharded.exchange.size
        return next(examples.cut([len(examples) * r // size for r in (rank, rank + 1)]))


class _Replica:
    """A dense step cut in two, with the gradients summed over the ranks in between."""

    def __init__(self, dense: Dense, exchange: Exchange) -> None:
        self._dense, self._exchange = dense, exchange
        self._differentiate: runtime.Program | None = None
        self._update: runtime.Program | None = None

    def step(
        self, activations: np.ndarray, targets: np.ndarray, count: int, rate: float, share: float
    ) -> tuple[float, np.ndarray]:
        """As `Dense.step`, with the loss of the whole batch. This rank has `share` of its examples."""
        dense, variables = self._dense, self._dense.variables
        statistics, gradients = variables["statistics"], variables["parameters"]
        if len(targets):
            key = np.int64(count * self._exchange.size + self._exchange.rank)  # each rank drops other units
            inputs = variables, activations, targets, key
            self._differentiate = self._differentiate or dense.compile(dense.functions.differentiate, *inputs)
            loss, statistics, gradients, gradient = self._differentiate(*inputs)
        else:
            loss, gradients, gradient = 0, {name: np.zeros_like(x) for name, x in gradients.items()}, activations

        terms = [
            np.float32(loss),
            *(statistics[name] * np.float32(share) for name in variables["statistics"]),
            *(gradients[name] for name in variables["parameters"]),
        ]
        total = add_over_ranks(self._exchange, np.concatenate(terms, axis=None))
        sums = (flat.reshape(x.shape) for flat, x in zip(split(total, [x.size for x in terms]), terms, strict=True))
        loss = next(sums)
        statistics = dict(zip(variables["statistics"], itertools.islice(sums, len(statistics)), strict=True))
        self._apply(
            statistics, dict(zip(variables["parameters"], sums, strict=True)), np.int64(count), np.float32(rate)
        )
        return float(loss), gradient

    def _apply(self, *inputs: Any) -> None:
        dense = self._dense
        self._update = self._update or dense.compile(dense.functions.update, dense.variables, *inputs)
        dense.update(self._update, *flatten(inputs)[0])
