"""An engine from TensorFlow's TPU embedding configuration."""

from collections.abc import Mapping

from embedrock import arguments, optimizers, tpu_config
from embedrock.backends.protocol import Combiner
from embedrock.embedding.config import FeatureConfig, QuantizationConfig, TableConfig
from embedrock.embedding.engine import Embedding
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate


def build(source: tpu_config.Source, *, combiners: Mapping[str, Combiner] | None, seed: int, device: str) -> Embedding:
    """The message holds no combiners, so `combiners` gives them by table name. The default is TableConfig's."""
    configuration = tpu_config.read(source)
    arguments.instance("combiners", combiners, Mapping | None, 'a dict such as {"items": "sum"}')
    combiners = combiners or {}
    for name in combiners:
        arguments.choice("A key of combiners", name, [table.name for table in configuration.tables])
    tables = [_table_config(table, combiners.get(table.name, TableConfig.combiner)) for table in configuration.tables]
    features = {feature.name: FeatureConfig(tables[feature.table_id]) for feature in configuration.features}
    engine = Embedding(features, seed=seed, device=device)
    engine._tpu_config = configuration
    return engine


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
