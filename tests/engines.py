"""Small engines and batches for tests."""

import numpy as np

import embedrock as er

BUILT_IN = [
    kind
    for kind in (getattr(er.optimizers, name) for name in er.optimizers.__all__)
    if issubclass(kind, er.optimizers.Optimizer) and kind is not er.optimizers.Optimizer
]
UNIT_SGD = er.optimizers.SGD(learning_rate=1.0)


def counting_rows(rows=8, dim=4):
    """Row i is filled with i + 1."""
    return np.repeat(np.arange(1, rows + 1, dtype=np.float32)[:, None], dim, axis=1)


def engine_of(parameters=None, *, optimizer=UNIT_SGD, combiner="sum", features=("x",), device="cpu", **options):
    """An engine whose features all read one table, "t". `options` are the features'."""
    parameters = counting_rows() if parameters is None else parameters
    rows, dim = parameters.shape
    table = er.TableConfig("t", vocabulary_size=rows, dim=dim, combiner=combiner, optimizer=optimizer)
    engine = er.Embedding({name: er.FeatureConfig(table, **options) for name in features}, device=device)
    engine.load("t", {"parameters": parameters})
    return engine


def ragged(*bags, weights=None):
    values = np.array([id for bag in bags for id in bag], np.int64)
    return er.Ragged(values, np.cumsum([0, *map(len, bags)]), None if weights is None else np.float32(weights))


def ones(*shape):
    return np.ones(shape, np.float32)


def state_of(engine):
    return {feature.table.name: engine.retrieve(feature.table.name) for feature in engine.features.values()}


def dim_for(kind, dim):
    return 1 if kind is er.optimizers.FrequencyEstimator else dim
