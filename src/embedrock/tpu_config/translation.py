"""Converts the parsed protobuf message to a `Configuration`.

Settings that only arrange a TPU's memory or schedule (cores, SPMD, pipelining, packing, hot ids, profiles)
change no number here, and are passed over. Ranges of values are checked by the classes that receive them.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf import text_format

from embedrock.tpu_config import schema
from embedrock.tpu_config.configuration import Configuration, Feature, Quantization, Table
from embedrock.tpu_config.parsing import refusal


def translate(message: Any) -> Configuration:
    tables = tuple(_table(index, table) for index, table in enumerate(message.table_descriptor))
    if not tables:
        raise refusal("it has no table_descriptor, so it is empty or not a TPUEmbeddingConfiguration")
    features = _described_features(message) if message.feature_descriptor else _feature_for_each_table(message)
    _check_distinct("table", (table.name for table in tables))
    _check_distinct("feature", (feature.name for feature in features))
    return Configuration(
        tables=tables,
        features=features,
        mode=schema.ENUMS["Mode"][message.mode].lower(),
        num_hosts=message.num_hosts,
        sharding_strategy="mod" if schema.ENUMS["ShardingStrategy"][message.sharding_strategy] == "MOD" else "div",
        text=text_format.MessageToString(message),
    )


def _table(index: int, table: Any) -> Table:
    if not table.name:
        raise refusal(f"table_descriptor[{index}] has no name")
    parameters = table.optimization_parameters
    field = parameters.WhichOneof("optimizer")
    if field is None:
        raise refusal(f"table {table.name!r} has no optimizer in its optimization_parameters")
    optimizer, rate = schema.OPTIMIZERS[field], parameters.learning_rate
    assert optimizer.name is not None

    keywords = _options(parameters)
    for name, declared in optimizer.fields.items():  # an absent field means 0, not the class's default
        keywords[declared.keyword or name] = _plain(getattr(getattr(parameters, field), name))
    if field == "adam":
        keywords["lazy_adam"] = not keywords.pop("use_non_lazy_adam")
    if not rate.HasField("dynamic") and field != "frequency_estimator":  # it takes no constant rate
        keywords["learning_rate"] = _plain(rate.constant)
    return Table(
        name=table.name,
        vocabulary_size=table.vocabulary_size,
        dim=table.dimension,
        optimizer=optimizer.name,
        keywords=keywords,
        learning_rate_tag=rate.dynamic.tag if rate.HasField("dynamic") else None,
        quantization=_quantization(table.name, parameters.simulated_quantization),
    )


def _options(parameters: Any) -> dict[str, Any]:
    """Return the keywords that every optimizer takes."""
    clip_weight_min, clip_weight_max = _limits(parameters.clipping_limits)
    clipvalue = _limits(parameters.gradient_clipping_limits)
    return {
        "clip_weight_min": clip_weight_min,
        "clip_weight_max": clip_weight_max,
        "clipvalue": None if clipvalue == (None, None) else clipvalue,
        "weight_decay_factor": _plain(parameters.weight_decay_factor) or None,
        "multiply_weight_decay_factor_by_learning_rate": parameters.multiply_weight_decay_factor_by_learning_rate,
        "use_gradient_accumulation": schema.ENUMS["Status"][parameters.gradient_accumulation_status] != "DISABLED",
    }


def _quantization(table: str, quantization: Any) -> Quantization | None:
    if not quantization.enabled:
        return None
    lower, upper = _limits(quantization.clipping_limits)
    if lower is None or upper is None:
        raise refusal(f"simulated_quantization of table {table!r} needs both a lower and an upper clipping limit")
    return Quantization(num_buckets=quantization.num_buckets, lower=lower, upper=upper)


def _limits(limits: Any) -> tuple[float | None, float | None]:
    lower, upper = (_plain(getattr(limits, end).value) if limits.HasField(end) else None for end in ("lower", "upper"))
    return None if lower == -np.inf else lower, None if upper == np.inf else upper


def _plain(value: Any) -> Any:
    """Convert a float32 to the shortest decimal that rounds to it: 0.9, not 0.8999999762. Other values are kept."""
    return float(np.format_float_scientific(np.float32(value))) if isinstance(value, float) else value


def _described_features(message: Any) -> tuple[Feature, ...]:
    tables, features = message.table_descriptor, []
    for index, feature in enumerate(message.feature_descriptor):
        name, shape = feature.name or f"feature_{index}", tuple(feature.input_shape)
        if not 0 <= feature.table_id < len(tables):
            raise refusal(f"feature {name!r} has table_id {feature.table_id}, but the ids are 0 to {len(tables) - 1}")
        if any(size <= 0 for size in shape):
            raise refusal(f"feature {name!r} has input_shape {list(shape)}, whose sizes must be positive")
        features.append(Feature(name=name, table_id=feature.table_id, input_shape=shape or None))
    if unused := set(range(len(tables))) - {feature.table_id for feature in features}:
        raise refusal(f"no feature_descriptor uses table {tables[min(unused)].name!r}. The file may be truncated")
    return tuple(features)


def _feature_for_each_table(message: Any) -> tuple[Feature, ...]:
    """Make one feature for each table, for older configurations, which stack a table's features in one tensor."""
    features = []
    for table_id, table in enumerate(message.table_descriptor):
        if min(message.batch_size_per_tensor_core, table.num_features) < 0:
            raise refusal(f"batch_size_per_tensor_core or the num_features of table {table.name!r} is negative")
        size = message.batch_size_per_tensor_core * table.num_features
        features.append(Feature(name=table.name, table_id=table_id, input_shape=(size,) if size else None))
    return tuple(features)


def _check_distinct(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise refusal(f"{count} {kind}s are named {name!r}, but names must be distinct")
