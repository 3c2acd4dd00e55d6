"""`er.Embedding`, the public face of an engine. It checks its arguments, and leaves the work to an `Engine`."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from embedrock import arguments
from embedrock.backends.devices import DeviceArray
from embedrock.backends.protocol import Combiner
from embedrock.embedding.batch import Activations, AnyBatch, ArrayLike
from embedrock.embedding.config import FeatureConfig, Strategy, shard_rows
from embedrock.embedding.formats import pickles
from embedrock.embedding.inputs import read_out
from embedrock.embedding.keys import KEYS, check_none_lost
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec, Snapshot
from embedrock.embedding.step.interface import Engine
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call, all_or_none, gather
from embedrock.optimizers import Optimizer

if TYPE_CHECKING:
    from embedrock import tpu_config

default_engine: contextvars.ContextVar[Embedding | None] = contextvars.ContextVar("default_engine", default=None)


class Embedding:
    """Holds embedding tables, looks up batches of ids in them, and trains them.

    An engine is safe to call from several threads, survives `fork`, and can be pickled and copied.

    Args:
        features: An `er.FeatureConfig` for each feature, by name. Their order is that of the activations' columns.
        seed: Decides the first values of the tables, and the rounding of 16-bit ones.
        device: "cpu", "cuda", or "reference" for the plain NumPy implementation.
        directory: A folder. The tables then live in a file there, and may be larger than the memory. That file is
            deleted with the engine: only checkpoints last.
    Raises:
        InvalidArgumentError: The features are malformed, or the tables do not fit in memory or on the disk.
    Example:
        >>> sgd, ones = er.optimizers.SGD(learning_rate=0.5), er.initializers.Constant(1)
        >>> items = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=sgd, initializer=ones)
        >>> engine = er.Embedding({"item": er.FeatureConfig(items, invalid_ids="drop")})
        >>> engine
        <Embedding of 1 features and 1 tables on cpu>
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        *,
        seed: int = 0,
        device: str = "cpu",
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        given: Any = features  # `embedding_of` passes an engine that is built already
        self._engine = given if isinstance(given, Engine) else Site(device, directory).create(EngineSpec(given, seed))

    @property
    def features(self) -> Mapping[str, FeatureConfig]:
        """The features by name, in the order of their columns.

        Example:
            >>> engine.features["item"].table.name
            'items'
        """
        return MappingProxyType(self._engine.features)

    @property
    def device(self) -> str:
        """The name of the back end that holds the tables.

        Example:
            >>> engine.device
            'cpu'
        """
        return self._engine.state.device

    @property
    def num_learning_rate_tags(self) -> int:
        """The number of `learning_rates` that each update takes: one for each `DynamicLearningRate` tag.

        Example:
            >>> engine.num_learning_rate_tags
            0
        """
        return self._engine.state.rates.tag_count

    @property
    def dropped_ids(self) -> dict[str, int]:
        """For each feature whose `invalid_ids` is "drop" or "zero", how many invalid ids its lookups have left out.

        Example:
            >>> _ = engine.lookup({"item": [0, -1, 9]})
            >>> engine.dropped_ids
            {'item': 2}
        """
        return self._engine.state.dropped_ids

    @property
    def key_counts(self) -> dict[str, dict[str, int]]:
        """For each table with `DynamicKeys`, how many keys are "held" now, and were "admitted" and "evicted" so far.

        Example:
            >>> users = er.TableConfig("users", vocabulary_size=100, dim=4, keys=er.DynamicKeys())
            >>> er.Embedding({"user": er.FeatureConfig(users)}).key_counts
            {'users': {'held': 0, 'admitted': 0, 'evicted': 0}}
        """
        return self._engine.state.key_counts

    def lookup(self, batch: AnyBatch, *, out: ArrayLike | None = None) -> Activations:
        """Combine the rows of each bag into one vector.

        Args:
            batch: An `er.Batch`, or a dict from feature names to an `er.Ragged` or to a vector with one id for each
                example. It may hold any of the features.
            out: A float32 `[batch, sum of dims]` matrix to write into. By default the result is a new array.
        Returns:
            The `er.Activations`. They are NumPy arrays, or tensors on the GPU if the ids or `out` are there.
        Raises:
            InvalidArgumentError: The batch is malformed, or an id is out of range.
        Example:
            >>> engine.lookup({"item": er.Ragged([0, 3], [0, 2, 2])})["item"].tolist()
            [[1.0, 1.0], [0.0, 0.0]]
        """
        engine = self._engine
        try:
            inputs, arrangement, _ = prepared = engine.prepare(batch)
            if out is not None:
                out = read_out(out, (inputs.size, arrangement.width), batch, inputs)
        except Exception as error:
            engine.abort(Call.LOOKUP, error)
        if type(array := engine.lookup(prepared, out)) is DeviceArray:
            array = np.asarray(array) if inputs.from_host and out is None else array.tensor
        return Activations(array, arrangement.spans)

    def apply_gradients(
        self,
        batch: AnyBatch,
        gradients: Mapping[str, ArrayLike] | ArrayLike,
        *,
        learning_rates: Sequence[float] | None = None,
        skip_nonfinite: bool = False,
    ) -> bool:
        """Take one training step: sum each row's gradient over all features, and apply its table's optimizer once.

        Args:
            batch: The batch that was looked up.
            gradients: The float32 gradients of its activations: a dict by feature, or one matrix shaped like `array`.
            learning_rates: A rate for each `DynamicLearningRate` tag.
            skip_nonfinite: Whether a NaN or an infinity in the gradients or the batch's weights skips the whole step.
        Returns:
            Whether the step was applied.
        Raises:
            InvalidArgumentError: The batch, a gradient or the rates are malformed, an id is out of range, or every
                table of the batch is frozen. No table has changed.
        Example:
            >>> engine.apply_gradients({"item": [2]}, {"item": np.float32([[1, -1]])})
            True
            >>> engine.lookup({"item": [2]})["item"].tolist()
            [[0.5, 1.5]]
        """
        engine = self._engine
        try:
            rates, skip = engine.state.rates.resolve(learning_rates), arguments.flag("skip_nonfinite", skip_nonfinite)
            prepared = engine.prepare(batch)
        except Exception as error:
            engine.abort(Call.UPDATE, error)
        return engine.update([(prepared, gradients, 1.0)], rates, skip_nonfinite=skip)

    def never_wait(self) -> None:
        """On a GPU, make `lookup` and `apply_gradients` return without waiting for their check of the batch.

        The lookup of a bad batch then gives zeros, its update changes no table, and a later call raises the error. A
        step of fixed shapes can be captured in a CUDA graph. This lasts as long as the engine, but is not saved or
        copied with it. On other devices it changes nothing.

        Example:
            >>> engine.never_wait()
            >>> engine.apply_gradients({"item": [2]}, {"item": np.float32([[1, -1]])})
            True
        """
        self._engine.never_wait()

    def synchronize(self) -> None:
        """After `never_wait`, wait for all steps so far, replayed ones included, and raise if a batch was bad.

        Raises:
            InvalidArgumentError: A batch had a bad id or offset, and no call has said so yet.
        Example:
            >>> engine.never_wait()
            >>> _ = engine.lookup({"item": [2]})
            >>> engine.synchronize()
        """
        self._engine.raise_late_faults(wait=True)

    def retrieve(
        self, table: str, *, num_shards: int = 1, shard_id: int = 0, sharding_strategy: Strategy = "div"
    ) -> dict[str, np.ndarray]:
        """Copy a table, or one shard of it, with its optimizer's slots.

        Args:
            table: The table's name.
            num_shards, shard_id: Into how many shards the rows are cut, and which to copy. By default, all rows.
            sharding_strategy: "div" gives a shard consecutive rows, and "mod" every `num_shards`-th row.
        Returns:
            Float32 arrays by name: "parameters", of shape `[rows, dim]`, and each slot. With `DynamicKeys` there is a
            row for each key that is held, and "keys" lists those.
        Raises:
            InvalidArgumentError: There is no such table or shard.
        Example:
            >>> engine.retrieve("items", num_shards=2, shard_id=1)["parameters"].shape
            (2, 2)
        """
        return self._engine.state.retrieve(table, self._shard(table, num_shards, shard_id, sharding_strategy))

    def load(
        self,
        table: str,
        state: Mapping[str, ArrayLike],
        *,
        num_shards: int = 1,
        shard_id: int = 0,
        sharding_strategy: Strategy = "div",
    ) -> None:
        """Overwrite a table, or one shard of it, with the given values.

        Args:
            table: The table's name.
            state: Arrays by name, as `retrieve` returns them. If only "parameters" is given, the optimizer's slots are
                reset, so that training continues from those values.
            num_shards, shard_id, sharding_strategy: Which rows `state` holds, as for `retrieve`. By default, all.
        Raises:
            InvalidArgumentError: A name, dtype or shape does not match the table. The table is then unchanged.
        Example:
            >>> engine.load("items", {"parameters": np.zeros((4, 2), np.float32)})
            >>> engine.lookup({"item": [3]})["item"].tolist()
            [[0.0, 0.0]]
        """
        own, exchange = self._engine.state, self._engine.exchange
        with all_or_none(exchange):
            checked = own.checked(table, state, self._shard(table, num_shards, shard_id, sharding_strategy))
        if own.tables[table].is_split:
            check_none_lost(table, state[KEYS], checked.keys[KEYS], exchange)
        with own.lock:
            own.load(Snapshot([checked]))
            own.catch_up(table, max(gather(exchange, own.step_count(table))))  # each rank has seen only its own slots

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint with the configuration and the whole state of one step.

        It replaces any checkpoint in the folder atomically, so a crash leaves the old one or the new one.

        Args:
            path: The folder, which is created if it is missing.
        Raises:
            InvalidArgumentError: A custom optimizer has a field that cannot be stored, or the folder holds a model.
            OSError: The files cannot be written.
        Example:
            >>> engine.save("checkpoint")
        """
        from embedrock.embedding.formats import checkpoints

        with checkpoints.writing(self._engine, path):
            pass

    def export(self, path: str | os.PathLike[str], *, dtype: str | None = None) -> None:
        """Write a checkpoint for serving, in which the tables are frozen and have no slots.

        Args:
            path: The folder, which is created if it is missing.
            dtype: "float32", "float16", "bfloat16", or row-wise quantized "int8" or "int4". By default each table
                keeps its own.
        Raises:
            InvalidArgumentError: A weight does not fit `dtype`, or the folder holds a checkpoint that can be trained.
            OSError: The files cannot be written.
        Example:
            >>> engine.export("serving", dtype="float16")
            >>> er.Embedding.restore("serving", read_only=True).lookup({"item": [0]})["item"].tolist()
            [[1.0, 1.0]]
        """
        from embedrock.embedding.formats import checkpoints

        with checkpoints.writing(self._engine, path, export=True, dtype=dtype):
            pass

    @staticmethod
    def restore(
        path: str | os.PathLike[str],
        *,
        optimizers: Sequence[type[Optimizer]] = (),
        device: str = "cpu",
        read_only: bool = False,
        directory: str | os.PathLike[str] | None = None,
    ) -> Embedding:
        """Build an engine from a checkpoint that `save` or `export` wrote, on any number of ranks.

        Args:
            path: The checkpoint's folder.
            optimizers: The classes of your own that it uses. A checkpoint never imports code.
            device, directory: As for a new engine.
            read_only: Whether lookups read the rows straight from the checkpoint's files, quantized or not. The
                tables then cannot change.
        Returns:
            The engine, which continues exactly where the saved one stood.
        Raises:
            InvalidArgumentError: The checkpoint is missing, damaged or from a newer release, or needs a class that is
                not in `optimizers`.
        Example:
            >>> engine.save("checkpoint")
            >>> er.Embedding.restore("checkpoint").features == engine.features
            True
        """
        from embedrock.embedding.formats import checkpoints

        read_only = arguments.flag("read_only", read_only)
        return embedding_of(checkpoints.restore(path, Site(device, directory), optimizers, read_only))

    @staticmethod
    def from_tpu_config(
        config: tpu_config.Source,
        *,
        combiners: Mapping[str, Combiner] | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> Embedding:
        """Build an engine from TensorFlow's `TPUEmbeddingConfiguration`.

        Args:
            config: The message, binary or text, as a path or as bytes.
            combiners: Combiners by table name, since the message holds none. The default is "mean".
            seed, device: As for a new engine.
        Returns:
            The engine, with the configuration's tables, features and optimizers.
        Raises:
            InvalidArgumentError: The message is malformed, or asks for something that is not supported.
        Example:
            >>> config = b'''
            ...     table_descriptor { name: "words" vocabulary_size: 50 dimension: 8
            ...         optimization_parameters { stochastic_gradient_descent {} learning_rate { constant: 0.1 } } }
            ...     feature_descriptor { name: "word" table_id: 0 input_shape: 32 }
            ...     mode: TRAINING num_hosts: 1 num_tensor_cores: 1'''
            >>> er.Embedding.from_tpu_config(config).features["word"].table.dim
            8
        """
        from embedrock.embedding.formats import tpu

        return embedding_of(Site(device).create(tpu.read_spec(config, combiners, seed)))

    def load_tf_checkpoint(self, prefix: str | os.PathLike[str], *, object_path: str | None = None) -> None:
        """Overwrite every table and its slots from the `TPUEmbedding` in a TensorFlow 2 checkpoint.

        Args:
            prefix: The checkpoint's prefix, such as "run/ckpt-1".
            object_path: Which `TPUEmbedding` to read, if the checkpoint has several, such as "model/embedding".
        Raises:
            InvalidArgumentError: The checkpoint is missing or damaged, or its tables do not match. Nothing has changed.
            ImportError: TensorFlow is not installed.
        Example:
            >>> import tensorflow as tf
            >>> variables = tf.train.Checkpoint(items=tf.Variable([[1.0, 2.0]]))  # named as a TPUEmbedding names them
            >>> prefix = tf.train.Checkpoint(embedding=variables).save("run/ckpt")
            >>> engine = er.Embedding({"item": er.FeatureConfig(er.TableConfig("items", vocabulary_size=1, dim=2))})
            >>> engine.load_tf_checkpoint(prefix)
            >>> engine.retrieve("items")["parameters"].tolist()
            [[1.0, 2.0]]
        """
        from embedrock.embedding.formats import tf_checkpoints

        tf_checkpoints.load(self._engine.state, prefix, object_path=object_path)

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Make the TPU embedding ops of `er.raw_ops` work on this engine, inside a `with` block.

        Yields:
            This engine.
        Example:
            >>> with engine.as_default():
            ...     er.raw_ops.IsTPUEmbeddingInitialized()
            True
        """
        token = default_engine.set(self)
        try:
            yield self
        finally:
            default_engine.reset(token)

    def _shard(self, table: str, num_shards: int, shard_id: int, strategy: Strategy) -> range | None:
        """Return the rows of a shard, or None if it is the only one."""
        config = self._engine.state.table(table).config
        rows = shard_rows(config.vocabulary_size, num_shards, shard_id, strategy)
        if config.keys is not None and num_shards > 1:
            raise InvalidArgumentError(
                f"Table {table!r} has DynamicKeys, whose rows have no fixed numbers, so num_shards must be 1."
            )
        return rows if num_shards > 1 else None

    def __repr__(self) -> str:
        tables = self._engine.state.tables
        return f"<Embedding of {len(self.features)} features and {len(tables)} tables on {self.device}>"

    def __getstate__(self) -> dict[str, Any]:
        return pickles.write(self._engine)

    def __setstate__(self, values: dict[str, Any]) -> None:
        self._engine = pickles.read(values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # its state is a copy already, which deepcopy would copy again


def embedding_of(engine: Engine) -> Embedding:
    """Give an engine, local or sharded, the public interface. If it is sharded, all ranks must make the same calls."""
    return Embedding(engine)  # type: ignore[arg-type]


def engine_of(embedding: Embedding) -> Engine:
    return embedding._engine  # noqa: SLF001
