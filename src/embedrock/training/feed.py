"""Turns an epoch's examples into the inputs of its steps, routed and ready, on another thread."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from embedrock.backends.threads import get_num_threads
from embedrock.data.columns.vocabulary import FIRST_VALUE, RARE
from embedrock.data.dataset.examples import Examples, share_of
from embedrock.data.dataset.preparation import Dataset
from embedrock.data.parallel import map_ahead
from embedrock.exchange import gather
from embedrock.models.catalogue import Catalogue
from embedrock.models.parts import Inputs
from embedrock.training.counting import Folds, labelled
from embedrock.training.learner import Learner

_EXAMPLES_A_TASK = 1 << 14  # handing over each batch alone would cost more than making it


def feed(dataset: Dataset, learner: Learner, history: Sequence[Mapping[str, Any]]) -> Iterator[Inputs]:
    """Yield the inputs of every step of the epoch that follows those in `history`."""
    parts, encoder, size, epoch = learner.parts, dataset.encoder, learner.recipe.batch_size, len(history) + 1
    folds = [Folds(counts, labelled(dataset.train.epoch(epoch), dataset)) for counts in parts.counts]
    rate = parts.settings.negative_rate  # the metrics are those of the full stream
    means = [mean / (mean + (1 - mean) / rate) if rate and rate < 1 else mean for mean, _ in dataset.moments]
    unexplained = min([1, *(parts.task.unexplained(record["valid"], means) for record in history)])
    dropout = learner.recipe.id_dropout * unexplained  # the less noise labels have, the more it would cost
    random = np.random.default_rng([parts.settings.seed, epoch])

    def prepare(step: int, batch: tuple[Examples, int]) -> Inputs:
        (examples, whole_size), engine = batch, parts.engine
        rows = share_of(whole_size, engine.exchange)
        own = _dropped(examples, rows, whole_size, dropout, random) if dropout else examples
        weights = [] if (found := dataset.weights_of(examples)) is None else [found]
        ids, extras = parts.towers[0].inputs(own.narrowed(encoder, encoder.for_queries) if encoder.item else own)
        extras = [each.numbers(examples.ids, step * size + rows.start) for each in folds] + extras
        if not parts.catalogue:
            targets = parts.task.targets(encoder.unpack(own.labels)[0])
            return Inputs([engine.prepare(ids)], [extras], [targets, *weights], whole_size)
        positives = examples.ids[:, encoder.item_place] - FIRST_VALUE
        items, corrections = _sample(parts.catalogue, positives, len(dataset.train), size, random)
        item_ids, item_extras = parts.towers[1].inputs(parts.catalogue.take(items))
        prepared = [engine.prepare(ids), engine.prepare(item_ids)]
        return Inputs(prepared, [extras, item_extras], [(items, corrections), *weights], whole_size)

    batches = enumerate(dataset.train.batches(epoch, size))
    # Beside one thread, another would take its core in bursts. Ranks must agree, since reading ahead fetches rows.
    if min(gather(parts.engine.exchange, get_num_threads())) == 1:
        yield from itertools.starmap(prepare, batches)
        return
    tasks = iter(lambda: list(itertools.islice(batches, _EXAMPLES_A_TASK // size + 1)), [])
    for prepared in map_ahead(lambda task: list(itertools.starmap(prepare, task)), tasks, most_threads=1):
        yield from prepared


def _sample(
    catalogue: Catalogue, positives: np.ndarray, rows: int, uniform: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add `uniform` random items to a batch's own. Return them, and the logarithm of how often each is expected."""
    items = np.concatenate([positives, random.integers(len(catalogue), size=uniform, dtype=np.int32)])
    expected = len(positives) * catalogue.counts[items] / rows + uniform / len(catalogue)
    return items, np.log(expected, dtype=np.float32)


def _dropped(examples: Examples, rows: range, whole_size: int, rate: float, random: np.random.Generator) -> Examples:
    """Replace values, and whole lists, with the row of unseen values, which so learns what to do without them.

    The examples are these `rows` of a batch. Numbers are drawn for all of it, so that the ranks draw as one process.
    """
    draws = (random.random((whole_size, x.shape[1]), np.float32) for x in (examples.ids, examples.lengths))
    ids, lists = (x[rows.start : rows.stop] < rate for x in draws)
    items = np.where(np.repeat(lists, examples.lengths.ravel()), RARE, examples.items)
    return replace(examples, ids=np.where(ids, RARE, examples.ids), items=items)
