"""Chooses the `Source` for the data that a user passes."""

from embedrock.data.messages import Advance, Warn
from embedrock.data.sources.chunks import Source
from embedrock.data.sources.files import Files
from embedrock.data.sources.paths import Paths, expand
from embedrock.errors import InvalidArgumentError


def open_source(data: Paths, *, warn: Warn, decimal: str | None = None, advance: Advance | None = None) -> Source:
    """Check that `data` exists, and return its source. Nothing is read until its chunks are."""
    if decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"--decimal is '.' or ',', not {decimal!r}.")
    return Files(expand(data, warn), warn, decimal, advance)
