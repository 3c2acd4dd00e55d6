"""An engine in a checkpoint: its configuration and counts as a section, its tables and slots as arrays."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import arguments, checkpoint, dtypes, tpu_config
from embedrock import optimizers as built_in_optimizers
from embedrock.embedding import initializers
from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig
from embedrock.embedding.engine import Embedding
from embedrock.embedding.tables import Table
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer
from embedrock.optimizers.base import DynamicLearningRate

SECTION = "embedding"

# The only classes that a checkpoint can name, besides those passed to `restore`.
_BUILT_IN: dict[str, type] = {
    **{name: getattr(module, name) for module in (built_in_optimizers, initializers) for name in module.__all__},
    **{known.__name__: known for known in (DynamicLearningRate, QuantizationConfig)},
}


def save(engine: Embedding, path: str | os.PathLike[str]) -> None:
    with checkpoint.writing(path) as writer:
        write(engine, writer)


def restore(
    path: str | os.PathLike[str], *, optimizers: Sequence[type[Optimizer]] = (), device: str = "cpu"
) -> Embedding:
    with checkpoint.reading(path) as reader:
        return read(reader, optimizers=optimizers, device=device)


def write(engine: Embedding, writer: checkpoint.Writer) -> None:
    """Add the engine to a save in progress. Other threads wait meanwhile, so that it is the state of one step."""
    with engine._tables.lock:
        writer.add_section(SECTION, _describe(engine))
        writer.add_arrays(
            {
                _array_name(table, slot): _stream(table, slot)
                for table in engine._tables.values()
                for slot in table.widths
            }
        )


def read(reader: checkpoint.Reader, *, optimizers: Sequence[type[Optimizer]] = (), device: str = "cpu") -> Embedding:
    """The engine in an open checkpoint."""
    custom, section = _custom_classes(optimizers), reader.section(SECTION)
    try:
        engine = _rebuild(custom, device, **section)
    except InvalidArgumentError as error:
        raise reader.error(str(error).rstrip(".")) from None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise reader.error(f"its section {SECTION!r} is malformed, or from a newer release ({error!r})") from error
    for table in engine._tables.values():
        _check_arrays(reader, table)
    for table in engine._tables.values():
        for slot in table.widths:
            name = _array_name(table, slot)
            for start, stop in checkpoint.chunks(reader.arrays[name].rows, reader.arrays[name].row_bytes):
                table.write(slot, range(start, stop), reader.read(name, start, stop))
    return engine


def _array_name(table: Table, slot: str) -> str:
    return "/".join(("tables", table.config.name, slot))  # a format string would spell a string enum by its class


def _shape(table: Table, slot: str) -> tuple[int, int]:
    return table.config.vocabulary_size, table.widths[slot]


def _stream(table: Table, slot: str) -> checkpoint.Stream:
    return checkpoint.Stream(dtypes.float32, _shape(table, slot), lambda *rows: table.read(slot, range(*rows)))


def _check_arrays(reader: checkpoint.Reader, table: Table) -> None:
    """A slot that is missing or left over means that the optimizer is not the one that was saved."""
    name, prefix = table.config.name, _array_name(table, "")
    stored = [array.removeprefix(prefix) for array in reader.arrays if array.rpartition("/")[0] + "/" == prefix]
    if set(stored) != set(table.widths):
        raise reader.error(f"table {name!r} needs the arrays {list(table.widths)}, but was saved with {stored}")
    for slot in table.widths:
        array = reader.arrays[prefix + slot]
        if (array.dtype, array.shape) != (dtypes.float32, _shape(table, slot)):
            raise reader.error(
                f"{slot!r} of table {name!r} must be float32{list(_shape(table, slot))}, "
                f"but was saved as {array.dtype}{list(array.shape)}"
            )


def _describe(engine: Embedding) -> dict[str, Any]:
    tables, dropped = engine._tables, engine.dropped_ids
    used = (type(table.config.optimizer) for table in tables.values() if table.config.optimizer)
    _custom_classes([optimizer for optimizer in used if not _is_built_in(optimizer)])
    return {
        "seed": engine._seed,
        "tables": [
            {
                "config": _encode_fields(table.config, f"Table {name!r}: "),
                "step_count": int(tables.counts[table.number]),
                "latest_learning_rate": float(tables.latest_rates[table.number]),
            }
            for name, table in tables.items()
        ],
        "features": [
            {
                "name": name,
                "table": feature.table.name,
                "config": _encode_fields(feature, f"Feature {name!r}: ", without="table"),
                "dropped_ids": dropped.get(name, 0),
            }
            for name, feature in engine.features.items()
        ],
        "tpu_config_text": engine._tpu_config and engine._tpu_config.text,
    }


def _rebuild(
    custom: dict[str, type], device: str, /, *, seed: int, tables: Any, features: Any, tpu_config_text: str | None
) -> Embedding:
    """The inverse of `_describe`, with rows of zeros. Entries become keywords, so an unknown one is an error."""

    def table_config(config: Any, step_count: int, latest_learning_rate: float) -> TableConfig:
        return TableConfig(**_decode_fields(config, custom))

    def feature_config(name: str, table: str, config: Any, dropped_ids: int) -> FeatureConfig:
        return FeatureConfig(configs[table], **_decode_fields(config, custom))

    configs = {entry["config"]["name"]: table_config(**entry) for entry in tables}
    engine = object.__new__(Embedding)
    engine._build({entry["name"]: feature_config(**entry) for entry in features}, seed, device)
    engine._tpu_config = None if tpu_config_text is None else tpu_config.read(str.encode(tpu_config_text))
    engine._dropped.update({entry["name"]: entry["dropped_ids"] for entry in features if entry["dropped_ids"]})
    by_name = {entry["config"]["name"]: entry for entry in tables}
    engine._tables.counts[:] = [by_name[name]["step_count"] for name in engine._tables]
    rates = [by_name[name]["latest_learning_rate"] for name in engine._tables]
    engine._tables.latest_rates = np.array(rates, np.float32)
    return engine


def _custom_classes(optimizers: Sequence[type[Optimizer]]) -> dict[str, type]:
    classes: dict[str, type] = {}
    arguments.instance("optimizers", optimizers, list | tuple | set, "a list of classes, such as [SignMomentum]")
    for optimizer in optimizers:
        if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
            raise InvalidArgumentError(f"optimizers must list subclasses of Optimizer, but has {optimizer!r}.")
        if classes.setdefault(optimizer.__name__, optimizer) is not optimizer:
            raise InvalidArgumentError(
                f"Two optimizer classes are named {optimizer.__name__}, and a checkpoint knows them by name alone."
            )
    return classes


def _is_built_in(kind: type) -> bool:
    return _BUILT_IN.get(kind.__name__) is kind


def _encode_fields(value: Any, where: str, without: str = "") -> dict[str, Any]:
    if any("__init__" in vars(base) and "__dataclass_fields__" not in vars(base) for base in type(value).__mro__[:-1]):
        raise InvalidArgumentError(
            f"{where}__init__ may keep state that a checkpoint cannot see. "
            f"Make {type(value).__name__} a frozen dataclass with a field for each setting."
        )
    encoded = {}
    for name in (field.name for field in dataclasses.fields(value) if field.init and field.name != without):
        item = getattr(value, name)
        any_string_will_do = isinstance(item, str) and not isinstance(
            value, Optimizer
        )  # such as a string enum for a name
        encoded[name] = item if any_string_will_do else _encode(item, f"{where}{name}")
    return encoded


def _encode(value: Any, where: str) -> Any:
    """As JSON. Types are matched exactly: an enum or a named tuple would come back as something else."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is tuple:
        return [_encode(item, where) for item in value]
    if kind is list:
        return {"list": _encode(tuple(value), where)}
    if kind is dict:
        return {"dict": _encode(tuple(value.items()), where)}
    if kind is np.ndarray and value.dtype in dtypes.BOOL | dtypes.REAL:
        return {"array": _encode(tuple(value.flat), where), "dtype": value.dtype.name, "shape": value.shape}
    if _is_built_in(kind) or isinstance(value, Optimizer):  # a user's own "Adam" must never be restored as ours
        key = "class" if _is_built_in(kind) else "custom_class"
        return {key: kind.__name__, "fields": _encode_fields(value, f"{where}.")}
    raise InvalidArgumentError(
        f"{where} is of type {kind.__name__}, which a checkpoint cannot hold. "
        "Use numbers, strings, NumPy arrays, and tuples, lists or dicts of those."
    )


def _decode_fields(fields: Any, custom: dict[str, type]) -> dict[str, Any]:
    return {name: _decode(value, custom) for name, value in dict(fields).items()}


def _decode(value: Any, custom: dict[str, type]) -> Any:
    match value:
        case list():
            return tuple(_decode(item, custom) for item in value)
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return list(_decode(items, custom))
        case {"dict": items}:
            return dict(_decode(items, custom))
        case {"array": items, "dtype": dtype, "shape": shape}:
            return np.array(_decode(items, custom), dtypes.as_dtype(dtype)).reshape(shape)
        case {"class": name, "fields": fields}:
            return _BUILT_IN[name](**_decode_fields(fields, custom))
        case {"custom_class": name} if name not in custom:
            raise InvalidArgumentError(
                f"it uses your optimizer {name}, and a checkpoint never imports code. "
                f"Pass the class: restore(path, optimizers=[{name}])"
            )
        case {"custom_class": name, "fields": fields}:
            try:
                return custom[name](**_decode_fields(fields, custom))
            except TypeError as error:
                raise InvalidArgumentError(f"{name} does not take the fields it was saved with ({error})") from error
        case dict():
            raise ValueError(f"unknown kind of value {value}")
    return value
