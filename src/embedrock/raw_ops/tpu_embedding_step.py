"""A training step as a TPU takes it: enqueue ids, receive activations, send gradients."""

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from embedrock import arguments, tpu_config
from embedrock.backends.protocol import Combiner
from embedrock.embedding.batch import Activations, Ragged
from embedrock.embedding.config import activation_shape
from embedrock.embedding.engine import Embedding, engine_of
from embedrock.embedding.inputs import read_floats
from embedrock.embedding.step.interface import Prepared
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, raw_op, sequence, text
from embedrock.raw_ops.tpu_embedding import config_of, engine_in_force, tables_by_id
from embedrock.raw_ops.tpu_embedding_bags import read_bags

__all__ = ["EnqueueTPUEmbeddingArbitraryTensorBatch", "RecvTPUEmbeddingActivations", "SendTPUEmbeddingGradients"]

# TensorFlow documents "training", but its own TPUEmbedding class passes "train".
_MODES = {mode: mode for mode in ("unspecified", "inference", "training", "backward_pass_only")} | {"train": "training"}
_COMBINERS: dict[str, Combiner] = {combiner: combiner for combiner in get_args(Combiner)}


class _Enqueued(NamedTuple):
    """A checked copy of one batch, and an engine on the same tables that has the combiners asked for."""

    view: LocalEngine
    mode: str
    groups: list[Prepared]
    """The features, grouped by their number of bags, because one lookup takes one batch size."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each feature's activations."""


@dataclasses.dataclass
class _Pipeline:
    """The batches that are under way in one engine. The engine's lock guards it."""

    queue: collections.deque[_Enqueued] = dataclasses.field(default_factory=collections.deque)
    received: _Enqueued | None = None
    unanswered: int = 0
    """The training batches received in a row, without a Send."""
    views: dict[tuple[Combiner, ...], LocalEngine] = dataclasses.field(default_factory=dict)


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
    """Check a batch, and add a copy of it to the queue.

    Args:
        sample_indices_or_row_splits: For each feature, its ids' coordinates (rank 2), its row splits (rank 1), or an
            empty array if each sample has one id.
        embedding_indices: For each feature, its ids.
        aggregation_weights: For each feature, a weight for each id, or an empty array if all are 1.
        mode_override: "training", "inference", "backward_pass_only", or "unspecified" for the configuration's mode.
        device_ordinal: -1 or 0, since an engine is one core.
        combiners: A combiner for each table, in place of the table's own. If empty, all are "sum".
    Raises:
        InvalidArgumentError: The batch is malformed, or an id is out of range. Nothing is queued.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingArbitraryTensorBatch([[0, 2, 3]], [[1, 2, 0]], [[]], "training")
    """
    engine = engine_in_force()
    state, config = engine_of(engine).state, config_of(engine)
    mode = choice("mode_override", text(mode_override), _MODES)
    if mode == "unspecified" and config:
        mode = config.mode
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
    fixed = {each.name: each.input_shape for each in config.features} if config else {}
    groups: dict[int, dict[str, Ragged]] = {}
    shapes = {}
    for name, *arrays in columns:
        try:
            bags = read_bags(fixed.get(name), *arrays)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Feature {name!r}: {error}") from None
        size = len(bags.values) if bags.offsets is None else len(bags.offsets) - 1
        groups.setdefault(size, {})[name] = bags
        shapes[name] = (*(fixed.get(name) or (size,)), *activation_shape(engine.features[name]))

    with state.lock:
        pipeline = _pipelines.setdefault(engine, _Pipeline())
        by_table = _read_combiners(combiners, len(state.tables))
        if by_table not in pipeline.views:
            pipeline.views[by_table] = _with_combiners(engine, by_table)
        view = pipeline.views[by_table]
        prepared = list(map(view.prepare, groups.values()))
        for group in prepared:  # now, because a bad batch at the head of the queue would block every later one
            view.check(group)
        pipeline.queue.append(_Enqueued(view, mode, prepared, shapes))


@raw_op
def RecvTPUEmbeddingActivations(num_outputs: int, config: tpu_config.Source) -> list[np.ndarray]:
    """Look up the oldest batch in the queue.

    Args:
        num_outputs: The number of features.
        config: Unless empty, the configuration that the engine must have been built from.
    Returns:
        For each feature, a float32 array of shape `input_shape + [dim]`.
    Raises:
        InvalidArgumentError: The queue is empty, or its next batch is "backward_pass_only".
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingArbitraryTensorBatch([[0, 2, 3]], [[1, 2, 0]], [[]], "training")
        ...     (items,) = er.raw_ops.RecvTPUEmbeddingActivations(1, "")
        >>> items.shape
        (2, 2)
    """
    engine = engine_in_force(config)
    if arguments.integer("num_outputs", num_outputs) != len(engine.features):
        raise InvalidArgumentError(f"num_outputs is {num_outputs}, but there are {len(engine.features)} features.")
    with engine_of(engine).state.lock:
        pipeline = _pipelines.setdefault(engine, _Pipeline())
        if not pipeline.queue:
            raise InvalidArgumentError("No batch is waiting. Enqueue one first.")
        batch = pipeline.queue[0]
        if batch.mode == "backward_pass_only":
            raise InvalidArgumentError("The next batch is backward_pass_only, so it takes gradients and gives nothing.")
        found = [Activations(batch.view.lookup(group), group.arrangement.spans) for group in batch.groups]
        pipeline.queue.popleft()
        pipeline.received = None if batch.mode == "inference" else batch
        pipeline.unanswered = 0 if batch.mode == "inference" else pipeline.unanswered + 1
    activations = {name: group[name] for group in found for name in group}
    return [np.ascontiguousarray(activations[name]).reshape(shape) for name, shape in batch.shapes.items()]


@raw_op
def SendTPUEmbeddingGradients(inputs: Sequence[Any], learning_rates: Sequence[Any], config: tpu_config.Source) -> None:
    """Update the tables from the gradients of the activations that were received last.

    Args:
        inputs: For each feature, the gradient of its activations.
        learning_rates: A rate for each dynamic learning rate tag.
        config: Unless empty, the configuration that the engine must have been built from.
    Raises:
        InvalidArgumentError: No batch, or more than one, is waiting for gradients, or a shape does not match.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingArbitraryTensorBatch([[0, 2, 3]], [[1, 2, 0]], [[]], "training")
        ...     (items,) = er.raw_ops.RecvTPUEmbeddingActivations(1, "")
        ...     er.raw_ops.SendTPUEmbeddingGradients([np.ones_like(items)], [], "")
    """
    engine = engine_in_force(config)
    given = dict(zip(engine.features, _for_each_feature("inputs", inputs, engine), strict=True))
    rates = engine_of(engine).state.rates.resolve(learning_rates)
    with engine_of(engine).state.lock:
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
            gradients[name] = gradient.reshape(-1, *activation_shape(engine.features[name]))
        terms = [(group, {name: gradients[name] for name in group.arrangement.spans}, 1.0) for group in batch.groups]
        batch.view.update(terms, rates)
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


def _with_combiners(engine: Embedding, combiners: Sequence[Combiner]) -> LocalEngine:
    """Build a second engine on the same state, with these combiners in the order of table ids."""
    tables = {
        table.name: dataclasses.replace(table, combiner=combiner)
        for table, combiner in zip(tables_by_id(engine), combiners, strict=True)
    }
    features = {
        name: dataclasses.replace(each, table=tables[each.table.name]) for name, each in engine.features.items()
    }
    return LocalEngine(engine_of(engine).state, features)
