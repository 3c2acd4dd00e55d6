"""`Embedding`, the Keras layer."""

import json
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from embedrock import lazy
from embedrock.binding.callbacks import CallbackRecorder, Form, Training, look_up, with_arrays
from embedrock.binding.tables import HostTables, Piece, pieces_of
from embedrock.embedding import engine as engines
from embedrock.embedding.batch import Ragged
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.formats import flat, values
from embedrock.errors import InvalidArgumentError
from embedrock.keras.handle import Handle, Tickets
from embedrock.optimizers import Optimizer

_BACKEND = keras.backend.backend()
_HOSTS = {"tensorflow": "tensorflow.host", "jax": "jax.host", "torch": "keras.on_torch"}
if _BACKEND not in _HOSTS:
    raise ImportError(f"embedrock.keras needs one of Keras' back ends {list(_HOSTS)}, not {_BACKEND!r}.")
_host = lazy.module(f"embedrock.{_HOSTS[_BACKEND]}")


@keras.saving.register_keras_serializable("embedrock")
class Embedding(keras.layers.Layer, HostTables):  # type: ignore[misc]
    """Embedding tables as a Keras layer. A dict of ids gives a dict of activations.

    Each time the model's optimizer steps, the tables take one fused step with their own optimizers. A table whose
    learning rate is `er.DynamicLearningRate(tag=0)` takes that of the model's optimizer.

    Args:
        features: An `er.FeatureConfig` for each feature, by name.
        seed: Decides the first values of the tables.
        **kwargs: What every layer takes, such as `name` and `trainable`.
    Raises:
        InvalidArgumentError: The features are malformed, or the tables do not fit in memory.
    Example:
        >>> items = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=er.optimizers.Adagrad())
        >>> tables = embedrock.keras.Embedding({"item": er.FeatureConfig(items)})
        >>> inputs = {"item": keras.Input((), dtype="int32")}
        >>> model = keras.Model(inputs, keras.layers.Dense(1)(tables(inputs)["item"]))
        >>> model.compile("adam", "mse")
        >>> history = model.fit({"item": np.array([0, 2])}, np.ones(2), verbose=0)
    """

    def __init__(self, features: Mapping[str, FeatureConfig], *, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = _BACKEND == "jax"
        self._allow_non_tensor_positional_args = True  # such as an er.Ragged
        self._convert_input_args = False  # converting would cut NumPy's int64 to 32 bits
        self._recorder = recorder = CallbackRecorder(engines.engine_of(engines.Embedding(features, seed=seed)))
        state, self._tickets = recorder.engine.state, Tickets(recorder)
        if _BACKEND == "jax":
            _host.check_keys(features)
        elif recorder.engine.keyed and keras.config.x64_mode() == "off":
            raise InvalidArgumentError(
                'Keras would cut raw keys to 32 bits. Call keras.config.set_x64_mode("explicit_x64") first.'
            )
        if state.rates.tag_count > 1:
            raise InvalidArgumentError(
                "Only DynamicLearningRate(tag=0) has a rate here: that of the model's optimizer."
            )
        self.handle: Any = None
        if recorder.trainable:
            with keras.name_scope(self.name):
                self.handle = Handle(_host, self._tickets, takes_rate=state.rates.tag_count == 1)
            self.handle.trainable = self.trainable
        if _BACKEND == "tensorflow":  # for tf.train.Checkpoint
            arrays = lazy.module("embedrock.tensorflow.variables")
            for piece in pieces_of(state):
                self._track_trackable(arrays.TableArray(piece), f"{piece.table}/{piece.name}")
        self.built = True

    def call(self, inputs: Any) -> dict[str, Any]:
        """Combine the rows of each bag into one vector.

        Args:
            inputs: A dict from feature names to integer ids of shape `[batch]` or, for bags of one length,
                `[batch, length]`. Bags may also be an `er.Ragged`, or on TensorFlow a ragged or sparse tensor.
        Returns:
            Each feature's activations, in the layer's compute dtype.
        Raises:
            InvalidArgumentError: The batch is malformed, or an id is out of range.
        Example:
            >>> tuple(tables({"item": np.array([[0, 1], [2, 3]])})["item"].shape)
            (2, 2)
        """
        trains = self.trainable and self.handle is not None and self.handle.trainable
        training = Training(self.handle.value, self._tickets.check, self._tickets.keep) if trains else None
        form, arrays = self._read(inputs)
        if any(isinstance(x, keras.KerasTensor) for x in arrays):
            raise InvalidArgumentError("A functional model cannot see into an er.Ragged. Build it in a layer's call().")
        found = look_up(_host, self._recorder, form, arrays, training)
        return {name: keras.ops.cast(x, self.compute_dtype) for name, x in found.items()}

    def compute_output_spec(self, inputs: Any) -> dict[str, Any]:
        form, _ = self._read(inputs)
        return {name: keras.KerasTensor(shape, self.compute_dtype) for name, shape in form.shapes.items()}

    def _read(self, inputs: Any) -> tuple[Form, list[Any]]:
        features = self._recorder.engine.features
        form, arrays = Form.of(with_arrays(inputs, _as_bags), features)
        for name, (ids, _, _) in form.split(arrays).items():
            keyed = not self._recorder.engine.keyed.isdisjoint(form.keys if name is None else [name])
            dtype = keras.backend.standardize_dtype(ids.dtype)
            if dtype not in (["int64"] if keyed else ["int32", "int64"]):
                wanted = "int64, since 32 bits would cut its keys" if keyed else "int32 or int64"
                raise InvalidArgumentError(
                    f"The ids of {name or 'the Batch'!r} must be {wanted}, but are {dtype}. Give keras.Input a dtype."
                )
        return form, arrays

    @property
    def weights(self) -> list[Any]:
        # `get_weights` and `set_weights` go by this list, and the optimizer and JAX's state by `variables`.
        return [*super().weights, *(_Weight(self, piece) for piece in pieces_of(self._recorder.engine.state))]

    def save_own_variables(self, store: Any) -> None:
        state = engines.engine_of(self._settled()).state
        for (table, name), array in flat.write(state).items():
            store[f"{state.tables[table].number}.{name}"] = array  # a table's name may not suit the file
        store["tables"] = np.frombuffer(json.dumps(list(state.tables)).encode(), np.uint8)
        store["next_ticket"] = np.array(self._tickets.next)

    def load_own_variables(self, store: Any) -> None:
        state, keys = engines.engine_of(self._settled()).state, list(store.keys())
        names = json.loads(np.asarray(store["tables"]).tobytes()) if "tables" in keys else []
        if set(names) != state.tables.keys():
            raise InvalidArgumentError(
                f"The file has the tables {names} for the layer {self.name!r}, which has {list(state.tables)}."
            )
        arrays = (key.split(".", 1) for key in keys if "." in key)
        flat.load(state, {f"{names[int(n)]}.{name}": store[f"{n}.{name}"] for n, name in arrays}, "", np.asarray)
        self._tickets.next = np.asarray(store["next_ticket"]).item()

    def get_config(self) -> dict[str, Any]:
        spec = self._recorder.engine.state.spec
        return super().get_config() | {"features": values.features_as_text(spec.features), "seed": spec.seed}  # type: ignore[no-any-return]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        known = keras.saving.get_custom_objects() | (_scoped_custom_objects() or {})
        optimizers = [x for x in known.values() if isinstance(x, type) and issubclass(x, Optimizer)]
        others = {name: value for name, value in config.items() if name != "features"}
        return cls(values.features_from_text(config["features"], optimizers), **others)

    def _settled(self) -> engines.Embedding:
        if _BACKEND == "jax":
            lazy.module("jax").effects_barrier()
        return engines.embedding_of(self._recorder.engine)


class _Weight:
    """Stands for one array of a table among a model's `weights`."""

    trainable, regularizer, constraint = False, None, None

    def __init__(self, layer: Embedding, piece: Piece) -> None:
        self._settle, self._piece = layer._settled, piece  # noqa: SLF001
        self.shape, self.dtype = piece.memory.shape, piece.dtype.name
        self.name = f"{piece.table}.{piece.name}"
        self.path = f"{layer.name}/{self.name}"

    def numpy(self) -> np.ndarray:
        self._settle()
        return self._piece.read()

    def assign(self, value: Any) -> None:
        self._settle()
        self._piece.write(keras.ops.convert_to_numpy(value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


def _as_bags(x: Any) -> Any:
    if hasattr(x, "dense_shape"):  # TensorFlow's SparseTensor
        tf = lazy.module("tensorflow")
        x = tf.sparse.reorder(x)
        x = tf.RaggedTensor.from_value_rowids(x.values, x.indices[:, 0], x.dense_shape[0]) if x.shape.rank == 2 else x
    if hasattr(x, "row_splits"):
        return Ragged(x.values, x.row_splits)
    return x if keras.ops.is_tensor(x) or isinstance(x, keras.KerasTensor) else np.asarray(x)


def _scoped_custom_objects() -> Any:
    """Return the `custom_objects` of the `load_model` that is running."""
    with keras.saving.custom_object_scope({}) as scope:
        return scope.backup
