"""Turns TensorFlow's TPU embedding configuration into the specification of an engine."""

from collections.abc import Mapping

from embedrock import arguments, optimizers, tpu_config
from embedrock.backends.protocol import Combiner
from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate


def read_spec(source: tpu_config.Source, combiners: Mapping[str, Combiner] | None, seed: int) -> EngineSpec:
    """Read a configuration. It holds no combiners, so `combiners` gives them by table name."""
    configuration = tpu_config.read(source)
    arguments.instance("combiners", combiners, Mapping | None, 'a dict such as {"items": "sum"}')
    combiners = combiners or {}
    for name in combiners:
        arguments.choice("A key of combiners", name, [table.name for table in configuration.tables])
    tables = [_table_config(table, combiners.get(table.name, TableConfig.combiner)) for table in configuration.tables]
    features = {feature.name: FeatureConfig(tables[feature.table_id]) for feature in configuration.features}
    return EngineSpec(features, seed, configuration)


def _table_config(table: tpu_config.Table, combiner: Combiner) -> TableConfig:
    keywords = dict(table.keywords)
    try:
        if table.learning_rate_tag is not None:
            keywords["learning_rate"] = DynamicLearningRate(tag=table.learning_rate_tag)
        optimizer = getattr(optimizers, table.optimizer)(**keywords)
        quantization = QuantizationConfig(**vars(table.quantization)) if table.quantization else None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"Table {table.name!r}: {error} (In a TPU embedding configuration, a number that is left out is 0.)"
        ) from None
    return TableConfig(
        table.name,
        vocabulary_size=table.vocabulary_size,
        dim=table.dim,
        combiner=combiner,
        optimizer=optimizer,
        quantization_config=quantization,
    )
