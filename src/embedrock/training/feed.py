"""Turns an epoch's examples into the inputs of its steps, on another thread."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embedrock.data.columns.vocabulary import RARE
from embedrock.data.dataset.examples import Examples, in_batches
from embedrock.data.dataset.preparation import Dataset
from embedrock.data.parallel import map_ahead
from embedrock.models.parts import Inputs
from embedrock.training.counting import Folds, labelled
from embedrock.training.learner import Learner

_EXAMPLES_A_TASK = 1 << 14  # handing over each batch alone would cost more than making it


def feed(dataset: Dataset, learner: Learner, history: Sequence[Mapping[str, Any]]) -> Iterator[Inputs]:
    """Yield the inputs of every step of the epoch that follows those in `history`."""
    parts, size, epoch = learner.parts, learner.recipe.batch_size, len(history) + 1
    folds = [Folds(counts, labelled(dataset.train.epoch(epoch), dataset)) for counts in parts.counts]
    rate = parts.settings.negative_rate  # the metrics are those of the full stream
    means = [mean / (mean + (1 - mean) / rate) if rate and rate < 1 else mean for mean, _ in dataset.moments]
    unexplained = min([1, *(parts.task.unexplained(record["valid"], means) for record in history)])
    dropout = learner.recipe.id_dropout * unexplained  # the less noise labels have, the more it would cost
    random = np.random.default_rng([parts.settings.seed, epoch])

    def prepare(step: int, examples: Examples) -> Inputs:
        numbers = [each.numbers(examples.ids, step * size) for each in folds]
        return parts.inputs(
            _dropped(examples, dropout, random) if dropout else examples, numbers, dataset.weights_of(examples)
        )

    batches = enumerate(in_batches(dataset.train.epoch(epoch), size))
    tasks = iter(lambda: list(itertools.islice(batches, _EXAMPLES_A_TASK // size + 1)), [])
    for prepared in map_ahead(lambda task: list(itertools.starmap(prepare, task)), tasks, most_threads=1):
        yield from prepared


def _dropped(examples: Examples, rate: float, random: np.random.Generator) -> Examples:
    """Replace values, and whole lists, with the row of unseen values, which so learns what to do without them."""
    ids, lists = (random.random(x.shape, np.float32) < rate for x in (examples.ids, examples.lengths))
    items = np.where(np.repeat(lists, examples.lengths.ravel()), RARE, examples.items)
    return replace(examples, ids=np.where(ids, RARE, examples.ids), items=items)
