"""Which engine the TPU embedding ops work on: that of `as_default`, or else the one that was configured last."""

from embedrock import tpu_config
from embedrock.embedding.config import TableConfig
from embedrock.embedding.engine import Embedding, default_engine
from embedrock.errors import InvalidArgumentError
from embedrock.raw_ops.checks import raw_op, refuse_tracing

__all__ = ["ConfigureTPUEmbedding", "IsTPUEmbeddingInitialized"]

_configured: Embedding | None = None


@raw_op
def ConfigureTPUEmbedding(config: tpu_config.Source) -> Embedding:
    """Build a new engine for the other ops to use, in every thread, and return it.

    Inside `engine.as_default()` they use that engine anyway, so there this only checks that `config` is its own.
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
    """Whether there is an engine in force and, if `config` is given, whether it was built from that."""
    refuse_tracing()
    engine, given = default_engine.get() or _configured, _read_unless_empty(config)
    return engine is not None and (given is None or (engine._tpu_config and engine._tpu_config.text) == given.text)


def engine_in_force(config: tpu_config.Source = "") -> Embedding:
    """`config`, unless it is empty, must be the engine's."""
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


def tables_by_id(engine: Embedding) -> list[TableConfig]:
    """A configuration numbers its own tables. Without one, ids follow first use among the features."""
    names = [table.name for table in engine._tpu_config.tables] if engine._tpu_config else list(engine._tables)
    return [engine._tables[name].config for name in names]


def _read_unless_empty(config: tpu_config.Source) -> tpu_config.Configuration | None:
    return None if isinstance(config, str | bytes) and not config else tpu_config.read(config)


def _check_config(engine: Embedding, given: tpu_config.Configuration) -> None:
    if engine._tpu_config is None:
        raise InvalidArgumentError(
            "config differs from the one in force, whose engine was built from TableConfigs. Leave config empty."
        )
    if given.text != engine._tpu_config.text:
        changed = [table.name for table in given.tables if table not in engine._tpu_config.tables]
        where = f", first in table {changed[0]!r}" if changed else ""
        raise InvalidArgumentError(f"config differs from the one in force{where}. An empty config means that one.")
