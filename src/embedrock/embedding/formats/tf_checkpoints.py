"""Loads tables and slots from the TPUEmbedding object in a TensorFlow 2 checkpoint, with TensorFlow's own reader."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from embedrock import arguments
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.state.snapshot import Snapshot, TableSnapshot
from embedrock.embedding.state.table import TableState
from embedrock.errors import Error, InvalidArgumentError

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_LAYOUTS = "_sparse_core_table_layouts"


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
    variables = _variables_of_object(reader, state, object_path)
    layouts = _layouts(reader, variables.get(_LAYOUTS))
    tensor, tables = functools.lru_cache(1)(reader.get_tensor), []
    for name, table in state.tables.items():
        if layouts and name not in layouts:
            raise InvalidArgumentError(f"it has no table {name!r}, only {list(layouts)}")
        layout = layouts.get(name)
        keys = _keys(table, name if layout is None else layout.stacked_table_name, variables, state)
        found = {slot: shapes[key] if layout is None else list(layout.unsharded_shape) for slot, key in keys.items()}
        rows = _rows(found["parameters"], table, state)
        for slot, key in keys.items():
            if types[key].name != "float32" or found[slot] != [rows, table.widths[slot]]:
                raise InvalidArgumentError(
                    f"{slot!r} of table {name!r} is {types[key].name}{found[slot]} there, "
                    f"but float32{[rows, table.widths[slot]]} in the engine"
                )
        arrays = {slot: functools.partial(_read, tensor, key, layout) for slot, key in keys.items()}
        # TensorFlow stores no step count. This first reading also verifies every checksum before anything changes.
        step_count = max(table.rules.steps_shown({slot: read(slice(None))}) for slot, read in arrays.items())
        tables.append(TableSnapshot(name, range(rows), arrays, {}, step_count))
    state.load(Snapshot(tables))


def sparse_core_tables(prefix: str) -> set[str]:
    """Name the tables that a checkpoint holds in SparseCore's layout."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    keys = (key for key in reader.get_variable_to_shape_map() if key.endswith(_LAYOUTS + _VALUE))
    return {table for key in keys for table in _layouts(reader, key)}


def _layouts(reader: Any, key: str | None) -> dict[str, Any]:
    """Return where `TPUEmbeddingV2` has put each table. Other classes store no layouts, or an empty string."""
    from google.protobuf.message import DecodeError
    from tensorflow.core.tpu.kernels.sparse_core_layout_pb2 import SparseCoreTableLayouts

    try:
        message = SparseCoreTableLayouts.FromString(reader.get_tensor(key) if key else b"")
    except DecodeError as error:
        raise InvalidArgumentError(f"its SparseCore layouts are damaged ({error})") from None
    return {layout.table_name: layout for layout in message.tables}


def _read(tensor: Callable[[str], np.ndarray], key: str, layout: Any, part: slice) -> np.ndarray:
    """Read some rows of a table. SparseCore pads them, and deals them to its cores below those of other tables."""
    if layout is None:
        return tensor(key)[part]
    (rows, dim), cores = layout.unsharded_shape, layout.num_sparse_cores
    ids = np.arange(*part.indices(rows))
    first = (ids + layout.sparse_core_shard_rotation) % cores * layout.total_rows_per_sparse_core_shard
    return tensor(key)[first + layout.sparse_core_shard_row_offset + ids // cores, :dim]


def _variables_of_object(reader: Any, state: EngineState, object_path: str | None) -> dict[str, str]:
    """Find the TPUEmbedding object, and return the checkpoint key of each of its variables, by name."""
    objects: dict[str, dict[str, str]] = {}
    for key in sorted(reader.get_variable_to_shape_map()):
        if key.endswith(_VALUE):
            path, _, escaped = key.removesuffix(_VALUE).rpartition("/")
            name = re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", escaped)
            objects.setdefault(path, {})[name] = key
    names = {path: {*(_layouts(reader, variables.get(_LAYOUTS)) or variables)} for path, variables in objects.items()}
    candidates = [path for path in objects if names[path] & state.tables.keys()]
    if not candidates:
        some = [name for own in names.values() for name in sorted(own)][:20]
        raise InvalidArgumentError(f"it has none of the tables {list(state.tables)}. Its variables begin {some}")
    if object_path is None and len(candidates) == 1:
        return objects[candidates[0]]
    if object_path is None or object_path.strip("/") not in candidates:
        raise InvalidArgumentError(f"object_path is {object_path!r}, but the tables are under one of {candidates}")
    return objects[object_path.strip("/")]


def _keys(table: TableState, name: str, variables: Mapping[str, str], state: EngineState) -> dict[str, str]:
    """Return the checkpoint keys of a table's "parameters" and slots, which are stored under `name`.

    A frozen table takes no slots.
    """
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
            f"table {table.config.name!r} has the slots {list(slots)} there, but "
            f"{type(table.config.optimizer).__name__} keeps {list(table.widths)[1:]}. To take the parameters alone, "
            "load them into a table without an optimizer"
        )
    return {"parameters": variables[name], **slots}


def _rows(shape: list[int], table: TableState, state: EngineState) -> int:
    """Return how many rows to expect. A TPU configuration pads a tiny table, but a checkpoint does not."""
    rows, config = table.config.vocabulary_size, state.spec.tpu_config
    return min([rows, *shape[:1]]) if config is not None and rows == config.num_hosts else rows
