"""Expands the paths that a user gives into a list of files."""

import os
from collections.abc import Sequence
from pathlib import Path

from embedrock.data.messages import Warn, quote_all
from embedrock.errors import InvalidArgumentError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def expand(paths: Paths, warn: Warn) -> list[str]:
    """Check that the paths exist, and return them in order, with each folder replaced by its files."""
    found = []
    for given in paths if isinstance(paths, list | tuple) else [paths]:
        if not isinstance(given, str | os.PathLike):
            raise InvalidArgumentError(
                f"Data is given as the path of a file, or a list of paths, but this is a {type(given).__name__}. "
                "Save a table as Parquet first."
            )
        path = Path(os.path.expanduser(given))  # unlike Path's, it leaves a name such as `~$data.csv` alone
        try:
            if not (os.fspath(given) and path.exists()):
                raise InvalidArgumentError(f"{os.fspath(given) or 'A file with an empty name'} does not exist.")
            found += _parts(path, warn) if path.is_dir() else [path]
        except OSError as error:
            raise InvalidArgumentError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not found:
        raise InvalidArgumentError("No file was given.")
    return [str(path) for path in found]


def _parts(folder: Path, warn: Warn) -> list[Path]:
    """List a folder's data files, without the markers (such as _SUCCESS) and empty parts that Spark leaves."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "_")))
    parts = [entry for entry in entries if entry.stat().st_size and entry.is_file()]
    if not parts:
        raise InvalidArgumentError(f"{folder} has no files with content, and folders inside it are not read.")
    if skipped := sorted(set(entries) - set(parts)):
        warn(f"{folder}: skipped the empty files or inner folders {quote_all(entry.name for entry in skipped)}.")
    return parts
