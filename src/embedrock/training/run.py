"""Runs a training job from data to a saved model."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from embedrock import arguments, backends, checkpoint
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.rules import LATEST
from embedrock.data.dataset.encoding import spool_labelled
from embedrock.data.dataset.preparation import prepare
from embedrock.data.messages import quote
from embedrock.data.sources.decimal_marks import ASK
from embedrock.data.sources.options import FILE_OPTIONS, Data, FileOptions
from embedrock.data.sources.source import Source, open_source
from embedrock.embedding.site import Site
from embedrock.embedding.step.exchange import ALONE, Exchange, all_or_none
from embedrock.errors import InvalidArgumentError
from embedrock.models import stored
from embedrock.models.folder import RunFolder, read_run
from embedrock.models.listener import Listener, Silent
from embedrock.models.metrics import AUC, Metrics
from embedrock.models.model import Model
from embedrock.models.scorer import Scorer
from embedrock.models.settings import Settings
from embedrock.options import flag, naming_keywords
from embedrock.report.page import render_report
from embedrock.training import ranks
from embedrock.training.learner import Learner
from embedrock.training.loop import Loop, Progress
from embedrock.training.options import CHECKPOINT_EVERY, Job, explain_settings, resume_options, split_options
from embedrock.training.recipe import Recipe


def train(
    files: Data,
    *,
    valid: Data = None,
    test: Data = None,
    out: AnyPath | None = None,
    resume: bool = False,
    checkpoint_every: float = CHECKPOINT_EVERY,
    decimal: str | None = None,
    device: str = "cpu",
    **options: Any,
) -> Model:
    """Train a model on files or on data in memory, as `embedrock train` does.

    Nothing is printed. What the command would warn of is a Python warning, and is listed in `results["warnings"]`.

    Args:
        files: A file, a folder of them, or a list of either. Or a pandas or Polars frame, an Arrow table or stream, a
            dict of columns, or a list of dicts.
        valid: Rows in such a form, for early stopping and calibration. By default, a tenth of `files` is held out.
        test: Rows to measure the final model on.
        out: A folder for the model, its checkpoints and an HTML report. By default, nothing is saved.
        resume: Whether to continue the run in `out`, with the options that it had.
        checkpoint_every: The seconds between checkpoints within an epoch.
        decimal: The decimal mark, "." or ",", for files that leave it open.
        device: "cpu", "cuda" or "reference".
        **options: The command's flags for files, columns, the model and training, with underscores:
            `header=False`, `label="click"`, `ignore=["id"]`, `multi={"genres": "|"}`, `layers=[400, 400]`.
    Returns:
        The model of the epoch that did best on the validation rows.
    Raises:
        InvalidArgumentError: An option or the data is bad, `out` holds something else, or training diverged.
        OSError: The model cannot be saved.
    Example:
        >>> with open("clicks.csv", "w") as file:
        ...     print("click,site", *(f"{i % 2},site{i % 4}" for i in range(400)), sep="\\n", file=file)
        >>> er.train("clicks.csv", model="fm", dim=4, epochs=2).results["epochs"]
        2
    """
    with naming_keywords():
        job = Job(files, valid, test, out, resume, checkpoint_every, device, options | {"decimal": decimal})
        return run(job, Listener())


def run(job: Job, listener: Listener, exchange: Exchange = ALONE) -> Model:
    """Carry out a job. All ranks of `exchange` call this, and the first reports to its `listener`."""
    if job.resume and job.out is None:
        raise InvalidArgumentError("--resume needs --out, the folder of the run to continue.")
    arguments.number("--checkpoint-every", job.checkpoint_every, at_least=0)
    backends.get_backend(job.device)  # an unknown device should fail before the files are read
    with ranks.claim(exchange, job.out) as run_folder:
        with all_or_none(exchange):
            prepared = _Run(job, run_folder, listener if exchange.rank == 0 else Silent(), exchange)
        return prepared.finish()


class _Run:
    """Reads every file when it is built, so that a bad one costs seconds and not hours. `finish` then trains."""

    def __init__(self, job: Job, run_folder: RunFolder, listener: Listener, exchange: Exchange) -> None:
        self._job, self._folder, self._listener, self._exchange = job, run_folder, listener, exchange
        self._site = Site(job.device, exchange=exchange)
        self._warnings: list[str] = []
        self._started = time.perf_counter()
        with all_or_none(exchange):
            if job.resume and exchange.rank == 0:
                run_folder.discard_damaged(self._warn)
        self._source = run_folder.newest() if job.resume else None
        if job.resume and self._source is None:
            self._warn(f"{run_folder.path} holds no run to resume, so training starts from the beginning.")
        self._must_discard = self._source is None  # whatever an earlier run left unfinished
        self._choices, settings, self._reading, earlier = self._read_options()

        reading, encoding = (functools.partial(listener.progress, stage) for stage in ("reading", "encoding"))
        open_data = functools.partial(
            open_source, options=FileOptions(**self._reading), warn=self._warn, advance=reading
        )
        train = open_data(job.files)
        valid, test = (None if data is None else open_data(data) for data in (job.valid, job.test))
        self._paths = {"train": train.paths, "valid": valid.paths if valid else [], "test": test.paths if test else []}
        self._warn_of_leaks(train, [source for source in (valid, test) if source])

        self._dataset = prepare(train, valid, self._choices, seed=settings.seed, advance=encoding, earlier=earlier)
        self._values = None if self._dataset.values is None else self._dataset.values.copy
        self._test = None if test is None else spool_labelled(test, self._dataset.encoder)
        self._rows = {
            "train": len(self._dataset.train),
            "valid": sum(map(len, self._dataset.valid)),
            "test": sum(map(len, self._test or ())),
        }
        self._recipe = Recipe.of(settings, self._rows["train"], len(self._dataset.encoder.features))
        self._settings = self._recipe.settings
        self._reading_seconds = time.perf_counter() - self._started
        listener.columns(dataclasses.asdict(self._dataset.encoder.labels[0]), self._dataset.summaries)
        listener.splits(self._paths, self._rows)

    def _read_options(self) -> tuple[ColumnChoices, Settings, dict[str, Any], Schema | None]:
        """Return the options that were given, or those of the run that is resumed, with its schema if that is old."""
        given = {name: value for name, value in self._job.options.items() if value is not None}
        reading = {name: given[name] for name in given.keys() & FILE_OPTIONS}
        if self._source is None:
            choices, settings = split_options(given)
            explain_settings(given, settings, self._warn, self._listener.tell)
            return choices, settings, reading, None
        with checkpoint.reading(self._source) as reader:
            model, run = stored.read_section(reader), reader.section(stored.RUN_SECTION)
        before, schema = model["settings"] | run["choices"], Schema.from_stored(model)
        if "label" in given:
            before["label"] = before["label"] or model["label"]["name"]  # naming what was guessed changes nothing
        reading = run.get("reading", {"decimal": None if model["decimal"] == ASK else model["decimal"]}) | reading
        return *resume_options(before, given, self._folder.path), reading, None if schema.rules is LATEST else schema

    def _warn_of_leaks(self, train: Source, measured: list[Source]) -> None:
        trained_on = set()
        for part in train.parts:
            if part.identity in trained_on and self._job.valid is None:
                self._warn(f"{part.path} is given twice, so the rows that are held out are also trained on.")
            trained_on.add(part.identity)
        for part in (part for source in measured for part in source.parts if part.identity in trained_on):
            self._warn(f"{part.path} is also a training file, so what is measured on it is too good.")

    def finish(self) -> Model:
        ranks.check_same(self._exchange, "rows", [self._dataset.fingerprint, self._rows["test"]])
        options = self._settings, self._choices, self._job.out is None, self._source
        ranks.check_same(self._exchange, "options", repr(options))
        learner, progress = self._train()
        self._warn_of_validation(progress.best_valid)
        scored = Scorer(learner.parts).score(self._dataset.valid if self._test is None else self._test)
        results = self._results(learner, progress, None if self._test is None else learner.parts.task.measure(scored))
        if self._job.out is not None:
            page = render_report(results, scored) if self._exchange.rank == 0 else None
            self._save(self._folder.path, learner, progress, results=results)
            if page is not None:
                self._folder.write_report(page)
                self._folder.discard_unfinished()
        return Model(learner.parts, results, self._listener)

    def _train(self) -> tuple[Learner, Progress]:
        """Return the learner of the best epoch, and the progress of the whole run."""
        learner, progress = self._start() if self._source is None else self._resume(self._source)
        every = None if self._job.out is None else self._job.checkpoint_every
        Loop(self._dataset, self._folder, self._listener, self._save, every).run(learner, progress)
        if progress.stalls or progress.epoch_steps:
            del learner  # two sets of tables may not fit in memory
            learner = self._load(self._folder.best)
        return learner, progress

    def _warn_of_validation(self, metrics: Metrics) -> None:
        if metrics.get(AUC.name, 1) is None:
            self._warn(
                "The validation rows all have the same label, so they say little about which epoch is best, and "
                "probabilities are not calibrated. Give --valid rows of both labels."
            )

    def _start(self) -> tuple[Learner, Progress]:
        learner = Learner.new(self._dataset, self._recipe, self._site)
        learner.parts.values = self._values
        for names in learner.parts.counted_columns:
            self._listener.tell(f"The network also gets label counts for {' with '.join(map(quote, names))}.")
        if self._exchange.rank == 0 and self._folder.newest() not in (None, self._folder.path):
            self._warn(
                f"Starting afresh in {self._folder.path}, where --resume would have continued an unfinished run. "
                "That run is kept until this one's first checkpoint."
            )
        return learner, Progress()

    def _resume(self, source: Path) -> tuple[Learner, Progress]:
        before = read_run(source)
        if before["fingerprint"] != self._dataset.fingerprint:
            raise InvalidArgumentError(
                f"--resume: these are not the training rows and validation rows of the run in {self._folder.path}. "
                "Give the same files and --valid, or leave --resume out to train afresh."
            )
        learner, progress = self._load(source), Progress(**before["progress"])
        if source == self._folder.path:
            self._save(self._folder.best, learner, progress)
            if limits := progress.limits_reached(self._settings):
                flags = " and ".join(map(flag, limits))
                self._warn(f"The run in {source} has finished, so nothing is trained. Raise {flags} to continue it.")
        elif progress.history and not checkpoint.exists(self._folder.best):  # it was damaged, so this takes its place
            progress.best_epoch = len(progress.history)
            progress.history[-1]["valid"] = learner.parts.task.measure(learner.validate(self._dataset.valid))
            self._save(self._folder.best, learner, progress)
        return learner, progress

    def _results(self, learner: Learner, progress: Progress, test: Metrics | None) -> dict[str, Any]:
        return {
            "model": self._settings.model,
            "files": {split: [Path(path).name for path in paths] for split, paths in self._paths.items()},
            "label": dataclasses.asdict(self._dataset.encoder.labels[0]),
            "rows": self._rows,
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
            "columns": self._dataset.summaries,
            "history": progress.history,
            "warnings": self._warnings,
            "label_counts": learner.parts.counted_columns,
        }

    def _save(self, path: Path, learner: Learner, progress: Progress, **more: Any) -> None:
        if self._must_discard:  # no sooner, so that a forgotten --resume can still be put right with Ctrl-C
            with all_or_none(self._exchange):
                if self._exchange.rank == 0:
                    self._folder.discard_unfinished()
            self._must_discard = False
        parts = {"progress": dataclasses.asdict(progress), "choices": dataclasses.asdict(self._choices)}
        parts["reading"] = self._reading
        stored.save(path, learner.parts, {"fingerprint": self._dataset.fingerprint, **parts, **more})

    def _load(self, path: Path) -> Learner:
        parts, _ = stored.load(path, self._site)
        parts.settings, parts.values = self._settings, self._values  # which --resume may have changed
        return Learner(parts, self._recipe)

    def _warn(self, message: str) -> None:
        self._warnings.append(self._listener.phrase(message))
        self._listener.warn(message)
