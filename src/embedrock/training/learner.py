"""Defines the `Learner`, which trains a model one batch at a time, on any engine."""

from collections.abc import Iterable

import numpy as np

from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.preparation import Dataset
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.step.exchange import all_or_none
from embedrock.models.dense import DenseVariables, Pace
from embedrock.models.layout import TableLayout
from embedrock.models.metrics import Scored
from embedrock.models.parts import Inputs, ModelParts
from embedrock.models.scorer import Scorer
from embedrock.models.settings import AVERAGED
from embedrock.models.tasks import TASKS
from embedrock.training.choosing import choose
from embedrock.training.counting import count, labelled
from embedrock.training.ranks import from_first
from embedrock.training.recipe import Recipe
from embedrock.training.replica import step_together


class Learner:
    """Trains `parts` in place.

    With several ranks, all pass the same batches and each works on its own part of them. So no rank runs out of data
    before another, and their number changes the result only through rounding, dropout and batch norm.
    """

    def __init__(self, parts: ModelParts, recipe: Recipe) -> None:
        self.parts, self.recipe = parts, recipe

    @classmethod
    def new(cls, dataset: Dataset, recipe: Recipe, site: Site) -> "Learner":
        """Start from a model that makes the best constant prediction."""
        encoder, settings, (moments,) = dataset.encoder, recipe.settings, dataset.moments
        task, bias = TASKS[encoder.labels[0].task].initial(moments.mean, moments.deviation)
        features = TableLayout(encoder, settings).features(recipe.table_optimizers())
        with all_or_none(site.exchange):
            chosen = choose(dataset) if settings.label_counts and settings.layers and site.exchange.rank == 0 else []
        chosen = from_first(site.exchange, chosen)
        with all_or_none(site.exchange):
            counts = [count(each, lambda: labelled(dataset.train.epoch(0), moments)) for each in chosen]
            dense = DenseVariables(settings, task, len(encoder.features), site.device, len(counts), bias)
        engine = site.create(EngineSpec(features, settings.seed))
        return cls(ModelParts(encoder, settings, task, counts, dense, engine), recipe)

    def step(self, inputs: Inputs, number: int, rate_scale: float) -> float:
        """Train on one batch, as the step of that `number` from 1. Return its summed loss, in the label's units."""
        parts, engine = self.parts, self.parts.engine
        prepared, (rate, table_rates) = engine.prepare(inputs.batch), self.recipe.rates(rate_scale)
        pace = Pace(np.int64(number), np.float32(rate), np.float32(self.recipe.fading(number)))
        if engine.exchange.size == 1:
            loss, gradient = parts.dense.step(engine.lookup(prepared), inputs.counts, inputs.targets, pace)
        else:
            loss, gradient = step_together(parts.dense, engine.exchange, engine.lookup(prepared), inputs, pace)
        engine.update([(prepared, gradient, 1.0)], engine.state.rates.resolve(table_rates))
        return parts.task.in_label_units(loss)

    def shift(self, *, to_average: bool) -> None:
        """Replace the weights with their moving average, if the recipe has one, or undo that."""
        if self.recipe.settings.recipe == AVERAGED:
            self.parts.dense.shift(sign := 1 if to_average else -1)
            self.parts.engine.state.change("shift", sign)

    def validate(self, examples: Iterable[Examples]) -> Scored:
        """Calibrate the predictions on these examples, and then score them."""
        labels, outputs = Scorer(self.parts).outputs(examples)
        self.parts.task = self.parts.task.calibrated(labels, outputs)
        return Scored(labels, self.parts.task.predict(outputs))
