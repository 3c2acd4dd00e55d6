"""Calls the host from TensorFlow, in program order. The Keras layer uses this too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from embedrock.errors import InvalidArgumentError


def call(function: Callable[[list[np.ndarray], None], Any], shapes: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """Return `function(arrays, None)`, a list of float32 arrays of these shapes, which nothing will write again."""
    _check_context()
    if tf.executing_eagerly():
        return [tf.convert_to_tensor(x) for x in function(list(map(np.asarray, tensors)), None) or ()]

    def run(*arrays: Any) -> Any:
        return function(list(map(np.asarray, arrays)), None) or []

    results = op(run, tensors, [tf.float32] * len(shapes))
    results = tf.nest.flatten(results) if shapes else []
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return list(results)


def op(function: Callable[..., Any], tensors: Sequence[Any], dtypes: Any) -> Any:
    """Add a `tf.numpy_function` that no SavedModel will hold."""
    return tf.numpy_function(lambda _, *arrays: function(*arrays), [_unsaveable(), *tensors], dtypes, stateful=True)


def _check_context() -> None:
    if is_saving():
        raise InvalidArgumentError(
            "A SavedModel cannot hold a lookup in these tables: it would only point at this process. Serve with "
            "serving_embedding_lookup over `embedding_tables`, or restore a checkpoint into TPUEmbeddingForServing."
        )
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        raise InvalidArgumentError(
            "XLA cannot call the tables. Leave jit_compile=True off this function, and set it on one for the rest."
        )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise InvalidArgumentError("The tables are one replica, and cannot run under a strategy that has several.")


def is_saving() -> bool:
    return bool(save_context.in_save_context())


@functools.cache
def _unsaveable() -> Any:
    """A variable that no object tracks. TensorFlow refuses to save a function that reads it, however it was traced."""
    with tf.init_scope():
        return tf.Variable(0, trainable=False, name="a_SavedModel_cannot_hold_a_lookup_in_Embedrock_tables")


def differentiable(forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """Return `forward(inputs)`. `backward(inputs, gradients)` gives a gradient or None for each input."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*inputs: Any) -> Any:
        def gradient(*gradients: Any) -> list[Any]:
            found = backward(inputs, [x if x is None else tf.convert_to_tensor(x) for x in gradients])
            return [x if x is None else tf.cast(x, own.dtype) for x, own in zip(found, inputs, strict=True)]

        return forward(inputs), gradient

    return list(tf.nest.flatten(function(*map(tf.convert_to_tensor, inputs))))
