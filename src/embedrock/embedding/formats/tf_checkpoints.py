"""Loads tables and slots from the TPUEmbedding object in a TensorFlow 2 checkpoint, with TensorFlow's own reader."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

from embedrock import arguments
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import Snapshot, TableSnapshot
from embedrock.embedding.state.table import TableState
from embedrock.errors import Error, InvalidArgumentError

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


class TensorFlowMissingError(Error, ImportError):
    """The `tensorflow` extra is not installed."""


def load(state: EngineState, prefix: str | os.PathLike[str], *, object_path: str | None) -> None:
    """Fill every table from the stored table of the same name. TensorFlow reads each array whole into memory."""
    arguments.instance("prefix", prefix, str | os.PathLike, "a path such as 'run/ckpt-1'")
    arguments.instance("object_path", object_path, str | None, "a string such as 'model/embedding'")
    try:
        import tensorflow as tf
    except ImportError as error:
        raise TensorFlowMissingError(
            "Reading a TensorFlow checkpoint needs TensorFlow. Install Embedrock with its `tensorflow` extra."
        ) from error

    prefix = re.sub(r"\.(index|data-\d{5}-of-\d{5})$", "", os.path.expanduser(prefix))
    try:
        _copy(tf.train.load_checkpoint(prefix), state, object_path)
    except (tf.errors.OpError, ValueError, IndexError) as error:
        fault = str(error).strip().rstrip(".")
        raise InvalidArgumentError(f"Cannot load the TensorFlow checkpoint {prefix}: {fault}.") from None


def _copy(reader: Any, state: EngineState, object_path: str | None) -> None:
    state.storage.check_writable()
    for name, table in state.tables.items():
        if table.keys is not None or table.config.dtype != "float32":
            raise InvalidArgumentError(f"table {name!r} must be float32 and have plain ids, as it has there")
    shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    variables = _variables_of_object(shapes, state, object_path)
    tensor, tables = functools.lru_cache(1)(reader.get_tensor), []
    for name, table in state.tables.items():
        keys = _keys(table, variables, state)
        rows = _rows(shapes[keys["parameters"]], table, state)
        for slot, key in keys.items():
            if types[key].name != "float32" or shapes[key] != [rows, table.widths[slot]]:
                raise InvalidArgumentError(
                    f"{slot!r} of table {name!r} is {types[key].name}{shapes[key]} there, "
                    f"but float32{[rows, table.widths[slot]]} in the engine"
                )
        # TensorFlow stores no step count. This first reading also verifies every checksum before anything changes.
        step_count = max(table.rules.steps_shown({slot: tensor(key)}) for slot, key in keys.items())
        arrays = {slot: functools.partial(lambda key, part: tensor(key)[part], key) for slot, key in keys.items()}
        tables.append(TableSnapshot(name, range(rows), arrays, {}, step_count))
    state.load(Snapshot(tables))


def _variables_of_object(keys: Mapping[str, Any], state: EngineState, object_path: str | None) -> dict[str, str]:
    """Find the TPUEmbedding object, and return the checkpoint key of each of its variables, by name."""
    objects: dict[str, dict[str, str]] = {}
    for key in sorted(keys):
        if key.endswith(_VALUE):
            path, _, escaped = key.removesuffix(_VALUE).rpartition("/")
            name = re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", escaped)
            objects.setdefault(path, {})[name] = key
    candidates = [path for path, variables in objects.items() if variables.keys() & state.tables.keys()]
    if not candidates:
        names = [name for variables in objects.values() for name in variables]
        raise InvalidArgumentError(f"it has none of the tables {list(state.tables)}. Its variables begin {names[:20]}")
    if object_path is None and len(candidates) == 1:
        return objects[candidates[0]]
    if object_path is None or object_path.strip("/") not in candidates:
        raise InvalidArgumentError(f"object_path is {object_path!r}, but the tables are under one of {candidates}")
    return objects[object_path.strip("/")]


def _keys(table: TableState, variables: Mapping[str, str], state: EngineState) -> dict[str, str]:
    """Return the checkpoint keys of a table's "parameters" and slots. A frozen table takes no slots."""
    name = table.config.name
    if name not in variables:
        raise InvalidArgumentError(f"it has no table {name!r}, only the variables {list(variables)}")
    if table.config.optimizer is None:
        return {"parameters": variables[name]}
    slots = {
        variable.removeprefix(f"{name}/"): key
        for variable, key in variables.items()
        if variable.rpartition("/")[0] == name and variable not in state.tables
    }
    if {"parameters", *slots} != set(table.widths):
        raise InvalidArgumentError(
            f"table {name!r} has the slots {list(slots)} there, but {type(table.config.optimizer).__name__} keeps "
            f"{list(table.widths)[1:]}. To take the parameters alone, load them into a table without an optimizer"
        )
    return {"parameters": variables[name], **slots}


def _rows(shape: list[int], table: TableState, state: EngineState) -> int:
    """Return how many rows to expect. A TPU configuration pads a tiny table, but a checkpoint does not."""
    rows, config = table.config.vocabulary_size, state.spec.tpu_config
    return min([rows, *shape[:1]]) if config is not None and rows == config.num_hosts else rows
