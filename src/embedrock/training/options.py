"""Holds the arguments of a run, and checks its options against each other and against a run that is resumed."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.sources.options import FILE_OPTIONS, Data
from embedrock.errors import InvalidArgumentError
from embedrock.models.settings import Settings
from embedrock.options import check_known, flag, show_option

CHECKPOINT_EVERY = 300  # seconds
_COLUMN_OPTIONS = {field.name for field in dataclasses.fields(ColumnChoices)}
_SETTINGS = {field.name for field in dataclasses.fields(Settings)}
_MAY_CHANGE_ON_RESUME = ("epochs", "patience")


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


def split_options(options: Mapping[str, Any]) -> tuple[ColumnChoices, Settings]:
    check_known(options, _COLUMN_OPTIONS | _SETTINGS | FILE_OPTIONS)
    choices = ColumnChoices(**{name: value for name, value in options.items() if name in _COLUMN_OPTIONS})
    return choices, Settings(**{name: value for name, value in options.items() if name in _SETTINGS})


def resume_options(stored: Mapping[str, Any], given: Mapping[str, Any], run: Path) -> tuple[ColumnChoices, Settings]:
    """Return the options of the run in the folder `run`. Those that are `given` again must agree with them."""
    before, after = split_options(stored), split_options({**stored, **given})
    for old, new in zip(before, after, strict=True):
        for name, value in vars(old).items():
            if value != getattr(new, name) and name not in _MAY_CHANGE_ON_RESUME:
                raise InvalidArgumentError(
                    f"--resume: the run in {run} has {flag(name)} {show_option(value)}, not "
                    f"{show_option(getattr(new, name))}. Leave the flag out, or leave --resume out to train afresh."
                )
    return after
