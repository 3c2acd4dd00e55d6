"""Defines the `Learner`, which trains a model one batch at a time, on any engine."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.preparation import Dataset
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.embedding.step.exchange import all_or_none
from embedrock.models import tasks
from embedrock.models.dense import DenseVariables, Pace
from embedrock.models.layout import TableLayout
from embedrock.models.metrics import Scored
from embedrock.models.parts import Inputs, ModelParts
from embedrock.models.scorer import Scorer
from embedrock.models.settings import AVERAGED
from embedrock.models.tasks import Task
from embedrock.training.choosing import Features, choose
from embedrock.training.continuing import Predecessor
from embedrock.training.counting import Labelled, count, labelled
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
    def new(
        cls,
        dataset: Dataset,
        recipe: Recipe,
        site: Site,
        predecessor: Predecessor | None = None,
        pairs: list[Features] | None = None,
        task: Task | None = None,
    ) -> "Learner":
        """Start from the `predecessor`, or else from the best constant prediction. A refit gives `pairs` and `task`."""
        encoder, settings, exchange = dataset.encoder, recipe.settings, site.exchange
        if pairs is None and not predecessor:
            with all_or_none(exchange):
                pairs = choose(dataset) if settings.label_counts and settings.layers and exchange.rank == 0 else []
            pairs = from_first(exchange, pairs)
        with all_or_none(exchange):
            rows = functools.partial(_rows_of, dataset)
            if predecessor:
                _, _, first_task, before, dense = predecessor.all_but_tables(site.device)
                counts = [count(each.features, rows, each) for each in before]
                dense.restart_average()
            else:
                (first_task, biases), counts = _first_task(dataset), [count(each, rows) for each in pairs or ()]
                dense = DenseVariables(settings, first_task, len(encoder.features), site.device, len(counts), biases)
        spec = EngineSpec(TableLayout(encoder, settings).features(recipe.table_optimizers()), settings.seed)
        engine = predecessor.grown(spec, site) if predecessor else site.create(spec)
        values = dataset.values.copy if dataset.values else None
        return cls(ModelParts(encoder, settings, task or first_task, counts, dense, engine, values), recipe)

    def step(self, inputs: Inputs, number: int, rate_scale: float) -> float:
        """Train on one batch, as the step of that `number` from 1. Return its summed loss, in the label's units."""
        parts, engine = self.parts, self.parts.engine
        prepared, (rate, table_rates) = engine.prepare(inputs.batch), self.recipe.rates(rate_scale)
        pace = Pace(
            np.int64(self.recipe.lineage.steps + number), np.float32(rate), np.float32(self.recipe.fading(number))
        )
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

    def validate(self, examples: Iterable[Examples], negative_weight: float) -> Scored:
        """Calibrate the predictions on these examples, and then score them."""
        outputs = Scorer(self.parts).outputs(examples).with_negatives_times(negative_weight)
        self.parts.task = self.parts.task.calibrated(outputs, math.log(self.parts.settings.negative_rate or 1))
        return outputs._replace(predictions=self.parts.task.predict(outputs.predictions))


def _rows_of(dataset: Dataset) -> Iterator[Labelled]:
    return labelled(dataset.train.epoch(0), dataset)


def _first_task(dataset: Dataset) -> tuple[Task, list[float]]:
    labels = dataset.encoder.labels
    each = {x.name: tasks.initial(x.task, *moments) for x, moments in zip(labels, dataset.moments, strict=True)}
    own, biases = {name: task for name, (task, _) in each.items()}, [bias for _, bias in each.values()]
    return tasks.Several(tasks=own) if dataset.encoder.has_several_labels else own[labels[0].name], biases
