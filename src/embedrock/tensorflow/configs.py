"""Translates TensorFlow's own table and optimizer objects."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

import tensorflow as tf

from embedrock import optimizers
from embedrock.backends.protocol import Combiner
from embedrock.embedding.config import QuantizationConfig, TableConfig
from embedrock.embedding.initializers import Constant
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate

api = tf.tpu.experimental.embedding
_OPTIMIZERS = {getattr(api, n): getattr(optimizers, n) for n in ("SGD", "Adagrad", "AdagradMomentum", "Adam", "FTRL")}


def table_config(table: Any, default_optimizer: Any, schedules: list[Callable[[], Any]]) -> TableConfig:
    """Describe a table, whose rows start as zeros. A learning rate that is a callable joins `schedules`."""
    try:
        if table.combiner not in get_args(Combiner) or getattr(table, "dtype", tf.float32) != tf.float32:
            raise InvalidArgumentError('it must be float32, with the combiner "sum", "mean" or "sqrtn".')
        given, levels = table.optimizer or default_optimizer, table.quantization_config
        optimizer = given and _optimizer(given, schedules)
        quantization = levels and QuantizationConfig(**vars(levels))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Table {table.name!r}: {error}") from None
    return TableConfig(
        table.name,
        vocabulary_size=table.vocabulary_size,
        dim=table.dim,
        combiner=table.combiner,
        optimizer=optimizer,
        initializer=Constant(),
        quantization_config=quantization,
    )


def _optimizer(given: Any, schedules: list[Callable[[], Any]]) -> optimizers.Optimizer:
    if (kind := _OPTIMIZERS.get(type(given))) is None:
        names = ", ".join(kind.__name__ for kind in _OPTIMIZERS)
        raise InvalidArgumentError(
            f"its optimizer must be one of {api.__name__}'s {names}, not {type(given).__name__}."
        )
    if given.slot_variable_creation_fn is not None:
        raise InvalidArgumentError("its slots are not TensorFlow variables, so it takes no slot_variable_creation_fn.")
    options = {field.name: vars(given).get(field.name) for field in dataclasses.fields(kind)}
    if (limits := (given.clip_gradient_min, given.clip_gradient_max)) != (None, None):
        options["clipvalue"] = limits
    if callable(rate := given.learning_rate):
        if rate not in schedules:
            schedules.append(rate)
        options["learning_rate"] = DynamicLearningRate(tag=schedules.index(rate))
    return kind(**{name: value for name, value in options.items() if value is not None})  # type: ignore[no-any-return]
