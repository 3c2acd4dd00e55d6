"""How a run tells of itself. This layer never prints."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any


class Listener:
    """Raises warnings as Python's own, and ignores the rest. The command line overrides all of it."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def progress(self, stage: str, share: float) -> None:
        """`share` of the work of `stage` is done."""

    def columns(self, label: Mapping[str, Any], columns: Sequence[Mapping[str, Any]]) -> None:
        """The columns have been typed. The arguments are as in `Model.results`."""

    def splits(self, paths: Mapping[str, Sequence[str]], rows: Mapping[str, int]) -> None:
        """The files have been read. The keys are "train", "valid" and "test"."""

    def epoch(self, record: Mapping[str, Any]) -> None:
        """An epoch has ended, with this entry of the history."""


class Silent(Listener):
    """For the ranks after the first, which would only repeat it."""

    def warn(self, message: str) -> None:
        pass
