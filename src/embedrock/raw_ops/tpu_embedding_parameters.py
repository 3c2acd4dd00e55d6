"""A Load and a Retrieve op for each of TensorFlow's TPU optimizers, derived from the optimizer's slots."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from embedrock import arguments, optimizers, tpu_config
from embedrock.embedding.config import TableConfig
from embedrock.embedding.engine import Embedding
from embedrock.embedding.shards import shard_rows
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.raw_ops.checks import raw_op, text
from embedrock.raw_ops.tpu_embedding import engine_in_force, tables_by_id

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

_DOCUMENTATION = """{summary}

Each array is float32, `[rows of the shard, dim]`. Give either `table_id` or `table_name`. Shards are cut by the
configuration's sharding strategy, or by "div" without one. `config`, unless empty, must be the one in force.
"""


def _find_shard(
    optimizer: type[Optimizer],
    /,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: tpu_config.Source = "",
) -> tuple[Embedding, str, dict[str, Any]]:
    """The engine, the table's name, and the keywords of `load` and `retrieve`. Every op takes these attributes."""
    engine = engine_in_force(config)
    table = _find_table(engine, arguments.integer("table_id", table_id), table_name)
    if table.keys is not None:
        raise InvalidArgumentError(f"Table {table.name!r} has DynamicKeys: use engine.load and engine.retrieve.")
    if (actual := type(table.optimizer)) is not optimizer:  # exactly: ProximalAdagrad is a subclass of Adagrad
        found = "has no optimizer" if table.optimizer is None else f"uses the optimizer {actual.__name__}"
        instead = f"the {_SPELLINGS[actual]} ops" if actual in _SPELLINGS else "engine.load and engine.retrieve"
        raise InvalidArgumentError(f"Table {table.name!r} {found}, not {optimizer.__name__}. Use {instead}.")
    strategy = engine._tpu_config.sharding_strategy if engine._tpu_config else "div"
    if not shard_rows(table.vocabulary_size, num_shards, shard_id, strategy):
        raise InvalidArgumentError(
            f"Shard {shard_id} of {num_shards} has no rows, because table {table.name!r} has only "
            f"{table.vocabulary_size}. Use fewer shards."
        )
    return engine, table.name, {"num_shards": num_shards, "shard_id": shard_id, "sharding_strategy": strategy}


def _find_table(engine: Embedding, table_id: int, table_name: str | bytes) -> TableConfig:
    arguments.instance("table_name", name := text(table_name), str, "a string")
    if (table_id >= 0) == bool(name):
        raise InvalidArgumentError(
            f"Give exactly one of table_id and table_name, but table_id is {table_id} and table_name is {name!r}."
        )
    if name:
        return engine._tables[arguments.choice("table_name", name, engine._tables)].config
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

    what = f"{', '.join(arrays)} of one shard of a table trained by {optimizer.__name__}"
    return [
        _as_op(load, f"Load{suffix}", arrays, f"Copy in the {what}."),
        _as_op(retrieve, f"Retrieve{suffix}", [], f"Copy out the {what}{', as a named tuple' * (len(arrays) > 1)}."),
    ]


def _as_op(body: Callable[..., Any], name: str, inputs: Sequence[str], summary: str) -> Callable[..., Any]:
    """`body`, which takes keywords, as an op that `help` shows with its own name and signature."""
    tensors = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in inputs]
    _, *attributes = inspect.signature(_find_shard).parameters.values()
    signature = inspect.Signature([*tensors, *(each.replace(annotation=each.empty) for each in attributes)])

    def op(*args: Any, **kwargs: Any) -> Any:
        return body(**signature.bind(*args, **kwargs).arguments)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = _DOCUMENTATION.format(summary=summary)
    vars(op)["__signature__"] = signature
    return raw_op(op)


_OPS = {op.__name__: op for optimizer in _SPELLINGS for op in _derive(optimizer)}
globals().update(_OPS)
__all__ = sorted(_OPS)
