"""A training step as a TPU takes it: enqueue ids, receive activations, send gradients."""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from embedrock import arguments, tpu_config
from embedrock.backends.protocol import Combiner, RejectedBags
from embedrock.embedding.batch import Ragged
from embedrock.embedding.diagnosis import explain
from embedrock.embedding.engine import Embedding
from embedrock.embedding.inputs import read_batch, read_floats
from embedrock.embedding.routing import Router
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, raw_op, sequence, text
from embedrock.raw_ops.tpu_embedding import engine_in_force, tables_by_id
from embedrock.raw_ops.tpu_embedding_bags import read_bags

__all__ = ["EnqueueTPUEmbeddingArbitraryTensorBatch", "RecvTPUEmbeddingActivations", "SendTPUEmbeddingGradients"]

# TensorFlow documents "training", but its own TPUEmbedding class passes "train".
_MODES = {mode: mode for mode in ("unspecified", "inference", "training", "backward_pass_only")} | {"train": "training"}
_COMBINERS: dict[str, Combiner] = {combiner: combiner for combiner in get_args(Combiner)}


class _Enqueued(NamedTuple):
    """A checked copy of one batch, and the view of the engine that combines its bags as was asked."""

    view: Embedding
    mode: str
    groups: list[dict[str, Ragged]]
    """The features by their number of bags, because one lookup takes one size."""
    shapes: dict[str, tuple[int, ...]]
    """Of each feature's activations."""


@dataclasses.dataclass
class _Pipeline:
    """The batches that are under way in one engine. The engine's lock guards it."""

    queue: collections.deque[_Enqueued] = dataclasses.field(default_factory=collections.deque)
    received: _Enqueued | None = None
    unanswered: int = 0
    """The training batches received in a row, without a Send."""
    views: dict[tuple[Combiner, ...], Embedding] = dataclasses.field(default_factory=dict)


_pipelines: weakref.WeakKeyDictionary[Embedding, _Pipeline] = weakref.WeakKeyDictionary()


@raw_op
def EnqueueTPUEmbeddingArbitraryTensorBatch(
    sample_indices_or_row_splits: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    device_ordinal: int = -1,
    combiners: Sequence[str] = (),
) -> None:
    """Queue a copy of one batch. The three lists have an entry for each feature.

    An entry of the first holds each id's coordinates (rank 2) or row splits (rank 1), or is empty for one id a
    sample. Empty weights are all 1. `combiners` has one for each table, and overrides the tables' own: empty is "sum".
    """
    engine = engine_in_force()
    mode = choice("mode_override", text(mode_override), _MODES)
    if mode == "unspecified" and engine._tpu_config:
        mode = engine._tpu_config.mode
    if arguments.integer("device_ordinal", device_ordinal) not in (-1, 0):
        raise InvalidArgumentError(
            f"device_ordinal is {device_ordinal}, but an engine is one core: -1 or 0. Join the cores' batches into one."
        )
    columns = zip(
        engine.features,
        _for_each_feature("sample_indices_or_row_splits", sample_indices_or_row_splits, engine),
        _for_each_feature("embedding_indices", embedding_indices, engine),
        _for_each_feature("aggregation_weights", aggregation_weights, engine),
        strict=True,
    )
    fixed = {each.name: each.input_shape for each in engine._tpu_config.features} if engine._tpu_config else {}
    groups: dict[int, dict[str, Ragged]] = {}
    shapes = {}
    for name, *arrays in columns:
        try:
            bags = read_bags(fixed.get(name), *arrays)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Feature {name!r}: {error}") from None
        size = len(bags.values) if bags.offsets is None else len(bags.offsets) - 1
        groups.setdefault(size, {})[name] = bags
        shapes[name] = (*(fixed.get(name) or (size,)), *engine.features[name]._shape)

    with engine._tables.lock:
        pipeline = _pipelines.setdefault(engine, _Pipeline())
        by_table = _read_combiners(combiners, len(engine._tables))
        if by_table not in pipeline.views:
            pipeline.views[by_table] = _with_combiners(engine, by_table)
        for group in groups.values():
            _check_ids(pipeline.views[by_table], group)
        pipeline.queue.append(_Enqueued(pipeline.views[by_table], mode, list(groups.values()), shapes))


