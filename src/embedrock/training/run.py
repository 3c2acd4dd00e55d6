"""Runs a training job from data to a saved model."""

import contextlib
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from embedrock import arguments, backends, checkpoint
from embedrock.data.dataset.preparation import Dataset
from embedrock.data.messages import plural, quote
from embedrock.embedding.site import Site
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Exchange, all_or_none, check_same
from embedrock.models import stored
from embedrock.models.diagnostics import diagnose
from embedrock.models.folder import RunFolder
from embedrock.models.listener import Listener, Silent
from embedrock.models.metrics import AUC, Metrics, Scored
from embedrock.models.model import Model
from embedrock.models.retrieval import scorer_of
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task
from embedrock.options import flag
from embedrock.report.page import render_report
from embedrock.training import ranks
from embedrock.training.choosing import Features
from embedrock.training.intake import Intake
from embedrock.training.learner import Learner
from embedrock.training.listeners import Noting
from embedrock.training.loop import Loop, Progress
from embedrock.training.options import Job
from embedrock.training.recipe import Lineage, Recipe
from embedrock.training.start import Start


def run(job: Job, listener: Listener, exchange: Exchange = ALONE) -> Model:
    """Carry out a job. All ranks of `exchange` call this, and the first reports to its `listener`."""
    if job.resume and job.out is None:
        raise InvalidArgumentError("--resume needs --out, the folder of the run to continue.")
    arguments.number("--checkpoint-every", job.checkpoint_every, at_least=0)
    backends.get_backend(job.device)  # an unknown device should fail before the files are read
    with ranks.claim(exchange, job.out) as run_folder, contextlib.ExitStack() as files:
        with all_or_none(exchange):
            prepared = _Run(job, run_folder, listener if exchange.rank == 0 else Silent(), exchange, files)
        return prepared.finish()


