"""`TPUEmbedding`, which takes the place of TensorFlow's own."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from embedrock import arguments
from embedrock.binding.bags import for_feature
from embedrock.binding.pipeline import Pipeline
from embedrock.binding.tables import HostTables, pieces_of
from embedrock.embedding import engine as engines
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.formats import tf_checkpoints
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.tensorflow import host
from embedrock.tensorflow.configs import api, table_config
from embedrock.tensorflow.features import Reader
from embedrock.tensorflow.variables import TableArray

P = ParamSpec("P")
T = TypeVar("T")


def _without_autograph(method: Callable[P, T]) -> Callable[P, T]:
    """Keep AutoGraph from rewriting a method, and from changing the type of its errors."""

    @functools.wraps(method)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except InvalidArgumentError as error:
            vars(error)["ag_pass_through"] = True
            raise

    return cast(Callable[P, T], tf.autograph.experimental.do_not_convert(run))


class TPUEmbedding(HostTables, tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Takes the place of `tf.tpu.experimental.embedding.TPUEmbedding`, with no TPU and no `TPUStrategy`.

    It works eagerly and in `tf.function`. `tf.train.Checkpoint` saves it under TensorFlow's own keys.

    Args:
        feature_config: A nest of TensorFlow's `FeatureConfig`s.
        optimizer: TensorFlow's `SGD`, `Adagrad`, `AdagradMomentum`, `Adam` or `FTRL`, for the tables that have none of
            their own. With None, those are frozen.
        pipeline_execution_with_tensor_core: Has no effect: a lookup always sees the latest update.
    Raises:
        InvalidArgumentError: The configuration is malformed, or asks for something that is not supported.
    Example:
        >>> api = tf.tpu.experimental.embedding
        >>> items = api.TableConfig(4, 2, tf.ones_initializer(), name="items")
        >>> tables = embedrock.tensorflow.TPUEmbedding({"item": api.FeatureConfig(items)}, api.SGD(0.5))
        >>> tables.enqueue({"item": tf.ragged.constant([[2, 3]])})
        >>> activations = tables.dequeue()
        >>> tables.apply_gradients({"item": tf.ones((1, 2))})
    """

    def __init__(self, feature_config: Any, optimizer: Any, pipeline_execution_with_tensor_core: bool = False) -> None:
        self._structure, self._configs = feature_config, _by_path(feature_config)
        for name, config in self._configs.items():
            arguments.instance(f"Feature {name!r}", config, api.FeatureConfig, "TensorFlow's FeatureConfig")
        self._tables = list(dict.fromkeys(config.table for config in self._configs.values()))
        for number, table in enumerate(self._tables):
            table.name = f"table_{number}" if table.name is None else table.name
        if len({table.name for table in self._tables}) < len(self._tables):
            raise InvalidArgumentError(f"Tables need different names, but have {[t.name for t in self._tables]}.")
        self._schedules: list[Callable[[], Any]] = []
        own = {table: table_config(table, optimizer, self._schedules) for table in self._tables}
        self._embedding = engines.Embedding({name: FeatureConfig(own[c.table]) for name, c in self._configs.items()})
        self._engine: LocalEngine = engines.engine_of(self._embedding)  # type: ignore[assignment]
        self._pipeline = Pipeline(self._engine.state)
        self._output_shapes = {name: _fixed(config.output_shape) for name, config in self._configs.items()}
        self._enqueued: tuple[Callable[[], Any], dict[str, Any]] = lambda: None, {}
        """The graph that `enqueue` was last called in, and what was known there of each feature's shape."""
        self._has_tpu_shapes = False
        self._arrays: dict[str, TableArray] = {}
        self._restored: set[str] = set()
        self._copies: dict[str, Any] = {}
        for piece in pieces_of(self._engine.state):
            if piece.name == "parameters":
                self._arrays[piece.table] = TableArray(piece, functools.partial(self._restore_slots, piece.table))
            elif piece.name != "step_count":  # TensorFlow stores none, and none of its optimizers reads it
                noted = functools.partial(self._restored.add, piece.table)
                self._arrays[f"{piece.table}/{piece.name}"] = TableArray(piece, noted)
        for name, array in self._arrays.items():
            self._track_trackable(array, name)
        with tf.init_scope():
            for table in self._tables:
                self._arrays[table.name].assign(table.initializer((table.vocabulary_size, table.dim), dtype=tf.float32))

    def build(self, per_replica_input_shapes: Any = None, per_replica_batch_size: int | None = None) -> None:
        """Say which axes of the inputs make the batch, as on a TPU. The tables are built already.

        After it, the last axis of a dense feature is a bag of one id, so `[batch, 1]` gives `[batch, dim]`.

        Args:
            per_replica_input_shapes: A `tf.TensorShape` for each feature, nested as `feature_config` is. One of three
                or more axes sets the feature's `output_shape`, if it has none, to all but the last.
            per_replica_batch_size: May be given instead. Its value is not needed.
        Example:
            >>> tables.build(per_replica_batch_size=8)
        """
        if per_replica_input_shapes is not None:
            for path, shape in self._flatten("per_replica_input_shapes", per_replica_input_shapes).items():
                if (shape.rank or 0) > 2:
                    self._output_shapes[path] = self._output_shapes[path] or _fixed(shape[:-1])
        self._has_tpu_shapes = per_replica_input_shapes is not None or per_replica_batch_size is not None

    @property
    def embedding_tables(self) -> dict[Any, Any]:
        """Each table by its `TableConfig`, as an object with a variable's `numpy`, `read_value` and `assign`.

        While a SavedModel is written they are real variables, so a model can serve with `serving_embedding_lookup`.

        Example:
            >>> tables.embedding_tables[items].numpy()[:, 0].tolist()
            [1.0, 1.0, 0.75, 0.75]
        """
        arrays = self._saved_tables() if host.is_saving() else self._arrays
        return {table: arrays[table.name] for table in self._tables}

    @_without_autograph
    def enqueue(
        self, features: Any, weights: Any = None, training: Any = True, name: str | None = None, device: Any = None
    ) -> None:
        """Check a batch, and add it to the queue.

        Args:
            features: A dense, sparse or ragged tensor of ids for each feature, nested as `feature_config` is.
            weights: The same nest, with None or a weight for each id of a sparse or ragged feature.
            training: Whether `apply_gradients` will follow. It may be a tensor.
            name, device: Have no effect.
        Raises:
            InvalidArgumentError: The batch is malformed, or an id is out of range. In a graph, what depends on the
                values arrives as TensorFlow's error of that name.
        Example:
            >>> tables.enqueue({"item": tf.constant([0, 2])}, training=False)
        """
        given = self._flatten("features", features)
        given_weights = dict.fromkeys(given) if weights is None else self._flatten("weights", weights)
        readers, tensors, shapes = {}, [tf.convert_to_tensor(training, tf.bool)], {}
        for path, ids in given.items():
            described = self._configs[path], self._output_shapes[path], self._without_bag_axis(path, ids)
            readers[path], own, shapes[path] = for_feature(path, Reader.of, *described, given_weights[path])
            tensors += own
        pipeline, engine = self._pipeline, self._engine

        def run(arrays: list[np.ndarray], _: None) -> None:
            rest = iter(arrays[1:])
            read = {path: for_feature(path, reader.read, rest) for path, reader in readers.items()}
            pipeline.enqueue(engine, read, "training" if arrays[0] else "inference")

        host.call(run, [], tensors)
        self._enqueued = weakref.ref(tf.compat.v1.get_default_graph()), shapes

    @_without_autograph
    def dequeue(self, name: str | None = None) -> Any:
        """Look up the oldest batch in the queue.

        Args:
            name: Has no effect.
        Returns:
            Each feature's activations, nested as `feature_config` is. Watch them with a `tf.GradientTape`.
        Raises:
            InvalidArgumentError: The queue is empty.
        Example:
            >>> tables.enqueue({"item": tf.constant([0, 2])}, training=False)
            >>> tables.dequeue()["item"].numpy().tolist()
            [[1.0, 1.0], [0.75, 0.75]]
        """
        pipeline, shapes = self._pipeline, {path: self._static_shape(path) for path in self._configs}

        def check(path: str, found: tuple[int, ...]) -> None:
            if (shape := shapes[path]) is not None and not _is_compatible(shape, found):
                raise InvalidArgumentError(
                    f"Feature {path!r} was traced with activations of shape {list(shape)}, but the oldest batch in "
                    f"the queue gives {list(found)}."
                )

        activations = host.call(lambda *_: pipeline.receive(check), list(shapes.values()), [])
        return tf.nest.pack_sequence_as(self._structure, activations)

    @_without_autograph
    def apply_gradients(self, gradients: Any, name: str | None = None) -> None:
        """Update the tables from the gradients of the activations that were dequeued last.

        Args:
            gradients: A gradient for each feature, nested as `feature_config` is. The rows of a feature whose gradient
                is None are left alone.
            name: Has no effect.
        Raises:
            InvalidArgumentError: No training batch is waiting, a shape does not match, or every gradient is None.
        Example:
            >>> tables.enqueue({"item": tf.constant([0])})
            >>> tables.apply_gradients(tf.nest.map_structure(tf.ones_like, tables.dequeue()))
        """
        given = {path: x for path, x in self._flatten("gradients", gradients).items() if x is not None}
        if not given:
            raise InvalidArgumentError("Every gradient is None. Call tape.watch(activations) before you use them.")
        if unused := [path for path in self._configs if path not in given]:
            warnings.warn(f"The features {unused} have a gradient of None, so their rows do not train.", stacklevel=1)
        # A schedule that gives a Python number would be frozen by tracing, so it is called on the host instead.
        traced = [None if tf.executing_eagerly() else schedule() for schedule in self._schedules]
        in_graph = {tag: rate for tag, rate in enumerate(traced) if tf.is_tensor(rate)}
        tensors = [tf.cast(tf.convert_to_tensor(x), tf.float32) for x in (*given.values(), *in_graph.values())]
        pipeline, schedules, rates = self._pipeline, self._schedules, self._engine.state.rates
        paths, tags = list(given), list(in_graph)

        def run(arrays: list[np.ndarray], _: None) -> None:
            known = dict(zip(tags, arrays[len(paths) :], strict=True))
            by_tag = [np.asarray(known[tag] if tag in known else rate()) for tag, rate in enumerate(schedules)]
            pipeline.send(dict(zip(paths, arrays, strict=False)), rates.resolve(by_tag))

        host.call(run, [], tensors)

    def load_tf_checkpoint(self, prefix: str | os.PathLike[str], *, object_path: str | None = None) -> None:
        """Overwrite every table and its slots from a checkpoint. Unlike `tf.train.Checkpoint`, this reads SparseCore's.

        Args:
            prefix, object_path: As for `er.Embedding.load_tf_checkpoint`.
        Example:
            >>> tables.load_tf_checkpoint(tf.train.Checkpoint(embedding=tables).save("run/ckpt"))
        """
        self._settled().load_tf_checkpoint(prefix, object_path=object_path)

    def _settled(self) -> engines.Embedding:
        if not tf.executing_eagerly():
            raise InvalidArgumentError("This would run once, while TensorFlow traces. Call it outside tf.function.")
        return self._embedding

    def _flatten(self, what: str, nest: Any) -> dict[str, Any]:
        try:
            tf.nest.assert_same_structure(self._structure, nest, check_types=False)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{what} must be nested as feature_config is. {error}") from None
        if (found := _by_path(nest)).keys() != self._configs.keys():
            raise InvalidArgumentError(f"{what} must have the features {list(self._configs)}, but has {list(found)}.")
        return found

    def _without_bag_axis(self, path: str, ids: Any) -> Any:
        """Drop a dense feature's last axis of 1 if `build` has asked for a TPU's shapes. Serving keeps it."""
        has_rank = isinstance(ids, tf.Tensor | np.ndarray) and ids.shape != tf.TensorShape(None)
        shape = tuple(ids.shape) if has_rank else ()
        if len(shape) < 2 or self._output_shapes[path] or self._configs[path].max_sequence_length:
            return ids
        if shape[-1] is None and self._has_tpu_shapes:
            raise InvalidArgumentError(
                f"Feature {path!r} has a last axis of unknown size, which is dropped only if it is 1. Give it a size."
            )
        if shape[-1] != 1:
            return ids
        if not self._has_tpu_shapes:
            warnings.warn(
                f"Feature {path!r} keeps its last axis of 1, as in TPUEmbeddingForServing. A TPU drops it: for that, "
                "call build(per_replica_batch_size=...) first, or give the feature an output_shape.",
                stacklevel=1,
            )
        return ids[..., 0] if self._has_tpu_shapes else ids

    def _static_shape(self, path: str) -> tuple[int | None, ...] | None:
        """Return what a trace can know of the shape of a feature's activations, or None for nothing."""
        if tf.executing_eagerly():
            return None
        graph, shapes = self._enqueued
        config = self._configs[path]
        length = [config.max_sequence_length] if config.max_sequence_length else []
        shape = self._output_shapes[path] or shapes.get(path, (None, *length))
        if shape is not None and graph() is not tf.compat.v1.get_default_graph() and not self._output_shapes[path]:
            shape = (None, *(size if [size] == length else None for size in shape[1:]))  # other batches may differ
        return None if shape is None else (*shape, config.table.dim)

    def _saved_tables(self) -> dict[str, Any]:
        """Copy the tables into variables. They are reused, since TensorFlow reuses traces between SavedModels."""
        with tf.init_scope():
            for name in (table.name for table in self._tables):
                if name in self._copies:
                    self._copies[name].assign(self._arrays[name].numpy())
                else:  # not by tf.Variable, which a function that is being traced forbids
                    self._copies[name] = ResourceVariable(self._arrays[name].numpy(), name="table")
        return dict(self._copies)

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        return self._saved_tables() if save_type == "savedmodel" else dict(self._arrays)

    def _checkpoint_adapter(self, path: str) -> None:
        """Look at a checkpoint before anything is restored from it."""
        self._restored.clear()
        if stacked := tf_checkpoints.sparse_core_tables(path) & self._arrays.keys():
            raise InvalidArgumentError(
                f"The checkpoint holds the tables {sorted(stacked)} in SparseCore's layout. Leave this object out of "
                "tf.train.Checkpoint to restore it, and call its load_tf_checkpoint(prefix)."
            )

    def _restore_slots(self, table: str) -> None:
        """Start a table's slots afresh from its new rows, in case the checkpoint has none."""
        if table not in self._restored and self._engine.state.tables[table].config.optimizer:
            self._engine.state.restart(table)


def _by_path(nest: Any) -> dict[str, Any]:
    paths = ("/".join(map(str, path)) or "feature" for path in tf.__internal__.nest.yield_flat_paths(nest))
    return dict(zip(paths, tf.nest.flatten(nest), strict=True))


def _fixed(shape: Any) -> tuple[int, ...] | None:
    if shape.rank and not shape.is_fully_defined():
        raise InvalidArgumentError(f"An output_shape must give every size, but one is {shape}.")
    return tuple(shape) if shape.rank else None


def _is_compatible(shape: tuple[int | None, ...], found: tuple[int, ...]) -> bool:
    return len(shape) == len(found) and all(size in (None, other) for size, other in zip(shape, found, strict=True))
