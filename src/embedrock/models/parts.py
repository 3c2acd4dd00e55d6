"""Defines `ModelParts`, which is all that a model consists of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedrock.data.columns import kept_values
from embedrock.data.columns.encoder import Encoder
from embedrock.embedding.step.interface import Engine, Prepared
from embedrock.models.catalogue import Catalogue
from embedrock.models.counts import LabelCounts
from embedrock.models.dense import DenseVariables
from embedrock.models.layout import TableLayout, towers
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task


class Inputs(NamedTuple):
    """Holds this rank's part of a batch."""

    batches: list[Prepared]  # of each tower
    extras: list[list[np.ndarray]]  # these two as `DenseVariables.step` takes them
    targets: list[Any]
    whole_size: int  # of all ranks' parts


@dataclass
class ModelParts:
    """A `Scorer` predicts with these, and a `Learner` trains them. Each rank has a copy of all but the tables."""

    encoder: Encoder
    settings: Settings
    task: Task
    counts: Sequence[LabelCounts]
    dense: DenseVariables
    catalogue: Catalogue | None  # of a two-tower model
    engine: Engine
    values: Callable[[], kept_values.Arrays] | None = None  # reads the text of the values, if it was kept

    def __post_init__(self) -> None:
        self.towers = towers(self.encoder, self.settings, len(self.counts))
        self.num_parameters = TableLayout(self.encoder, self.settings).num_parameters + sum(
            map(np.size, self.dense.groups["parameters"].values())
        )

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's prediction."""
        if self.catalogue:
            return (self.settings.dim,)
        return (len(self.encoder.labels),) * self.encoder.has_several_labels

    @property
    def prediction_names(self) -> list[str]:
        """The headings of the columns of predictions."""
        if self.catalogue:
            return [f"{self.task.prediction_name}{index}" for index in range(self.settings.dim)]
        return [label.name for label in self.encoder.labels] if self.output_shape else [self.task.prediction_name]

    @property
    def counted_columns(self) -> list[list[str]]:
        return [[self.encoder.features[feature].column.name for feature in each.features] for each in self.counts]
