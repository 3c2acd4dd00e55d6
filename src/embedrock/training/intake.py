"""Reads and encodes all the data of a run, before any training."""

import dataclasses
import functools

import numpy as np

from embedrock.data.columns.kinds.clock import HOUR
from embedrock.data.columns.labels import BinaryLabel
from embedrock.data.columns.vocabulary import RARE
from embedrock.data.dataset.encoding import spool_labelled
from embedrock.data.dataset.fitting import Earlier
from embedrock.data.dataset.preparation import Dataset, prepare
from embedrock.data.dataset.storage import HeldOut
from embedrock.data.messages import Warn, once, plural
from embedrock.data.sources.options import FileOptions
from embedrock.data.sources.source import Source, open_source
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange
from embedrock.models.listener import Listener
from embedrock.training.learner import Validation
from embedrock.training.options import Job
from embedrock.training.start import Start


class Intake:
    """Holds the `dataset`, the `whole` of it and the validation rows if there is to be a refit, and the test rows."""

    def __init__(self, job: Job, start: Start, listener: Listener, exchange: Exchange) -> None:
        settings, choices, warn = start.settings, start.choices, once(listener.warn)
        reading, encoding = (functools.partial(listener.progress, stage) for stage in ("reading", "encoding"))
        open_data = functools.partial(
            open_source, options=FileOptions(**start.reading), warn=warn, advance=reading, exchange=exchange
        )
        train = open_data(job.files)
        valid, test = (None if data is None else open_data(data) for data in (job.valid, job.test))
        self.paths = {"train": train.paths, "valid": valid.paths if valid else [], "test": test.paths if test else []}
        _warn_of_leaks(train, valid, test, warn)
        both = dataclasses.replace(train, parts=train.parts + (valid.parts if valid else []))
        if settings.refit and not all(part.is_repeatable for part in both.parts + (test.parts if test else [])):
            raise InvalidArgumentError("--refit reads the data twice, so that cannot come from a pipe or a stream.")

        prepared = functools.partial(prepare, choices=choices, seed=settings.seed, advance=encoding)
        self.dataset, self.whole = prepared(train, valid, earlier=start.earlier), None
        encoder = self.dataset.encoder
        rate, is_random = settings.negative_rate or 1, not (valid or choices.time)
        if rate < 1 and (encoder.has_several_labels or not isinstance(encoder.labels[0], BinaryLabel)):
            raise InvalidArgumentError("--negative-rate needs a single label that is binary.")
        luck = _luck(self.dataset) if rate < 1 and is_random and not encoder.asides.weight else 1
        has_new_hours = _has_new_hours(self.dataset)
        self.validation = Validation(luck / rate, centres_on_training=has_new_hours, is_random=is_random)
        if has_new_hours and not (settings.refit or valid):
            warn("--time: the last hours of the day are all held out, so the model does not learn them. Pass --refit.")
        held = self.dataset.valid if encoder.item and not (settings.refit or valid) else ()
        if lost := sum(np.count_nonzero(x.ids[:, encoder.item_place] == RARE) for x in held):
            warn(
                f"The items of {plural(int(lost), 'held-out row')} are in no other, so only --refit can recommend them."
            )
        self.test = None if test is None else spool_labelled(test, encoder)
        self._final_test = self.test
        if settings.refit:
            earlier = start.earlier if start.predecessor else Earlier(encoder, moments=self.dataset.moments)
            quiet = dataclasses.replace(both, warn=lambda message: None)  # all has been said
            self.whole = prepared(
                quiet, valid and dataclasses.replace(valid, warn=quiet.warn), earlier=earlier, trains_on_all=True
            )
            if test:
                self._final_test = spool_labelled(dataclasses.replace(test, warn=quiet.warn), self.whole.encoder)
        self.rows = {"train": len(self.dataset.train), "valid": self.dataset.valid.rows}
        self.rows["test"] = self.test.rows if self.test else 0
        listener.columns(encoder.describe_labels(), self.dataset.summaries)
        listener.splits(self.paths, self.rows)

    def measured(self, dataset: Dataset) -> tuple[HeldOut, float]:
        """Return the test rows, or else the validation rows, as `dataset` encodes them. Add the negatives' weight."""
        test = self._final_test if dataset is self.whole else self.test
        return (test, 1) if test else (dataset.valid, self.validation.negative_weight)


def _luck(dataset: Dataset) -> float:
    """Return the odds of a positive in the rows that were held out at random, over those in all rows.

    Calibration would copy that chance, so their negatives are weighted to undo it.
    """
    positives, rows = sum(float(x.labels[:, 0].sum()) for x in dataset.valid), dataset.valid.rows
    mean = (positives + dataset.means[0] * len(dataset.train)) / (rows + len(dataset.train))
    return positives / (rows - positives) * (1 - mean) / mean if 0 < positives < rows else 1


def _has_new_hours(dataset: Dataset) -> bool:
    """Tell whether most validation rows are from hours of the day that training lacks, as those of one day are."""
    for place, column in enumerate(dataset.encoder.used):
        if column.kind is HOUR:
            known = next(dataset.train.epoch(0)).ids[:, place]  # a sample
            return bool(np.mean(np.concatenate([~np.isin(x.ids[:, place], known) for x in dataset.valid])) > 0.5)
    return False


def _warn_of_leaks(train: Source, valid: Source | None, test: Source | None, warn: Warn) -> None:
    trained_on = set()
    for part in train.parts:
        if part.identity in trained_on and valid is None:
            warn(f"{part.path} is given twice, so the rows that are held out are also trained on.")
        trained_on.add(part.identity)
    for part in (part for source in (valid, test) if source for part in source.parts if part.identity in trained_on):
        warn(f"{part.path} is also a training file, so what is measured on it is too good.")
