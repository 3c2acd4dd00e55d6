"""Shows the arrays of some tables to `tf.train.Checkpoint` as if they were variables."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from embedrock.binding.tables import Piece
from embedrock.tensorflow import host

_VALUE = "VARIABLE_VALUE"


class TableArray(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """Stands for a variable. Each read is an op that copies the array as it is then."""

    def __init__(self, piece: Piece, after_restoring: Callable[[], None] | None = None) -> None:
        self._after_restoring = after_restoring
        self._piece, self.shape, self.dtype = piece, tf.TensorShape(piece.memory.shape), tf.as_dtype(piece.dtype)

    def numpy(self) -> np.ndarray:
        return self._piece.read()

    def read_value(self) -> Any:
        return tf.ensure_shape(host.op(self._piece.read, [], self.dtype), self.shape)

    def assign(self, value: Any) -> Any:
        return host.op(self._write, [tf.cast(value, self.dtype)], [])

    def _write(self, value: np.ndarray) -> list[Any]:
        self._piece.write(value)
        return []

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return tf.convert_to_tensor(self.read_value(), dtype)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {_VALUE: self.read_value()}

    def _restore_from_tensors(self, restored: dict[str, Any]) -> Any:
        def restore(value: np.ndarray) -> list[Any]:
            self._piece.write(value)
            if self._after_restoring:
                self._after_restoring()
            return []

        return tf.numpy_function(restore, [restored[_VALUE]], [], stateful=True)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """Take the copy that an asynchronous checkpoint writes."""
        if self in object_map:
            object_map[self].assign(self.read_value())
        else:
            object_map[self] = tf.Variable(self.read_value(), trainable=False)
