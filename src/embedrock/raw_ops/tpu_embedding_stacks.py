"""The older enqueue ops, which name the table of each input. A table's inputs may be stacked into one feature."""

from collections.abc import Sequence
from typing import Any

from embedrock import arguments
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import raw_op, sequence
from embedrock.raw_ops.tpu_embedding import engine_in_force, tables_by_id
from embedrock.raw_ops.tpu_embedding_bags import Entries, Stacked, read_stack
from embedrock.raw_ops.tpu_embedding_step import enqueue

__all__ = [
    "DynamicEnqueueTPUEmbeddingRaggedTensorBatch",
    "EnqueueTPUEmbeddingIntegerBatch",
    "EnqueueTPUEmbeddingRaggedTensorBatch",
    "EnqueueTPUEmbeddingSparseBatch",
    "EnqueueTPUEmbeddingSparseTensorBatch",
]


@raw_op
def EnqueueTPUEmbeddingIntegerBatch(batch: Sequence[Any], mode_override: str | bytes, device_ordinal: int = -1) -> None:
    """Enqueue a batch in which each sample is one id.

    Args:
        batch: For each table, its ids. Each table must have one feature.
        mode_override, device_ordinal: As for `EnqueueTPUEmbeddingArbitraryTensorBatch`.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingIntegerBatch([[1, 2]], "training")
    """
    nothing: list[Any] = [[]] * len(sequence("batch", batch))
    _enqueue("sample_indices", (nothing, batch, nothing), mode_override, range(len(batch)), device_ordinal)


@raw_op
def EnqueueTPUEmbeddingSparseBatch(
    sample_indices: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    device_ordinal: int = -1,
    combiners: Sequence[str] = (),
) -> None:
    """Enqueue a batch that gives each id's sample.

    Args:
        sample_indices: For each table, the sample of each id, or an empty array if each sample has one id. Each table
            must have one feature, and a configuration must give its number of samples.
        embedding_indices, aggregation_weights: For each table, as for `EnqueueTPUEmbeddingArbitraryTensorBatch`.
        mode_override, device_ordinal, combiners: As for that op.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingSparseBatch([[]], [[1, 2]], [[0.5, 2.0]], "training")
    """
    arrays = sample_indices, embedding_indices, aggregation_weights
    table_ids = range(len(sequence("sample_indices", sample_indices)))
    _enqueue("sample_indices", arrays, mode_override, table_ids, device_ordinal, combiners)


@raw_op
def EnqueueTPUEmbeddingSparseTensorBatch(
    sample_indices: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    table_ids: Sequence[int],
    device_ordinal: int = -1,
    combiners: Sequence[str] = (),
    max_sequence_lengths: Sequence[int] = (),
    num_features: Sequence[int] = (),
) -> None:
    """Enqueue a batch of inputs that give each id's row.

    A table needs a feature for each of its inputs, or one for all. In that one, each example's samples are next to
    each other, in the order of the inputs.

    Args:
        sample_indices: For each input, the row of each id, or the indices of a SparseTensor, which a sequence needs.
            An empty array means one id a row.
        embedding_indices, aggregation_weights: For each input, as for `EnqueueTPUEmbeddingArbitraryTensorBatch`.
        table_ids: The table of each input.
        mode_override, device_ordinal, combiners: As for that op.
        max_sequence_lengths: For each input, 0, or how many of a row's ids are each a sample of their own.
        num_features: For each input, the number of rows of an example. The default is 1.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingSparseTensorBatch([[], []], [[1], [2]], [[], []], "training", [0, 0])
    """
    arrays = sample_indices, embedding_indices, aggregation_weights
    _enqueue(
        "sample_indices",
        arrays,
        mode_override,
        table_ids,
        device_ordinal,
        combiners,
        max_sequence_lengths,
        num_features,
    )


