"""Holds the arguments of a run, and checks its options against each other and against a run that is resumed."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.messages import Warn
from embedrock.data.sources.options import FILE_OPTIONS, Data
from embedrock.errors import InvalidArgumentError
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.settings import CLASSIC, Settings
from embedrock.options import check_known, flag, show_option

CHECKPOINT_EVERY = 300  # seconds
_COLUMN_OPTIONS = {field.name for field in dataclasses.fields(ColumnChoices)}
_SETTINGS = {field.name for field in dataclasses.fields(Settings)}
_LIMITS = {"epochs", "patience", "keep_values"}
_OF_THE_ROWS = {"time", "group", "weight", "negative_rate", "min_count", "ignore", "refit", "seed"}
_MAY_CHANGE = {
    "--resume": _LIMITS,
    "--init-model": _LIMITS | _OF_THE_ROWS | {"batch_size", "learning_rate", "table_rate", "linear_rate"},
}


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `train`."""

    files: Data
    valid: Data = None
    test: Data = None
    out: str | os.PathLike[str] | None = None
    resume: bool = False
    checkpoint_every: float = CHECKPOINT_EVERY
    device: str = "cpu"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    init_model: str | os.PathLike[str] | None = None
    callback: Callable[[dict[str, Any]], bool | None] | None = None


def split_options(options: Mapping[str, Any]) -> tuple[ColumnChoices, Settings]:
    check_known(options, _COLUMN_OPTIONS | _SETTINGS | FILE_OPTIONS)
    choices = ColumnChoices(**{name: value for name, value in options.items() if name in _COLUMN_OPTIONS})
    given = {name: value for name, value in options.items() if name in _SETTINGS}
    architecture = ARCHITECTURES[Settings(model=given.get("model", "lr")).model]
    settings = Settings(**{**architecture.defaults, **given})
    if bool(architecture.items) != bool(choices.item):
        raise InvalidArgumentError("--model two-tower and --item go together: the second names the column to retrieve.")
    if settings.model == "din" and not choices.sequence:
        raise InvalidArgumentError("--model din attends over a sequence. Name one, as in --sequence 'history=item'.")
    return choices, settings


def explain_settings(given: Mapping[str, Any], settings: Settings, warn: Warn, tell: Callable[[str], None]) -> None:
    """Say which of the `given` options select the classic recipe, and which have no effect."""
    classic, idle = settings.classic_flags, given.keys() & ARCHITECTURES[settings.model].idle_settings
    for name in sorted(idle):
        but = ", but to select the classic recipe" * (flag(name) in classic and settings.model != "lr")
        warn(f"{flag(name)} has no effect on --model {settings.model}{but}.")
    if classic:
        tell(f"Training follows the classic recipe of release 0.1.0, because of {classic[0]}.")
    if settings.recipe == CLASSIC:
        if str(given.get("recipe", CLASSIC)).lower() != CLASSIC:
            warn(f"--recipe has no effect beside {(classic or ['--model lr'])[0]}, which selects the classic recipe.")
        elif given.get("label_counts") and "label_counts" not in idle:
            warn("--label-counts has no effect on the classic recipe.")


def take_over(
    stored: Mapping[str, Any], given: Mapping[str, Any], by: str, run: Path
) -> tuple[ColumnChoices, Settings]:
    """Return the options of the run in the folder `run`, for the flag `by`. Most that are `given` must agree."""
    before, after = split_options(stored), split_options({**stored, **given})
    for old, new in zip(before, after, strict=True):
        for name, value in vars(old).items():
            if value != getattr(new, name) and name not in _MAY_CHANGE[by]:
                raise InvalidArgumentError(
                    f"{by}: the run in {run} has {flag(name)} {show_option(value)}, not "
                    f"{show_option(getattr(new, name))}. Leave the flag out, or leave {by} out to train afresh."
                )
    return after
