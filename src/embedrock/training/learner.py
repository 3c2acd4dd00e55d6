"""Defines the `Learner`, which trains a model one batch at a time, on any engine."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embedrock.data.dataset.examples import Examples, in_batches
from embedrock.data.dataset.preparation import Dataset
from embedrock.data.dataset.storage import HeldOut
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.exchange import all_or_none, from_first
from embedrock.models import tasks
from embedrock.models.catalogue import Catalogue
from embedrock.models.dense import DenseVariables
from embedrock.models.functions import Pace
from embedrock.models.layout import TableLayout, towers
from embedrock.models.metrics import Scored
from embedrock.models.parts import Inputs, ModelParts
from embedrock.models.retrieval import Retriever
from embedrock.models.scorer import Scorer
from embedrock.models.settings import AVERAGED
from embedrock.models.tasks import Task
from embedrock.training.choosing import Features, choose
from embedrock.training.continuing import Predecessor
from embedrock.training.counting import Labelled, count, labelled
from embedrock.training.recipe import Recipe
from embedrock.training.replica import start_step

_SAMPLE_ROWS = 200_000
_MOST_SEARCHES = 20_000  # after an epoch, since each scores every item


class Validation(NamedTuple):
    """Says what the validation rows stand for."""

    negative_weight: float  # how many negatives of the full stream each of theirs does
    centres_on_training: bool  # because they cover only a part of the day
    is_random: bool


class Learner:
    """Trains `parts` in place.

    With several ranks, each passes its own part of the same batch. So no rank runs out of data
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
                pairs = from_first(exchange, choose(dataset) if settings.label_counts and settings.layers else [])
        with all_or_none(exchange):
            rows = functools.partial(_rows_of, dataset)
            if predecessor:
                _, _, first_task, before, dense, catalogue = predecessor.all_but_tables(site.device)
                counts = [count(each.features, rows, each) for each in before]
                dense.restart_average()
            else:
                first_task, biases = _first_task(dataset, settings.negative_rate or 1)
                counts = [count(each, rows) for each in pairs or ()]
                signatures = [layout.signature for layout in towers(encoder, settings, len(counts))]
                dense, catalogue = DenseVariables(settings, first_task, signatures, site.device, biases), None
            catalogue = Catalogue.of(encoder, dataset.train.epoch(0), catalogue) if encoder.item else None
        spec = EngineSpec(TableLayout(encoder, settings).features(recipe.table_optimizers()), settings.seed)
        engine = predecessor.grown(spec, site) if predecessor else site.create(spec)
        values = dataset.values.copy if dataset.values else None
        return cls(ModelParts(encoder, settings, task or first_task, counts, dense, catalogue, engine, values), recipe)

    def step(self, inputs: Inputs, number: int, rate_scale: float) -> float:
        """Train on one batch, as the step of that `number` from 1. Return its summed loss, in the label's units."""
        parts, engine = self.parts, self.parts.engine
        rate, table_rates = self.recipe.rates(rate_scale)
        pace = Pace(
            np.int64(self.recipe.lineage.steps + number), np.float32(rate), np.float32(self.recipe.fading(number))
        )
        activations = [engine.lookup(each) for each in inputs.batches]
        if engine.exchange.size == 1:
            loss, gradients = parts.dense.step(activations, inputs.extras, inputs.targets, pace)
            finish = loss.__float__
        else:
            finish, gradients = start_step(parts.dense, engine.exchange, activations, inputs, pace)
        terms = [(*term, 1.0) for term in zip(inputs.batches, gradients, strict=True)]
        engine.update(terms, engine.state.rates.resolve(table_rates))
        return parts.task.in_label_units(finish())

    def shift(self, *, to_average: bool) -> None:
        """Replace the weights with their moving average, if the recipe has one, or undo that."""
        if self.recipe.settings.recipe == AVERAGED:
            self.parts.dense.shift(sign := 1 if to_average else -1)
            self.parts.engine.state.change("shift", sign)

    def validate(self, dataset: Dataset, how: Validation) -> Scored:
        """Calibrate the predictions on the validation rows, and then score those."""
        parts = self.parts
        if parts.catalogue:
            return Retriever(parts).score(_thinned(dataset.valid))
        outputs = Scorer(parts).outputs(dataset.valid).with_negatives_times(how.negative_weight)
        parts.task = parts.task.calibrated(outputs, math.log(parts.settings.negative_rate or 1))
        if how.centres_on_training:
            self.centre(dataset, how)
        return outputs._replace(predictions=parts.task.predict(outputs.predictions))

    def centre(self, dataset: Dataset, how: Validation) -> None:
        """Set the mean prediction by the validation rows if they stand for the future, and else by training rows."""
        rows = dataset.valid if not (how.centres_on_training or how.is_random) else _sample_of(dataset)
        if not self.parts.catalogue:
            outputs = (
                Scorer(self.parts).outputs(rows).with_negatives_times(1 / (self.parts.settings.negative_rate or 1))
            )
            self.parts.task = self.parts.task.centred(outputs)


def _sample_of(dataset: Dataset) -> Iterator[Examples]:
    return itertools.islice(in_batches(dataset.train.epoch(0), _SAMPLE_ROWS), 1)


def _thinned(examples: HeldOut) -> Iterator[Examples]:
    step = math.ceil(examples.rows / _MOST_SEARCHES)
    return (part.take(np.arange(0, len(part), step)) for part in examples)


def _rows_of(dataset: Dataset) -> Iterator[Labelled]:
    return labelled(dataset.train.epoch(0), dataset)


def _first_task(dataset: Dataset, negative_rate: float) -> tuple[Task, list[float]]:
    if dataset.encoder.item:
        return tasks.Retrieval(), []
    labels = dataset.encoder.labels
    each = {
        x.name: tasks.initial(x.task, *moments, math.log(negative_rate))
        for x, moments in zip(labels, dataset.moments, strict=True)
    }
    own, biases = {name: task for name, (task, _) in each.items()}, [bias for _, bias in each.values()]
    return tasks.Several(tasks=own) if dataset.encoder.has_several_labels else own[labels[0].name], biases