@raw_op
def RecvTPUEmbeddingActivations(num_outputs: int, config: tpu_config.Source) -> list[np.ndarray]:
    """Look up the oldest batch in the queue: an array of `input_shape + [dim]` for each feature."""
    engine = engine_in_force(config)
    if arguments.integer("num_outputs", num_outputs) != len(engine.features):
        raise InvalidArgumentError(f"num_outputs is {num_outputs}, but there are {len(engine.features)} features.")
    with engine._tables.lock:
        pipeline = _pipelines.setdefault(engine, _Pipeline())
        if not pipeline.queue:
            raise InvalidArgumentError("No batch is waiting. Enqueue one first.")
        batch = pipeline.queue[0]
        if batch.mode == "backward_pass_only":
            raise InvalidArgumentError("The next batch is backward_pass_only, so it takes gradients and gives nothing.")
        activations = {name: array for group in batch.groups for name, array in batch.view.lookup(group).items()}
        pipeline.queue.popleft()
        pipeline.received = None if batch.mode == "inference" else batch
        pipeline.unanswered = 0 if batch.mode == "inference" else pipeline.unanswered + 1
    return [np.ascontiguousarray(activations[name]).reshape(shape) for name, shape in batch.shapes.items()]


@raw_op
def SendTPUEmbeddingGradients(inputs: Sequence[Any], learning_rates: Sequence[Any], config: tpu_config.Source) -> None:
    """Update the tables from the gradients of the activations that were received last, at one rate for each tag."""
    engine = engine_in_force(config)
    given = dict(zip(engine.features, _for_each_feature("inputs", inputs, engine), strict=True))
    rates = engine._tables.rates.resolve(learning_rates)
    with engine._tables.lock:
        pipeline = _pipelines.setdefault(engine, _Pipeline())
        if (count := pipeline.unanswered) > 1:
            pipeline.received, pipeline.unanswered = None, 0
            raise InvalidArgumentError(
                f"{count} training batches were received since the last Send, so these gradients could be for any of "
                'them. Send before the next Recv, or enqueue with mode_override="inference" to send nothing.'
            )
        batch = pipeline.received
        if batch is None and pipeline.queue and pipeline.queue[0].mode == "backward_pass_only":
            batch = pipeline.queue[0]
        if batch is None:
            raise InvalidArgumentError(
                "No batch is waiting for gradients. Enqueue one in training mode, and receive its activations first."
            )
        gradients = {}
        for name, shape in batch.shapes.items():
            gradient = read_floats(f"The gradient of {name!r}", given[name], shape)
            gradients[name] = gradient.reshape(-1, *engine.features[name]._shape)
        pairs = [(read_batch(group), {name: gradients[name] for name in group}) for group in batch.groups]
        batch.view._update(pairs, rates)
        if pipeline.received is None:
            pipeline.queue.popleft()
        pipeline.received, pipeline.unanswered = None, 0


def _for_each_feature(name: str, given: Any, engine: Embedding) -> list[Any]:
    values = sequence(name, given)
    if len(values) != len(engine.features):
        raise InvalidArgumentError(f"{name} has {len(values)} entries, but there are {len(engine.features)} features.")
    return values


def _read_combiners(combiners: Any, num_tables: int) -> tuple[Combiner, ...]:
    names = sequence("combiners", combiners) or ["sum"] * num_tables
    if len(names) != num_tables:
        raise InvalidArgumentError(f"combiners has {len(names)} entries, but there are {num_tables} tables.")
    return tuple(choice(f"combiners[{table_id}]", text(name), _COMBINERS) for table_id, name in enumerate(names))


def _with_combiners(engine: Embedding, combiners: Sequence[Combiner]) -> Embedding:
    """A view that shares the engine's rows, counts and lock, and combines by these, in the order of table ids."""
    tables = {
        table.name: dataclasses.replace(table, combiner=combiner)
        for table, combiner in zip(tables_by_id(engine), combiners, strict=True)
    }
    features = {
        name: dataclasses.replace(each, table=tables[each.table.name]) for name, each in engine.features.items()
    }
    view = object.__new__(Embedding)
    vars(view).update(vars(engine), _features=features, _router=Router(features, engine._tables))
    return view


def _check_ids(view: Embedding, group: dict[str, Ragged]) -> None:
    """Now, because a bad batch at the head of the queue would block every later one."""
    inputs = read_batch(group)
    try:
        view._router.lookup_plan(view._router.arrange(inputs)).check(inputs.parts)
    except RejectedBags:
        raise explain([inputs], view.features, view._tables.backend) from None
