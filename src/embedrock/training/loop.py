"""The training loop: epochs, falling rates, early stopping and checkpoints."""

import copy
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedrock.data.dataset.preparation import Dataset
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import from_first
from embedrock.models.folder import RunFolder
from embedrock.models.listener import Listener
from embedrock.models.metrics import Metrics
from embedrock.models.settings import Settings
from embedrock.training.feed import feed
from embedrock.training.learner import Learner, Validation

_STEPS_AN_ASKING = 16  # how often ranks ask the first one whether a checkpoint is due


@dataclass
class Progress:
    """Records how far a run has come. Resuming needs only this and the model."""

    steps: int = 0
    examples: int = 0
    seconds: float = 0.0  # in training steps and in fetching their batches
    epoch_steps: int = 0  # of the epoch under way
    epoch_loss: float = 0.0
    rate_scale: float = 1.0
    best_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def stalls(self) -> int:
        """The epochs since the best one."""
        return len(self.history) - self.best_epoch

    @property
    def best_valid(self) -> Metrics:
        metrics: Metrics = self.history[self.best_epoch - 1]["valid"]
        return metrics

    def limits_reached(self, settings: Settings) -> list[str]:
        """List the settings whose limits training has reached."""
        reached = {"epochs": len(self.history), "patience": self.stalls}
        return [name for name in reached if reached[name] >= getattr(settings, name)]


@dataclass(frozen=True)
class Loop:
    dataset: Dataset
    folder: RunFolder
    listener: Listener
    save: Callable[[Path, Learner, Progress], None]
    checkpoint_every: float | None  # seconds; None keeps no checkpoint but that of the best epoch

    def run(
        self, learner: Learner, progress: Progress, validation: Validation, stops: Callable[..., Any] | None
    ) -> None:
        """Train until the epochs or the patience run out, or `stops` says so. The best epoch is in `folder.best`."""
        while not progress.limits_reached(learner.recipe.settings):
            self._train_epoch(learner, progress)
            epoch, task = len(progress.history) + 1, learner.parts.task
            scored = learner.validate(self.dataset, validation)
            _check_finite(scored.predictions.sum(), epoch, learner)
            train = task.training_metrics(progress.epoch_loss / sum(self.dataset.label_weights))
            _end_epoch(learner, progress, {"epoch": epoch, "train": train, "valid": task.measure(scored)})
            if progress.stalls == 0:
                self.save(self.folder.best, learner, progress)
            elif self.checkpoint_every is not None:
                self.save(self.folder.latest, learner, progress)
            self.listener.epoch(progress.history[-1])
            if stops and stops(copy.deepcopy(progress.history[-1])):
                break

    def repeat(self, learner: Learner, first: Progress) -> None:
        """Train up to the best epoch of the `first` run, at the rates that it had."""
        progress = Progress()
        for record in first.history[: first.best_epoch]:
            self._train_epoch(learner, progress)
            _end_epoch(learner, progress, record)

    def _train_epoch(self, learner: Learner, progress: Progress) -> None:
        epoch, size = len(progress.history) + 1, learner.recipe.batch_size
        if progress.history and not progress.epoch_steps:  # between epochs, the model holds the average
            learner.shift(to_average=False)
        total = math.ceil(len(self.dataset.train) / size)
        every, exchange = self.checkpoint_every, learner.parts.engine.exchange
        period = _STEPS_AN_ASKING if exchange.size > 1 and every and every >= 1 else 1
        saved = clock = time.perf_counter()
        for inputs in itertools.islice(feed(self.dataset, learner, progress.history), progress.epoch_steps, None):
            loss = learner.step(inputs, progress.steps + 1, progress.rate_scale)
            _check_finite(loss, epoch, learner)
            progress.steps += 1
            progress.examples += inputs.whole_size
            progress.epoch_steps += 1
            progress.epoch_loss += loss
            progress.seconds += time.perf_counter() - clock
            if every is not None and progress.steps % period == 0 and from_first(exchange, clock - saved >= every):
                self.save(self.folder.latest, learner, progress)
                saved = time.perf_counter()
            self.listener.progress(f"epoch {epoch}", progress.epoch_steps / total)
            clock = time.perf_counter()
        learner.shift(to_average=True)


def _end_epoch(learner: Learner, progress: Progress, record: dict[str, Any]) -> None:
    def merit(metrics: Metrics) -> list[float]:
        return learner.recipe.merit(learner.parts.task.merits(metrics))

    if not progress.history or merit(record["valid"]) > merit(progress.best_valid):
        progress.best_epoch = record["epoch"]
    progress.history.append(record)
    progress.epoch_steps, progress.epoch_loss = 0, 0.0
    if progress.stalls:
        progress.rate_scale *= learner.recipe.decay


def _check_finite(value: float, epoch: int, learner: Learner) -> None:
    if not math.isfinite(value):
        flags = "--table-rate or --learning-rate" if learner.recipe.settings.table_rate else "--learning-rate"
        raise InvalidArgumentError(f"Training diverged in epoch {epoch}. Lower {flags}.")
