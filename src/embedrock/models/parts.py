"""Defines `ModelParts`, which is all that a model consists of."""

from dataclasses import dataclass

import numpy as np

from embedrock.data.columns.encoder import Encoder
from embedrock.data.dataset.examples import Examples
from embedrock.embedding.step.interface import Engine, Prepared
from embedrock.models.dense import DenseVariables
from embedrock.models.layout import TableLayout
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task


@dataclass
class ModelParts:
    """A `Scorer` predicts with these, and a `Learner` trains them. Each rank has a copy of all but the tables."""

    encoder: Encoder
    settings: Settings
    task: Task
    dense: DenseVariables
    engine: Engine

    def __post_init__(self) -> None:
        self.layout = TableLayout(self.encoder, self.settings)
        self.num_parameters = self.layout.num_parameters + sum(map(np.size, self.dense.groups["parameters"].values()))

    def prepare(self, examples: Examples) -> tuple[Examples, Prepared]:
        """Take this rank's part of a batch that all ranks have, and prepare its ids for the engine."""
        rank, size = self.engine.exchange.rank, self.engine.exchange.size
        own = examples if size == 1 else next(examples.cut([len(examples) * r // size for r in (rank, rank + 1)]))
        return own, self.engine.prepare(self.layout.batch(own))
