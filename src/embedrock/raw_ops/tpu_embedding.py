"""Finds the engine that the TPU embedding ops work on: that of `as_default`, or else the one configured last."""

from embedrock import tpu_config
from embedrock.embedding.config import TableConfig
from embedrock.embedding.engine import Embedding, default_engine, engine_of
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import raw_op, refuse_tracing

__all__ = ["ConfigureTPUEmbedding", "IsTPUEmbeddingInitialized"]

_configured: Embedding | None = None


@raw_op
def ConfigureTPUEmbedding(config: tpu_config.Source) -> Embedding:
    """Build the engine that the other TPU embedding ops use, in every thread.

    Inside `engine.as_default()` they use that engine anyway, so there this only checks that `config` is its own.

    Args:
        config: A `TPUEmbeddingConfiguration`, binary or text, as a path or as bytes.
    Returns:
        The `er.Embedding`.
    Raises:
        InvalidArgumentError: The message is malformed, or differs from that of the default engine.
    Example:
        >>> er.raw_ops.ConfigureTPUEmbedding(b'''
        ...     table_descriptor { name: "words" vocabulary_size: 50 dimension: 8
        ...         optimization_parameters { stochastic_gradient_descent {} learning_rate { constant: 0.1 } } }
        ...     feature_descriptor { name: "word" table_id: 0 input_shape: 32 }
        ...     mode: TRAINING num_hosts: 1 num_tensor_cores: 1''')
        <Embedding of 1 features and 1 tables on cpu>
    """
    global _configured
    refuse_tracing()
    if (engine := default_engine.get()) is None:
        engine = _configured = Embedding.from_tpu_config(config)
    else:
        _check_config(engine, tpu_config.read(config))
    return engine


@raw_op
def IsTPUEmbeddingInitialized(config: tpu_config.Source = "") -> bool:
    """Tell whether the TPU embedding ops have an engine to work on.

    Args:
        config: Unless empty, a configuration that the engine must have been built from.
    Returns:
        Whether there is such an engine.
    Example:
        >>> er.raw_ops.IsTPUEmbeddingInitialized()
        False
    """
    refuse_tracing()
    engine, given = default_engine.get() or _configured, _read_unless_empty(config)
    own = engine and config_of(engine)
    return engine is not None and (given is None or (own and own.text) == given.text)


def engine_in_force(config: tpu_config.Source = "") -> Embedding:
    """Return the engine that the ops work on. `config`, unless it is empty, must be the one that it was built from."""
    refuse_tracing()
    engine, given = default_engine.get() or _configured, _read_unless_empty(config)
    if engine is None:
        raise InvalidArgumentError(
            "No TPU embedding configuration is in force. "
            "Call it inside `with engine.as_default():`, or after ConfigureTPUEmbedding."
        )
    if given is not None:
        _check_config(engine, given)
    return engine


def config_of(engine: Embedding) -> tpu_config.Configuration | None:
    return engine_of(engine).state.spec.tpu_config


def tables_by_id(engine: Embedding) -> list[TableConfig]:
    """List the tables in the configuration's order or, without one, in the order in which the features use them."""
    tables, config = engine_of(engine).state.tables, config_of(engine)
    return [tables[name].config for name in ([table.name for table in config.tables] if config else tables)]


def _read_unless_empty(config: tpu_config.Source) -> tpu_config.Configuration | None:
    return None if isinstance(config, str | bytes) and not config else tpu_config.read(config)


def _check_config(engine: Embedding, given: tpu_config.Configuration) -> None:
    if (own := config_of(engine)) is None:
        raise InvalidArgumentError(
            "config differs from the one in force, whose engine was built from TableConfigs. Leave config empty."
        )
    if given.text != own.text:
        changed = [table.name for table in given.tables if table not in own.tables]
        where = f", first in table {changed[0]!r}" if changed else ""
        raise InvalidArgumentError(f"config differs from the one in force{where}. An empty config means that one.")
