"""An engine's state as plain values. Every stored form is written from these and loaded through them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedrock.embedding.config import FeatureConfig

if TYPE_CHECKING:
    from embedrock.tpu_config import Configuration


class EngineSpec(NamedTuple):
    """What an engine is built from. It never changes."""

    features: Mapping[str, FeatureConfig]
    seed: int = 0
    tpu_config: Configuration | None = None


class TableSnapshot(NamedTuple):
    """Some rows of one table."""

    name: str
    rows: range
    """Their numbers in the whole table."""
    arrays: Mapping[str, Callable[[slice], np.ndarray]]
    """For "parameters" and each slot, a function that reads a slice of `rows`. So no table need fit in memory twice."""
    keys: Mapping[str, np.ndarray]
    """The arrays of its key map, if it has `DynamicKeys`."""
    step_count: int | None = None


class Snapshot(NamedTuple):
    """Some or all of an engine's tables, and its counters."""

    tables: Sequence[TableSnapshot]
    latest_rates: np.ndarray | None = None
    """The learning rate of each table's latest update, which resetting FTRL's slots needs."""
    dropped_ids: Mapping[str, int] = {}