class _Run:
    """Reads every file when it is built, so that a bad one costs seconds and not hours. `finish` then trains."""

    def __init__(
        self, job: Job, folder: RunFolder, listener: Listener, exchange: Exchange, files: contextlib.ExitStack
    ) -> None:
        self._job, self._folder, self._listener, self._exchange = job, folder, Noting(listener), exchange
        self._site, self._warn = Site(job.device, exchange=exchange), self._listener.warn
        self._started = time.perf_counter()
        with all_or_none(exchange):
            if job.resume and exchange.rank == 0:
                folder.discard_damaged(self._warn)
        self._start = Start(job, folder, self._listener, files)
        self._must_discard = self._start.source is None  # whatever an earlier run left unfinished
        start, given = self._start, [x is None for x in (job.valid, job.test, job.out)]
        check_same(
            exchange,
            "options",
            repr([start.settings, start.choices, sorted(start.reading.items()), start.source, given]),
        )
        self._data = Intake(job, self._start, self._listener, exchange)
        self._recipe = self._recipe_for(self._start.settings, self._data.dataset)
        self._settings, self._reading_seconds = self._recipe.settings, time.perf_counter() - self._started

    def _recipe_for(self, settings: Settings, dataset: Dataset) -> Recipe:
        lineage = self._start.predecessor.lineage if self._start.predecessor else Lineage()
        return Recipe.of(settings, len(dataset.train), len(dataset.encoder.features), lineage, self._exchange.size)

    def finish(self) -> Model:
        data = self._data
        if self._is_done():
            parts, run = stored.load(self._folder.path, self._site)
            return Model(parts, run["results"], self._listener.inner)
        previous = self._measure_predecessor()
        learner, progress = self._train()
        self._warn_of_validation(progress.best_valid)
        dataset, looked = data.dataset, None if data.test else self._look_at(learner, data.dataset)
        if data.whole:
            task, pairs = learner.parts.task, [counts.features for counts in learner.parts.counts]
            del learner  # two sets of tables may not fit in memory
            dataset, learner = data.whole, self._refit(data.whole, task, pairs, progress)
        scored, diagnostics = looked or self._look_at(learner, dataset)
        results = self._results(learner, dataset, progress, learner.parts.task.measure(scored) if data.test else None)
        results["diagnostics"] = diagnostics | {"previous": previous}
        if self._job.out is not None:
            page = render_report(results, scored) if self._exchange.rank == 0 else None
            rows = learner.recipe.lineage.rows + len(dataset.train)
            last = {"results": results, "rows": rows, "moments": dataset.moments, "digest": self._data.dataset.digest}
            self._save(self._folder.path, learner, progress, dataset.waiting, **last)
            if page is not None:
                self._folder.write_report(page)
                self._folder.discard_unfinished()
        return Model(learner.parts, results, self._listener.inner)

    def _is_done(self) -> bool:
        """Tell whether `--resume` has found a finished run that cannot go on. Refuse rows other than its own."""
        start, path, fingerprint = self._start, self._folder.path, self._data.dataset.fingerprint
        repeats = start.predecessor and start.predecessor.run.get("digest") == self._data.dataset.digest
        is_own = self._job.resume and start.is_in_place and not start.source  # it may be this very run's result
        if start.run.get("fingerprint", fingerprint) != fingerprint or (
            is_own and not (repeats or self._job.init_model)
        ):
            raise InvalidArgumentError(
                f"--resume: these are not the training rows and validation rows of the run in {path}. "
                "Give the same files and --valid, or leave --resume out to train afresh."
            )
        if (is_own and repeats) or (start.source == path and self._settings.refit):
            self._warn(f"The run in {path} has finished, and cannot be changed, so nothing is trained.")
            return True
        if repeats:
            self._warn("The model of --init-model was last trained on these very rows, so they now count twice.")
        return False

    def _measure_predecessor(self) -> Metrics | None:
        if (predecessor := self._start.predecessor) is None:
            return None
        examples, factor = self._data.measured(self._data.dataset)
        return predecessor.measure(examples, self._data.dataset.encoder, factor, self._site)

    def _look_at(self, learner: Learner, dataset: Dataset) -> tuple[Scored, dict[str, Any]]:
        """Score the test rows, or else the validation rows. Columns are shuffled only for a report."""
        examples, factor = self._data.measured(dataset)
        scored = scorer_of(learner.parts).score(examples).with_negatives_times(factor)
        return scored, diagnose(learner.parts, examples, scored, factor, shuffles=self._job.out is not None)

    def _train(self) -> tuple[Learner, Progress]:
        """Return the learner of the best epoch, and the progress of the whole run."""
        learner, progress = self._begin() if self._start.source is None else self._resume(self._start.source)
        every = None if self._job.out is None else self._job.checkpoint_every
        loop = Loop(self._data.dataset, self._folder, self._listener, self._save, every)
        loop.run(learner, progress, self._data.validation, self._job.callback)
        if progress.stalls or progress.epoch_steps:
            del learner  # two sets of tables may not fit in memory
            learner = self._load(self._folder.best)
        return learner, progress

    def _refit(self, dataset: Dataset, task: Task, pairs: list[Features], progress: Progress) -> Learner:
        """Train again on all the rows. None are left to show overconfidence, so the first `task`'s scale stays."""
        self._listener.tell(f"Training again with the validation rows, for {plural(progress.best_epoch, 'epoch')}.")
        recipe = self._recipe_for(self._settings, dataset)
        learner = Learner.new(dataset, recipe, self._site, self._start.predecessor, pairs, task)
        Loop(dataset, self._folder, self._listener, self._save, None).repeat(learner, progress)
        learner.centre(dataset, self._data.validation)
        return learner

    def _warn_of_validation(self, metrics: Metrics) -> None:
        for name, own in metrics.get("labels", {"": metrics}).items():
            if own.get(AUC.name, 1) is None:
                which = name and f" {quote(name)}, or lack it"
                self._warn(
                    f"The validation rows all have the same label{which}, so they say little "
                    "about which epoch is best, and probabilities are not calibrated. Give --valid rows of both labels."
                )

    def _begin(self) -> tuple[Learner, Progress]:
        learner = Learner.new(self._data.dataset, self._recipe, self._site, self._start.predecessor)
        for names in learner.parts.counted_columns:
            self._listener.tell(f"The network also gets label counts for {' with '.join(map(quote, names))}.")
        if self._exchange.rank == 0 and self._folder.newest() not in (None, self._folder.path):
            self._warn(
                f"Starting afresh in {self._folder.path}, where --resume would have continued an unfinished run. "
                "That run is kept until this one's first checkpoint."
            )
        return learner, Progress()

    def _resume(self, source: Path) -> tuple[Learner, Progress]:
        learner, progress = self._load(source), Progress(**self._start.run["progress"])
        if source == self._folder.path:
            self._save(self._folder.best, learner, progress)
            if limits := progress.limits_reached(self._settings):
                flags = " and ".join(map(flag, limits))
                self._warn(f"The run in {source} has finished, so nothing is trained. Raise {flags} to continue it.")
        elif progress.history and not checkpoint.exists(self._folder.best):  # it was damaged, so this takes its place
            progress.best_epoch = len(progress.history)
            progress.history[-1]["valid"] = learner.parts.task.measure(
                learner.validate(self._data.dataset, self._data.validation)
            )
            self._save(self._folder.best, learner, progress)
        return learner, progress

    def _results(self, learner: Learner, dataset: Dataset, progress: Progress, test: Metrics | None) -> dict[str, Any]:
        return {
            "model": self._settings.model,
            "files": {split: [Path(path).name for path in paths] for split, paths in self._data.paths.items()},
            **dataset.encoder.describe_labels(),
            "rows": self._data.rows,
            "valid": progress.best_valid,
            "test": test,
            "epochs": len(progress.history),
            "best_epoch": progress.best_epoch,
            "parameters": learner.parts.num_parameters,
            "examples_per_second": progress.examples / progress.seconds,
            "seconds": {
                "reading": self._reading_seconds,
                "training": progress.seconds,
                "total": time.perf_counter() - self._started,
            },
            "settings": dataclasses.asdict(self._settings) | {"layers": list(self._settings.layers)},
            "columns": dataset.summaries,
            "history": progress.history,
            "warnings": self._listener.warnings,
            "label_counts": learner.parts.counted_columns,
        }

    def _save(self, path: Path, learner: Learner, progress: Progress, rare: Any = None, **more: Any) -> None:
        if self._must_discard:  # no sooner, so that a forgotten --resume can still be put right with Ctrl-C
            with all_or_none(self._exchange):
                if self._exchange.rank == 0:
                    self._folder.discard_unfinished()
            self._must_discard = False
        run = {"progress": dataclasses.asdict(progress), "choices": dataclasses.asdict(self._start.choices), **more}
        run |= {"reading": self._start.reading, "fingerprint": self._data.dataset.fingerprint}
        if predecessor := self._start.predecessor:
            run |= {"init_model": os.path.abspath(predecessor.path), "init_identity": predecessor.identity}
        stored.save(path, learner.parts, run, rare or {})

    def _load(self, path: Path) -> Learner:
        (parts, _), values = stored.load(path, self._site), self._data.dataset.values
        parts.settings, parts.values = self._settings, values.copy if values else None  # --resume may change them
        return Learner(parts, self._recipe)
