"""Converts configurations and optimizers to JSON and back. Reading them never imports code."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embedrock import arguments, dtypes
from embedrock import optimizers as built_in_optimizers
from embedrock.embedding import initializers
from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig, tables_of
from embedrock.embedding.keys import DynamicKeys
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers import Optimizer, Row, Slot, Step
from embedrock.optimizers.averaged import AveragedAdam
from embedrock.optimizers.base import DynamicLearningRate

_EXPORTED = (getattr(module, name) for module in (built_in_optimizers, initializers) for name in module.__all__)
_BUILT_IN: dict[str, type] = {
    kind.__name__: kind
    for kind in (*_EXPORTED, AveragedAdam, DynamicKeys, DynamicLearningRate, QuantizationConfig)
    if kind not in (Row, Slot, Step)
}
"""The only classes that a checkpoint can name, besides those passed to `restore`."""


def custom_classes(optimizers: Sequence[type[Optimizer]]) -> dict[str, type]:
    """Check a user's list of optimizer classes, and return them by name."""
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


def is_built_in(kind: type) -> bool:
    return _BUILT_IN.get(kind.__name__) is kind


def encode_fields(value: Any, where: str, without: str = "") -> dict[str, Any]:
    if any("__init__" in vars(base) and "__dataclass_fields__" not in vars(base) for base in type(value).__mro__[:-1]):
        raise InvalidArgumentError(
            f"{where}__init__ may keep state that a checkpoint cannot see. "
            f"Make {type(value).__name__} a frozen dataclass with a field for each setting."
        )
    encoded = {}
    for name in (field.name for field in dataclasses.fields(value) if field.init and field.name != without):
        item = getattr(value, name)
        any_string_will_do = isinstance(item, str) and not isinstance(value, Optimizer)  # a name may be a string enum
        encoded[name] = item if any_string_will_do else _encode(item, f"{where}{name}")
    return encoded


def _encode(value: Any, where: str) -> Any:
    """Convert a value to JSON. Types must match exactly, since an enum or a named tuple would come back changed."""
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
    if is_built_in(kind) or isinstance(value, Optimizer):  # a user's own "Adam" must never be restored as ours
        key = "class" if is_built_in(kind) else "custom_class"
        return {key: kind.__name__, "fields": encode_fields(value, f"{where}.")}
    raise InvalidArgumentError(
        f"{where} is of type {kind.__name__}, which a checkpoint cannot hold. "
        "Use numbers, strings, NumPy arrays, and tuples, lists or dicts of those."
    )


def decode_fields(fields: Any, custom: dict[str, type]) -> dict[str, Any]:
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
            return _BUILT_IN[name](**decode_fields(fields, custom))
        case {"custom_class": name} if name not in custom:
            raise InvalidArgumentError(
                f"it uses your optimizer {name}, and a checkpoint never imports code. "
                f"Pass the class: restore(path, optimizers=[{name}])"
            )
        case {"custom_class": name, "fields": fields}:
            try:
                return custom[name](**decode_fields(fields, custom))
            except TypeError as error:
                raise InvalidArgumentError(f"{name} does not take the fields it was saved with ({error})") from error
        case dict():
            raise ValueError(f"unknown kind of value {value}")
    return value


def features_as_text(features: Mapping[str, FeatureConfig]) -> str:
    """Describe features and their tables as JSON, for a framework's own files."""
    tables = [encode_fields(table, f"Table {name!r}: ") for name, table in tables_of(features).items()]
    own = {
        name: encode_fields(x, f"Feature {name!r}: ", "table") | {"table": x.table.name} for name, x in features.items()
    }
    return json.dumps({"tables": tables, "features": own})


def features_from_text(text: str, optimizers: Sequence[type[Optimizer]]) -> dict[str, FeatureConfig]:
    described, custom = json.loads(text), custom_classes(optimizers)
    tables = {fields["name"]: TableConfig(**decode_fields(fields, custom)) for fields in described["tables"]}
    features = {name: decode_fields(fields, custom) for name, fields in described["features"].items()}
    return {name: FeatureConfig(tables[fields.pop("table")], **fields) for name, fields in features.items()}
