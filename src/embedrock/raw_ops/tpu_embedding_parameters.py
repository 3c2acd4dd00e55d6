"""A Load and a Retrieve op for each of TensorFlow's TPU optimizers, from its slots, and a pair for all tables."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from embedrock import arguments, optimizers, tpu_config
from embedrock.embedding.config import TableConfig, shard_rows, tables_of
from embedrock.embedding.engine import Embedding, engine_of
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import Snapshot
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.raw_ops.checks import raw_op, sequence, text
from embedrock.raw_ops.tpu_embedding import config_of, engine_in_force, tables_by_id

# What the names of the ops call each optimizer.
_SPELLINGS: dict[type[Optimizer], str] = {
    optimizers.Adadelta: "Adadelta",
    optimizers.Adagrad: "Adagrad",
    optimizers.AdagradMomentum: "AdagradMomentum",
    optimizers.Adam: "ADAM",
    optimizers.CenteredRMSProp: "CenteredRMSProp",
    optimizers.FTRL: "FTRL",
    optimizers.FrequencyEstimator: "FrequencyEstimator",
    optimizers.MDLAdagradLight: "MDLAdagradLight",
    optimizers.Momentum: "Momentum",
    optimizers.ProximalAdagrad: "ProximalAdagrad",
    optimizers.ProximalYogi: "ProximalYogi",
    optimizers.RMSProp: "RMSProp",
    optimizers.SGD: "StochasticGradientDescent",
}

_LOAD = """Overwrite one shard of a table that {optimizer} trains, with its slots.

Args:
    {arrays}: Float32 arrays of shape `[rows of the shard, dim]`.
{attributes}
{shared}
    ...     er.raw_ops.Load{suffix}(*[np.ones((2, 1), np.float32)] * {count}, 2, 0, table_id=0)
"""
_RETRIEVE = """Copy out one shard of a table that {optimizer} trains, with its slots.

Args:
{attributes}
Returns:
    Float32 arrays of shape `[rows of the shard, dim]`, as a named tuple if there are several: {arrays}.
{shared}
    ...     shard = er.raw_ops.Retrieve{suffix}(2, 0, table_id=0)
"""
_ATTRIBUTES = """\
    num_shards, shard_id: Which shard. Rows are cut by the configuration's sharding strategy, or by "div" without one.
    table_id, table_name: The table. Give exactly one of them.
    config: Unless empty, the configuration that the engine must have been built from."""
_SHARED = """Raises:
    InvalidArgumentError: There is no such table or shard, the table has another optimizer, or an array does not fit.
