"""The options of a run, which are the command's flags for columns and for the model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embedrock.data.choices import ColumnChoices
from embedrock.data.messages import Warn
from embedrock.errors import InvalidArgumentError
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.describing import show_option
from embedrock.models.settings import Settings, flag

_COLUMN_OPTIONS = {field.name for field in dataclasses.fields(ColumnChoices)}
OPTIONS = _COLUMN_OPTIONS | {field.name for field in dataclasses.fields(Settings)}
_MAY_CHANGE_ON_RESUME = ("epochs", "patience")


def split_options(options: Mapping[str, Any]) -> tuple[ColumnChoices, Settings]:
    if unknown := sorted(options.keys() - OPTIONS):
        raise InvalidArgumentError(f"There is no option {unknown[0]!r}. There are {', '.join(sorted(OPTIONS))}.")
    choices = ColumnChoices(**{name: value for name, value in options.items() if name in _COLUMN_OPTIONS})
    return choices, Settings(**{name: value for name, value in options.items() if name not in _COLUMN_OPTIONS})


def resume_options(stored: Mapping[str, Any], given: Mapping[str, Any], run: Path) -> tuple[ColumnChoices, Settings]:
    """An option that is not given is what it was in the folder `run`, and one that is given must agree."""
    before, after = split_options(stored), split_options({**stored, **given})
    for old, new in zip(before, after, strict=True):
        for name, value in vars(old).items():
            if value != getattr(new, name) and name not in _MAY_CHANGE_ON_RESUME:
                raise InvalidArgumentError(
                    f"--resume: the run in {run} has {flag(name)} {show_option(value)}, not "
                    f"{show_option(getattr(new, name))}. Leave the flag out, or leave --resume out to train afresh."
                )
    return after


def warn_of_idle_options(given: Mapping[str, Any], model: str, warn: Warn) -> None:
    for name in sorted(given.keys() & ARCHITECTURES[model].idle_settings):
        warn(f"{flag(name)} has no effect on --model {model}.")
