"""The ops that enqueue a batch, receive its activations and send its gradients."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from embedrock import arguments, tpu_config
from embedrock.backends.protocol import Combiner
from embedrock.binding.bags import for_feature
from embedrock.binding.pipeline import Feature, Pipeline
from embedrock.embedding.engine import Embedding, engine_of
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import choice, raw_op, sequence, text
from embedrock.raw_ops.tpu_embedding import config_of, engine_in_force, tables_by_id
from embedrock.raw_ops.tpu_embedding_bags import Entries, read_feature

__all__ = [
    "DynamicEnqueueTPUEmbeddingArbitraryTensorBatch",
    "EnqueueTPUEmbeddingArbitraryTensorBatch",
    "RecvTPUEmbeddingActivations",
    "SendTPUEmbeddingGradients",
]

# TensorFlow documents "training", but its own TPUEmbedding class passes "train".
_MODES = {mode: mode for mode in ("unspecified", "inference", "training", "backward_pass_only")} | {"train": "training"}
_COMBINERS: dict[str, Combiner] = {combiner: combiner for combiner in get_args(Combiner)}


class _Queue(NamedTuple):
    pipeline: Pipeline
    views: dict[tuple[Combiner, ...], LocalEngine]
    """Engines on the same tables that have the combiners asked for."""


_queues: weakref.WeakKeyDictionary[Embedding, _Queue] = weakref.WeakKeyDictionary()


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
    engine, name = engine_in_force(), "sample_indices_or_row_splits"
    columns = zip(
        _for_each_feature(name, sample_indices_or_row_splits, engine),
        _for_each_feature("embedding_indices", embedding_indices, engine),
        _for_each_feature("aggregation_weights", aggregation_weights, engine),
        strict=True,
    )

    def read(shape: tuple[int, ...] | None, arrays: tuple[Any, Any, Any]) -> Feature:
        return read_feature(shape, Entries.of(name, *arrays))

    enqueue(engine, dict(zip(engine.features, columns, strict=True)), read, mode_override, device_ordinal, combiners)


@raw_op
def DynamicEnqueueTPUEmbeddingArbitraryTensorBatch(
    sample_indices_or_row_splits: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    device_ordinal: Any,
    combiners: Sequence[str] = (),
) -> None:
    """Do as `EnqueueTPUEmbeddingArbitraryTensorBatch`, with a `device_ordinal` that may be a tensor.

    Args:
        sample_indices_or_row_splits, embedding_indices, aggregation_weights: As for that op.
        mode_override, device_ordinal, combiners: As for that op.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.DynamicEnqueueTPUEmbeddingArbitraryTensorBatch([[]], [[1, 2]], [[]], "training", 0)
    """
    arrays = sample_indices_or_row_splits, embedding_indices, aggregation_weights
    inspect.unwrap(EnqueueTPUEmbeddingArbitraryTensorBatch)(*arrays, mode_override, device_ordinal, combiners)


def enqueue(
    engine: Embedding,
    given: Mapping[str, Any],
    read: Callable[[tuple[int, ...] | None, Any], Feature],
    mode_override: str | bytes,
    device_ordinal: Any,
    combiners: Sequence[str],
) -> None:
    """Queue a batch. `read` takes a feature's `input_shape`, if it has one, and what is `given` for it."""
    state, config = engine_of(engine).state, config_of(engine)
    mode = choice("mode_override", text(mode_override), _MODES)
    if mode == "unspecified" and config:
        mode = config.mode
    if arguments.integer("device_ordinal", text(device_ordinal)) not in (-1, 0):
        raise InvalidArgumentError(
            f"device_ordinal is {device_ordinal}, but an engine is one core: -1 or 0. Join the cores' batches into one."
        )
    shapes = {feature.name: feature.input_shape for feature in config.features} if config else {}
    features = {name: for_feature(name, read, shapes.get(name), given[name]) for name in engine.features}
    with state.lock:
        pipeline, views = _queue_of(engine)
        by_table = _read_combiners(combiners, len(state.tables))
        if by_table not in views:
            views[by_table] = _with_combiners(engine, by_table)
        pipeline.enqueue(views[by_table], features, mode)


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
    return _queue_of(engine).pipeline.receive()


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
    _queue_of(engine).pipeline.send(given, engine_of(engine).state.rates.resolve(learning_rates))


def _queue_of(engine: Embedding) -> _Queue:
    return _queues.get(engine) or _queues.setdefault(engine, _Queue(Pipeline(engine_of(engine).state), {}))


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