Example:
    >>> table = er.TableConfig("items", vocabulary_size=4, dim=1, optimizer=er.optimizers.{optimizer}())
    >>> with er.Embedding({{"item": er.FeatureConfig(table)}}).as_default():"""


def _find_shard(
    optimizer: type[Optimizer],
    /,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: tpu_config.Source = "",
) -> tuple[Embedding, str, dict[str, Any]]:
    """Turn an op's attributes into the engine, the table's name, and the keywords of `load` and `retrieve`."""
    engine = engine_in_force(config)
    table = _find_table(engine, arguments.integer("table_id", table_id), table_name)
    if table.keys is not None:
        raise InvalidArgumentError(f"Table {table.name!r} has DynamicKeys: use engine.load and engine.retrieve.")
    if (actual := type(table.optimizer)) is not optimizer:  # exactly: ProximalAdagrad is a subclass of Adagrad
        found = "has no optimizer" if table.optimizer is None else f"uses the optimizer {actual.__name__}"
        instead = f"the {_SPELLINGS[actual]} ops" if actual in _SPELLINGS else "engine.load and engine.retrieve"
        raise InvalidArgumentError(f"Table {table.name!r} {found}, not {optimizer.__name__}. Use {instead}.")
    if table.optimizer and table.optimizer.prior_factor:
        raise InvalidArgumentError(f"Table {table.name!r} has a prior_factor: use engine.load and engine.retrieve.")
    strategy = _sharding_strategy(engine)
    if not shard_rows(table.vocabulary_size, num_shards, shard_id, strategy):
        raise InvalidArgumentError(
            f"Shard {shard_id} of {num_shards} has no rows, because table {table.name!r} has only "
            f"{table.vocabulary_size}. Use fewer shards."
        )
    return engine, table.name, {"num_shards": num_shards, "shard_id": shard_id, "sharding_strategy": strategy}


def _sharding_strategy(engine: Embedding) -> Literal["div", "mod"]:
    return config.sharding_strategy if (config := config_of(engine)) else "div"


def _find_table(engine: Embedding, table_id: int, table_name: str | bytes) -> TableConfig:
    arguments.instance("table_name", name := text(table_name), str, "a string")
    if (table_id >= 0) == bool(name):
        raise InvalidArgumentError(
            f"Give exactly one of table_id and table_name, but table_id is {table_id} and table_name is {name!r}."
        )
    if name:
        by_name = tables_of(engine.features)
        return by_name[arguments.choice("table_name", name, by_name)]
    tables = tables_by_id(engine)
    return tables[arguments.integer("table_id", table_id, below=len(tables))]


def _derive(optimizer: type[Optimizer]) -> list[Callable[..., Any]]:
    arrays, suffix = ["parameters", *optimizer().slots()], f"TPUEmbedding{_SPELLINGS[optimizer]}Parameters"
    result_type: Any = collections.namedtuple(f"Retrieve{suffix}Output", arrays)  # type: ignore[misc]
    globals()[result_type.__name__] = result_type  # where pickle looks for it

    def load(**given: Any) -> None:
        state = {array: given.pop(array) for array in arrays}
        engine, table, shard = _find_shard(optimizer, **given)
        engine.load(table, state, **shard)

    def retrieve(**given: Any) -> Any:
        engine, table, shard = _find_shard(optimizer, **given)
        state = engine.retrieve(table, **shard)
        return result_type(**state) if len(arrays) > 1 else state["parameters"]

    fields = {"optimizer": optimizer.__name__, "arrays": ", ".join(arrays), "count": len(arrays), "suffix": suffix}
    fields |= {"shared": _SHARED.format(**fields), "attributes": _ATTRIBUTES}
    return [
        _as_op(load, f"Load{suffix}", arrays, _LOAD.format(**fields)),
        _as_op(retrieve, f"Retrieve{suffix}", [], _RETRIEVE.format(**fields)),
    ]


def _as_op(body: Callable[..., Any], name: str, inputs: Sequence[str], docstring: str) -> Callable[..., Any]:
    """Wrap `body`, which takes keywords, in an op that has its own name, signature and docstring."""
    tensors = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in inputs]
    _, *attributes = inspect.signature(_find_shard).parameters.values()
    signature = inspect.Signature([*tensors, *(each.replace(annotation=each.empty) for each in attributes)])

    def op(*args: Any, **kwargs: Any) -> Any:
        return body(**signature.bind(*args, **kwargs).arguments)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = docstring
    vars(op)["__signature__"] = signature
    return raw_op(op)


_LISTS = ["parameters", *(f"auxiliary{i}" for i in range(1, 8))]
RetrieveAllTPUEmbeddingParametersOutput: Any = collections.namedtuple("RetrieveAllTPUEmbeddingParametersOutput", _LISTS)  # type: ignore[misc]


@raw_op
def LoadAllTPUEmbeddingParameters(
    parameters: Sequence[Any],
    auxiliary1: Sequence[Any],
    auxiliary2: Sequence[Any],
    auxiliary3: Sequence[Any],
    auxiliary4: Sequence[Any],
    auxiliary5: Sequence[Any],
    auxiliary6: Sequence[Any],
    auxiliary7: Sequence[Any],
    config: tpu_config.Source,
    num_shards: int,
    shard_id: int,
) -> None:
    """Overwrite one shard of every table, with its slots.

    Args:
        parameters: For each table, in the order of their ids, a float32 array of shape `[rows of the shard, dim]`.
        auxiliary1, auxiliary2, auxiliary3, auxiliary4, auxiliary5, auxiliary6, auxiliary7: For each table, its first
            slot, its second and so on, or an empty array where it has none.
        config, num_shards, shard_id: As for the ops that load one table.
    Raises:
        InvalidArgumentError: There is no such shard, or an array does not fit. No table has changed.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=1, optimizer=er.optimizers.SGD())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.LoadAllTPUEmbeddingParameters([np.ones((2, 1), np.float32)], *[[[]]] * 7, "", 2, 0)
    """
    lists = parameters, auxiliary1, auxiliary2, auxiliary3, auxiliary4, auxiliary5, auxiliary6, auxiliary7
    state, shards = _all_shards(config, num_shards, shard_id)
    for name, arrays in zip(_LISTS, lists, strict=True):
        if len(sequence(name, arrays)) != len(shards):
            raise InvalidArgumentError(f"{name} has {len(arrays)} entries, but there are {len(shards)} tables.")
    checked = []
    for (table, rows), arrays in zip(shards.items(), zip(*lists, strict=True), strict=True):
        own = list(state.tables[table].widths)
        for name, array in list(zip(_LISTS, arrays, strict=True))[len(own) :]:
            if np.size(array):
                raise InvalidArgumentError(f"Table {table!r} has only {own}, so its entry of {name} must be empty.")
        checked.append(state.checked(table, dict(zip(own, arrays, strict=False)), rows))
    state.load(Snapshot(checked))


@raw_op
def RetrieveAllTPUEmbeddingParameters(NumTables: int, config: tpu_config.Source, num_shards: int, shard_id: int) -> Any:
    """Copy out one shard of every table, with its slots.

    Args:
        NumTables: The number of tables.
        config, num_shards, shard_id: As for the ops that retrieve one table.
    Returns:
        The eight lists that `LoadAllTPUEmbeddingParameters` takes, as a named tuple. Unused entries are `[0, 0]`.
    Raises:
        InvalidArgumentError: There is no such shard, or `NumTables` is wrong.
    Example:
        >>> table = er.TableConfig("items", vocabulary_size=4, dim=1, optimizer=er.optimizers.Adagrad())
        >>> with er.Embedding({"item": er.FeatureConfig(table)}).as_default():
        ...     er.raw_ops.RetrieveAllTPUEmbeddingParameters(1, "", 2, 0).auxiliary1[0].shape
        (2, 1)
    """
    state, shards = _all_shards(config, num_shards, shard_id)
    if arguments.integer("NumTables", NumTables) != len(shards):
        raise InvalidArgumentError(f"NumTables is {NumTables}, but there are {len(shards)} tables.")
    with state.lock:
        found = [list(state.retrieve(table, rows).values()) for table, rows in shards.items()]
    return RetrieveAllTPUEmbeddingParametersOutput._make(
        [own[i] if i < len(own) else np.zeros((0, 0), np.float32) for own in found] for i in range(len(_LISTS))
    )


def _all_shards(config: tpu_config.Source, num_shards: int, shard_id: int) -> tuple[EngineState, dict[str, range]]:
    engine = engine_in_force(config)
    state, strategy = engine_of(engine).state, _sharding_strategy(engine)
    for name, table in state.tables.items():
        if table.keys is not None or len(table.widths) > len(_LISTS):
            raise InvalidArgumentError(
                f"Table {name!r} has DynamicKeys or too many slots: use engine.load and retrieve."
            )
    return state, {x.name: shard_rows(x.vocabulary_size, num_shards, shard_id, strategy) for x in tables_by_id(engine)}


_OPS = {op.__name__: op for optimizer in _SPELLINGS for op in _derive(optimizer)}
globals().update(_OPS)
__all__ = sorted([*_OPS, "LoadAllTPUEmbeddingParameters", "RetrieveAllTPUEmbeddingParameters"])
