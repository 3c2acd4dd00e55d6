"""Counts what the workers do, for Prometheus. Each writes to a file in `PROMETHEUS_MULTIPROC_DIR`."""

from collections.abc import Iterable

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily

from embedrock.serving.versions import Version

_BUCKETS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)]

SECONDS = Histogram("embedrock_request_seconds", "From a request's headers to its predictions.", buckets=_BUCKETS)
ROWS = Counter("embedrock_rows", "Rows that got a prediction.")
ERRORS = Counter("embedrock_errors", "Requests that failed.", ["status"])
VERSION = Gauge("embedrock_model_version", "The version that was last loaded.", multiprocess_mode="max")
_BY_COLUMN = [  # in the order of a tally
    Counter("embedrock_missing", "Rows without a value.", ["column"]),
    Counter("embedrock_unseen_values", "Values that were unseen or rare in training.", ["column"]),
    Counter("embedrock_values", "Values, and items of lists.", ["column"]),
]


class Tallies:
    """Adds up the counts by column between calls of `publish`, which takes longer than a small request."""

    def __init__(self) -> None:
        self._waiting: dict[Version, np.ndarray] = {}
        ERRORS.labels(400)  # so that the series is there before the first error

    def add(self, model: Version, tally: np.ndarray) -> None:
        self._waiting[model] = self._waiting.get(model, 0) + tally

    def publish(self) -> None:
        while self._waiting:
            model, tally = self._waiting.popitem()
            for column, counts in zip(model.columns, tally.tolist(), strict=True):
                for counter, count in zip(_BY_COLUMN, counts, strict=True):
                    counter.labels(column.name).inc(count)


class _AllWorkers(multiprocess.MultiProcessCollector):
    def collect(self) -> Iterable[Metric]:
        metrics = {metric.name: metric for metric in super().collect()}  # type: ignore[no-untyped-call]
        unseen, values = (
            {sample.labels["column"]: sample.value for sample in getattr(metrics.get(name), "samples", ())}
            for name in ("embedrock_unseen_values", "embedrock_values")
        )
        shares = GaugeMetricFamily("embedrock_unseen_share", "Of all values since the start.", labels=["column"])
        for column, count in values.items():
            shares.add_metric([column], unseen[column] / max(count, 1))
        return [*metrics.values(), shares]


def page() -> bytes:
    _AllWorkers(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    return generate_latest(registry)
