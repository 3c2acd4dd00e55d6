"""Expands the paths that a user gives into a list of files, and reads the partition that a file belongs to."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from embedrock import lazy
from embedrock.data.messages import Warn, quote_all
from embedrock.errors import InvalidArgumentError

STANDARD_INPUT = "-"

_DeltaLog = tuple[set[str] | None, set[str]]


def expand(paths: Sequence[str | os.PathLike[str]], warn: Warn) -> list[tuple[str, int]]:
    """Check that the paths exist. Return their files in order, each with its depth in the folders that were walked."""
    found: list[tuple[str, int]] = []
    read_log = functools.cache(_read_delta_log)
    for given in paths:
        path = Path(os.path.expanduser(given))  # unlike Path's, it leaves a name such as `~$data.csv` alone
        try:
            if given == STANDARD_INPUT:
                found.append((STANDARD_INPUT, 0))
                continue
            if not (os.fspath(given) and path.exists()):
                raise InvalidArgumentError(f"{os.fspath(given) or 'A file with an empty name'} does not exist.")
            is_folder = path.is_dir()
            files = _files_in(path, warn) if is_folder else [path]
            if not files:
                raise InvalidArgumentError(
                    f"{path} has no files with content. Folders inside it are read only if named like country=de."
                )
            _check_no_deleted_rows(path, files, is_folder, read_log)
        except OSError as error:
            raise InvalidArgumentError(f"{error.filename} cannot be read: {error.strerror}.") from error
        for file in files:
            depth = len(file.parents) - len(path.parents) - 1 if is_folder else 0
            found.append(("./-" if str(file) == STANDARD_INPUT else str(file), depth))
    if not found:
        raise InvalidArgumentError("No file or row was given.")
    return found


def _files_in(folder: Path, warn: Warn) -> list[Path]:
    """List a folder's files, or else those of its partitions. Markers such as Spark's _SUCCESS are skipped."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "_")))
    files = [entry for entry in entries if entry.stat().st_size and entry.is_file()]
    partitions = [entry for entry in entries if "=" in entry.name and entry.is_dir() and not files]
    if (files or partitions) and (skipped := sorted(set(entries) - {*files, *partitions})):
        warn(f"{folder}: skipped the empty files or inner folders {quote_all(entry.name for entry in skipped)}.")
    return files + [file for partition in partitions for file in _files_in(partition, warn)]


def _partition_folders(folder: Path) -> list[str]:
    """List the names like `country=de` that a path ends with, from the innermost."""
    return list(itertools.takewhile(lambda name: "=" in name, reversed(folder.parts)))


def read_partition(file: str, depth: int | None) -> dict[str, str | None]:
    """Read the columns in a path such as `country=de/day=2/part-0.parquet`, as text, from its `depth` last folders."""
    if not (folders := _partition_folders(Path(file).absolute().parent)[:depth][::-1]):
        return {}
    dataset, names = lazy.module("pyarrow.dataset"), [unquote(folder.partition("=")[0]) for folder in folders]
    hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    return dict.fromkeys(names) | dict(dataset.get_partition_keys(hive.parse("/".join([*folders, ""]))))


def _check_no_deleted_rows(
    path: Path, files: list[Path], is_folder: bool, read_log: Callable[[Path], _DeltaLog]
) -> None:
    """Refuse files of a Delta or Hudi table that may hold deleted rows. The table may be above their partitions."""
    folder = path.absolute() if is_folder else path.absolute().parent
    names = {file.name for file in files}
    for table in dict.fromkeys([folder, *folder.parents[: len(_partition_folders(folder))]]):
        live, removed = read_log(table)
        if names & removed or (is_folder and live is not None and names - live):
            raise _holds_deleted_rows(table, "Delta", ", as deltalake.DeltaTable(path).to_pyarrow_table() makes")
        if is_folder and (table / ".hoodie").is_dir():
            raise _holds_deleted_rows(table, "Hudi", "")


def _read_delta_log(table: Path) -> _DeltaLog:
    """Return the names of the files that a folder's Delta log adds, or None if it has none, and those it removes."""
    if not os.path.isdir(log := table / "_delta_log"):
        return None, set()
    try:
        actions = [json.loads(line) for commit in log.glob("*.json") for line in commit.read_bytes().splitlines()]
        added, removed = (
            {Path(unquote(x[verb]["path"])).name for x in actions if verb in x} for verb in ("add", "remove")
        )
    except (ValueError, KeyError, TypeError):
        return set(), set()
    return added, removed


def _holds_deleted_rows(table: Path, kind: str, how: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{table} is a {kind} table, and these files may hold deleted rows. Export its live rows to Parquet, or pass "
        f"them in Python as an Arrow table{how}."
    )
