"""Tables and slots from the TPUEmbedding object in a TensorFlow 2 checkpoint, through TensorFlow's own reader."""

import os
import re
from collections.abc import Mapping
from typing import Any

from embedrock import arguments
from embedrock.embedding.engine import Embedding
from embedrock.embedding.tables import Table
from embedrock.errors import Error, InvalidArgumentError

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


class TensorFlowMissingError(Error, ImportError):
    """The `tensorflow` extra is not installed."""


def load(engine: Embedding, prefix: str | os.PathLike[str], *, object_path: str | None) -> None:
    """Fill every table of `engine` from the table of its name. Memory for one more array is needed meanwhile."""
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
        _copy(tf.train.load_checkpoint(prefix), engine, object_path)
    except (tf.errors.OpError, ValueError, IndexError) as error:
        fault = str(error).strip().rstrip(".")
        raise InvalidArgumentError(f"Cannot load the TensorFlow checkpoint {prefix}: {fault}.") from None


def _copy(reader: Any, engine: Embedding, object_path: str | None) -> None:
    engine._tables.storage.check_writable()
    for table in engine._tables.values():
        if table.keys is not None or table.config.dtype != "float32":
            raise InvalidArgumentError(
                f"table {table.config.name!r} must be float32 and have plain ids, as it has there"
            )
    shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    variables = _variables_of_object(shapes, engine, object_path)
    sources = [
        (table, slot, key) for table in engine._tables.values() for slot, key in _keys(table, variables, engine).items()
    ]
    for table, slot, key in sources:
        if types[key].name != "float32" or not _fits(shapes[key], table, slot, engine):
            raise InvalidArgumentError(
                f"{slot!r} of table {table.config.name!r} is {types[key].name}{shapes[key]} there, "
                f"but float32{[table.config.vocabulary_size, table.widths[slot]]} in the engine"
            )
    # Reading verifies the checksum. Reading twice keeps damage from leaving the engine half loaded.
    for _, _, key in sources:
        reader.get_tensor(key)
    with engine._tables.lock:
        engine._tables.counts[:] = 0  # TensorFlow stores none
        for table, slot, key in sources:
            table.write(slot, range(shapes[key][0]), values := reader.get_tensor(key))
            engine._tables.catch_up(table, {slot: values})


def _variables_of_object(keys: Mapping[str, Any], engine: Embedding, object_path: str | None) -> dict[str, str]:
    """The key of each variable of the TPUEmbedding, by the variable's name."""
    objects: dict[str, dict[str, str]] = {}
    for key in sorted(keys):
        if key.endswith(_VALUE):
            path, _, escaped = key.removesuffix(_VALUE).rpartition("/")
            name = re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", escaped)
            objects.setdefault(path, {})[name] = key
    candidates = [path for path, variables in objects.items() if variables.keys() & engine._tables.keys()]
    if not candidates:
        names = [name for variables in objects.values() for name in variables]
        raise InvalidArgumentError(
            f"it has none of the tables {list(engine._tables)}. Its variables begin {names[:20]}"
        )
    if object_path is None and len(candidates) == 1:
        return objects[candidates[0]]
    if object_path is None or object_path.strip("/") not in candidates:
        raise InvalidArgumentError(f"object_path is {object_path!r}, but the tables are under one of {candidates}")
    return objects[object_path.strip("/")]


def _keys(table: Table, variables: Mapping[str, str], engine: Embedding) -> dict[str, str]:
    """The key of a table's "parameters" and of each slot. A frozen table leaves the slots behind."""
    name = table.config.name
    if name not in variables:
        raise InvalidArgumentError(f"it has no table {name!r}, only the variables {list(variables)}")
    if table.config.optimizer is None:
        return {"parameters": variables[name]}
    slots = {
        variable.removeprefix(f"{name}/"): key
        for variable, key in variables.items()
        if variable.rpartition("/")[0] == name and variable not in engine._tables
    }
    if {"parameters", *slots} != set(table.widths):
        raise InvalidArgumentError(
            f"table {name!r} has the slots {list(slots)} there, but {type(table.config.optimizer).__name__} keeps "
            f"{list(table.widths)[1:]}. To take the parameters alone, load them into a table without an optimizer"
        )
    return {"parameters": variables[name], **slots}


def _fits(shape: list[int], table: Table, slot: str, engine: Embedding) -> bool:
    """A configuration pads a tiny table to a row for each host, but a checkpoint does not."""
    rows = table.config.vocabulary_size
    may_be_padded = engine._tpu_config is not None and rows == engine._tpu_config.num_hosts
    return shape[1:] == [table.widths[slot]] and (shape[0] == rows or (may_be_padded and shape[0] < rows))