@raw_op
def EnqueueTPUEmbeddingRaggedTensorBatch(
    sample_splits: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    table_ids: Sequence[int],
    device_ordinal: int = -1,
    combiners: Sequence[str] = (),
    max_sequence_lengths: Sequence[int] = (),
    num_features: Sequence[int] = (),
) -> None:
    """Enqueue a batch of inputs that have row splits.

    Args:
        sample_splits: For each input, its row splits, or an empty array if each row has one id.
        embedding_indices, aggregation_weights, mode_override: As for `EnqueueTPUEmbeddingSparseTensorBatch`.
        table_ids, device_ordinal, combiners, max_sequence_lengths, num_features: As for that op.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.EnqueueTPUEmbeddingRaggedTensorBatch([[0, 2, 3]], [[1, 2, 0]], [[]], "training", [0])
    """
    arrays = sample_splits, embedding_indices, aggregation_weights
    _enqueue(
        "sample_splits", arrays, mode_override, table_ids, device_ordinal, combiners, max_sequence_lengths, num_features
    )


@raw_op
def DynamicEnqueueTPUEmbeddingRaggedTensorBatch(
    sample_splits: Sequence[Any],
    embedding_indices: Sequence[Any],
    aggregation_weights: Sequence[Any],
    mode_override: str | bytes,
    device_ordinal: Any,
    table_ids: Sequence[int],
    combiners: Sequence[str] = (),
    max_sequence_lengths: Sequence[int] = (),
    num_features: Sequence[int] = (),
) -> None:
    """Do as `EnqueueTPUEmbeddingRaggedTensorBatch`, with a `device_ordinal` that may be a tensor.

    Args:
        sample_splits, embedding_indices, aggregation_weights, mode_override, device_ordinal: As for that op.
        table_ids, combiners, max_sequence_lengths, num_features: As for that op.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.DynamicEnqueueTPUEmbeddingRaggedTensorBatch([[0, 2]], [[1, 2]], [[]], "training", 0, [0])
    """
    arrays = sample_splits, embedding_indices, aggregation_weights
    _enqueue(
        "sample_splits", arrays, mode_override, table_ids, device_ordinal, combiners, max_sequence_lengths, num_features
    )


def _enqueue(
    name: str,
    arrays: tuple[Any, Any, Any],
    mode_override: str | bytes,
    table_ids: Any,
    device_ordinal: Any,
    combiners: Any = (),
    lengths: Any = (),
    rows: Any = (),
) -> None:
    """Enqueue the `arrays` of positions, ids and weights. `name` is what the op calls the positions."""
    positions, ids, weights = arrays
    engine, count = engine_in_force(), len(sequence(name, positions))
    lists = {
        name: positions,
        "embedding_indices": ids,
        "aggregation_weights": weights,
        "table_ids": list(table_ids) if isinstance(table_ids, range) else table_ids,
        "max_sequence_lengths": lengths or [0] * count,
        "num_features": rows or [1] * count,
    }
    for key, values in lists.items():
        if len(sequence(key, values)) != count:
            raise InvalidArgumentError(f"{key} has {len(values)} entries, but {name} has {count}.")
    tables = tables_by_id(engine)
    by_table: dict[str, list[Stacked]] = {table.name: [] for table in tables}
    for *entries, table_id, length, own_rows in zip(*lists.values(), strict=True):
        table = tables[arguments.integer("A table's id", table_id, at_least=0, below=len(tables))]
        length = arguments.integer("max_sequence_lengths", length, at_least=0, below=2**31)
        own_rows = arguments.integer("num_features", own_rows, at_least=1, below=2**31)
        by_table[table.name].append(Stacked(Entries.of(name, *entries), name == "sample_splits", length, own_rows))
    given: dict[str, list[Stacked]] = {}
    for table_name, inputs in by_table.items():
        features = [key for key, feature in engine.features.items() if feature.table.name == table_name]
        if len(inputs) == len(features):
            given |= {feature: [own] for feature, own in zip(features, inputs, strict=True)}
        elif inputs and len(features) == 1:
            given[features[0]] = inputs
        else:
            raise InvalidArgumentError(f"Table {table_name!r} has the features {features}, but {len(inputs)} inputs.")
    enqueue(engine, given, read_stack, mode_override, device_ordinal, combiners)
