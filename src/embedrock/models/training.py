"""From files to a trained model, in one call."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embedrock import arguments, backends, checkpoint
from embedrock.checkpoint.folder import AnyPath
from embedrock.data.choices import ColumnChoices
from embedrock.data.dataset import Dataset, prepare, spool_labelled
from embedrock.data.files import Files
from embedrock.data.numbers import ASK
from embedrock.data.paths import Paths
from embedrock.errors import InvalidArgumentError
from embedrock.models import folder
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.folder import RunFolder
from embedrock.models.learner import Learner
from embedrock.models.listener import Listener, Silent
from embedrock.models.loop import Loop, Progress
from embedrock.models.metrics import Metrics
from embedrock.models.model import Model
from embedrock.models.options import resume_options, split_options, warn_of_idle_options
from embedrock.models.ranks import Ranks
from embedrock.models.settings import Settings, flag
from embedrock.models.stored import read_section

_NEAR_CHANCE = 0.55  # an AUC


def train(
    files: Paths,
    *,
    valid: Paths | None = None,
    test: Paths | None = None,
    out: AnyPath | None = None,
    resume: bool = False,
    checkpoint_every: float = 300,
    decimal: str | None = None,
    device: str = "cpu",
    **options: Any,
) -> Model:
    """Train a model on one file or many, as `embedrock train` does, and return it.

    `options` are the command's flags for columns and for the model, with underscores: `label="click"`,
    `ignore=["id"]`, `multi={"genres": "|"}`, `model="dcnv2"`, `layers=[400, 400]`. Nothing is printed; what the
    command would warn of is a Python warning, and is listed in `results["warnings"]`.
    """
    return run(Job(files, valid, test, out, resume, checkpoint_every, decimal, device, options), Listener())


@dataclass(frozen=True)
class Job:
    """The arguments of `train`."""

    files: Paths
    valid: Paths | None = None
    test: Paths | None = None
    out: AnyPath | None = None
    resume: bool = False
    checkpoint_every: float = 300
    decimal: str | None = None
    device: str = "cpu"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def run(job: Job, listener: Listener, ranks: Ranks | None = None) -> Model:
    ranks = ranks or Ranks()
    if job.resume and job.out is None:
        raise InvalidArgumentError("--resume needs --out, the folder of the run to continue.")
    arguments.number("--checkpoint-every", job.checkpoint_every, at_least=0)
    backends.get_backend(job.device)  # an unknown device should fail before the files are read
    with ranks.claim(job.out) as run_folder:
        with ranks.together():
            prepared = _Run(job, run_folder, listener if ranks.is_first else Silent(), ranks)
        return prepared.finish()


class _Run:
    """Making one reads every file, so that a fault in any of them costs seconds and not hours. `finish` trains."""

    def __init__(self, job: Job, run_folder: RunFolder, listener: Listener, ranks: Ranks) -> None:
        self._job, self._folder, self._listener, self._ranks = job, run_folder, listener, ranks
        self._warnings: list[str] = []
        self._started = time.perf_counter()
        self._source = run_folder.newest() if job.resume else None
        if job.resume and self._source is None:
            self._warn(f"{run_folder.path} holds no run to resume, so training starts from the beginning.")
        self._must_discard = self._source is None  # whatever an earlier run left unfinished
        self._choices, settings, decimal = self._read_options()

        reading, encoding = (functools.partial(listener.progress, stage) for stage in ("reading", "encoding"))
        open_files = functools.partial(Files, warn=self._warn, decimal=decimal, advance=reading)
        train = open_files(job.files)
        valid, test = (None if paths is None else open_files(paths) for paths in (job.valid, job.test))
        self._paths = {"train": train.paths, "valid": valid.paths if valid else [], "test": test.paths if test else []}
        self._warn_of_leaks()

        self._dataset = prepare(train, valid, self._choices, seed=settings.seed, warn=self._warn, advance=encoding)
        self._test = None if test is None else spool_labelled(test, self._dataset.encoder, self._warn)
        self._rows = {
            "train": len(self._dataset.train),
            "valid": sum(map(len, self._dataset.valid)),
            "test": sum(map(len, self._test or ())),
        }
        self._settings = settings.completed(self._rows["train"], len(self._dataset.encoder.features))
        self._reading_seconds = time.perf_counter() - self._started
        listener.columns(dataclasses.asdict(self._dataset.encoder.label), _describe_columns(self._dataset))
        listener.splits(self._paths, self._rows)

    def _read_options(self) -> tuple[ColumnChoices, Settings, str | None]:
        """The options, and the decimal mark."""
        given = {name: value for name, value in self._job.options.items() if value is not None}
        if self._source is None:
            choices, settings = split_options(given)
            warn_of_idle_options(given, settings.model, self._warn)
            return choices, settings, self._job.decimal
        with checkpoint.reading(self._source) as reader:
            model = read_section(reader)
            stored = model["settings"] | reader.section(folder.RUN_SECTION)["choices"]
        if "label" in given:
            stored["label"] = stored["label"] or model["label"]["name"]  # naming what was guessed changes nothing
        flagged_mark = None if model["decimal"] == ASK else model["decimal"]
        return *resume_options(stored, given, self._folder.path), self._job.decimal or flagged_mark

    def _warn_of_leaks(self) -> None:
        trained_on = set()
        for path in self._paths["train"]:
            if os.path.realpath(path) in trained_on and not self._paths["valid"]:
                self._warn(f"{path} is given twice, so the rows that are held out are also trained on.")
            trained_on.add(os.path.realpath(path))
        for path in self._paths["valid"] + self._paths["test"]:
            if os.path.realpath(path) in trained_on:
                self._warn(f"{path} is also a training file, so what is measured on it is too good.")

    def finish(self) -> Model:
        self._ranks.check_same("rows", [self._dataset.fingerprint, self._rows["test"]])
        self._ranks.check_same("options", repr((self._settings, self._choices, self._job.out is None, self._source)))
        learner, progress = self._train()
        self._warn_of_validation(progress.best_valid)
        scored = learner.score(self._dataset.valid if self._test is None else self._test)
        results = self._results(learner, progress, None if self._test is None else scored.metrics())
        if self._job.out is not None:
            from embedrock.models.report import render_report  # Matplotlib takes most of a second to import

            page = render_report(results, scored) if self._ranks.is_first else None
            self._save(self._folder.path, learner, progress, results=results)
            if page is not None:
                self._folder.write_report(page)
                self._folder.discard_unfinished()
        return Model(learner, results, self._listener)

    def _train(self) -> tuple[Learner, Progress]:
        """The model of the best epoch, and the progress of the whole run."""
        learner, progress = self._start() if self._source is None else self._resume(self._source)
        every = None if self._job.out is None else self._job.checkpoint_every
        loop = Loop(
            dataset=self._dataset,
            folder=self._folder,
            listener=self._listener,
            ranks=self._ranks,
            save=self._save,
            checkpoint_every=every,
        )
        loop.run(learner, progress)
        if progress.stalls or progress.epoch_steps:
            del learner  # two sets of tables may not fit in memory
            learner = self._load(self._folder.best)
        return learner, progress

    def _warn_of_validation(self, metrics: Metrics) -> None:
        if "auc" not in metrics:
            return
        auc, settings = metrics["auc"], self._settings
        if auc is None:
            self._warn(
                "The validation rows all have the same label, so they say little about which epoch is best, and "
                "probabilities are not calibrated. Give --valid rows of both labels."
            )
        elif auc < _NEAR_CHANCE and settings.l2 and ARCHITECTURES[settings.model].vectors:
            # The penalty holds vectors at zero where no column predicts anything on its own.
            self._warn(
                f"A validation AUC of {auc:.3f} is close to chance. If the label depends only on combinations of "
                f"columns, --l2 {settings.l2:g} may be too strong: try --l2 0."
            )

    def _start(self) -> tuple[Learner, Progress]:
        learner = self._ranks.new_learner(self._dataset, self._settings, self._job.device)
        if self._ranks.is_first and self._folder.newest() not in (None, self._folder.path):
            self._warn(
                f"Starting afresh in {self._folder.path}, where --resume would have continued an unfinished run. "
                "That run is kept until this one's first checkpoint."
            )
        return learner, Progress()

    def _resume(self, source: Path) -> tuple[Learner, Progress]:
        stored = folder.read_run(source)
        if stored["fingerprint"] != self._dataset.fingerprint:
            raise InvalidArgumentError(
                f"--resume: these are not the training rows and validation rows of the run in {self._folder.path}. "
                "Give the same files and --valid, or leave --resume out to train afresh."
            )
        learner, progress = self._load(source), Progress(**stored["progress"])
        if source == self._folder.path:
            self._save(self._folder.best, learner, progress)
            if limits := progress.limits_reached(self._settings):
                flags = " and ".join(map(flag, limits))
                self._warn(f"The run in {source} has finished, so nothing is trained. Raise {flags} to continue it.")
        return learner, progress

    def _results(self, learner: Learner, progress: Progress, test: Metrics | None) -> dict[str, Any]:
        return {
            "model": self._settings.model,
            "files": {split: [Path(path).name for path in paths] for split, paths in self._paths.items()},
            "label": dataclasses.asdict(self._dataset.encoder.label),
            "rows": self._rows,
            "valid": progress.best_valid,
            "test": test,
            "epochs": len(progress.history),
            "best_epoch": progress.best_epoch,
            "parameters": learner.num_parameters,
            "examples_per_second": progress.examples / progress.seconds,
            "seconds": {
                "reading": self._reading_seconds,
                "training": progress.seconds,
                "total": time.perf_counter() - self._started,
            },
            "settings": dataclasses.asdict(self._settings) | {"layers": list(self._settings.layers)},
            "columns": _describe_columns(self._dataset),
            "history": progress.history,
            "warnings": self._warnings,
        }

    def _save(self, path: Path, learner: Learner, progress: Progress, **more: Any) -> None:
        if self._must_discard:  # no sooner, so that a forgotten --resume can still be put right with Ctrl-C
            with self._ranks.together():
                if self._ranks.is_first:
                    self._folder.discard_unfinished()
            self._must_discard = False
        parts = {"progress": dataclasses.asdict(progress), "choices": dataclasses.asdict(self._choices)}
        self._ranks.save(path, learner, {"fingerprint": self._dataset.fingerprint, **parts, **more})

    def _load(self, path: Path) -> Learner:
        learner = self._ranks.load(path, self._job.device)
        learner.settings = self._settings
        return learner

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        self._listener.warn(message)


def _describe_columns(dataset: Dataset) -> Sequence[dict[str, Any]]:
    encoder = dataset.encoder
    return [
        dataclasses.asdict(column)
        | dataclasses.asdict(dataset.summaries[column.name])
        | {"table_rows": 0 if column.kind == "ignored" else encoder.table_size(column)}
        for column in encoder.columns
    ]
