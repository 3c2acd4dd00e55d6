"""Defines the `Listener`, through which a run reports warnings and progress. Only the command line prints."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from embedrock.keywords import as_keywords


class Listener:
    """Issues warnings through Python's `warnings`, and ignores the rest. The command line overrides every method."""

    def phrase(self, message: str) -> str:
        """Put a message, which names flags, in the terms of whoever listens."""
        return as_keywords(message)

    def warn(self, message: str) -> None:
        warnings.warn(self.phrase(message), stacklevel=2)

    def tell(self, message: str) -> None:
        """Report something that needs no action."""

    def progress(self, stage: str, share: float) -> None:
        """Report that `share` of the work of `stage` is done."""

    def columns(self, labels: Mapping[str, Any], columns: Sequence[Mapping[str, Any]]) -> None:
        """Report the inferred labels and columns, in the form of `Model.results`."""

    def splits(self, paths: Mapping[str, Sequence[str]], rows: Mapping[str, int]) -> None:
        """Report the files that were read. The keys are "train", "valid" and "test"."""

    def epoch(self, record: Mapping[str, Any]) -> None:
        """Report the end of an epoch, with its entry in the history."""


class Silent(Listener):
    """Reports nothing. It serves the ranks after the first, which would only repeat its warnings."""

    def warn(self, message: str) -> None:
        pass
