"""Expands the paths that a user gives into a list of files, and reads the partition that a file belongs to."""

import functools
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from embedrock import lazy
from embedrock.data.messages import Warn, quote_all
from embedrock.errors import InvalidArgumentError

STANDARD_INPUT = "-"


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
            if not (files := _files_in(path, warn) if (is_folder := path.is_dir()) else [path]):
                raise InvalidArgumentError(
                    f"{path} has no files with content. Folders inside it are read only if named like country=de."
                )
            folder = path.absolute() if is_folder else path.absolute().parent
            for table in dict.fromkeys([folder, *folder.parents[: len(_partition_folders(folder))]]):
                (live, removed), names = read_log(table), {file.name for file in files}
                if names & removed or (is_folder and live is not None and names - live):
                    raise _holds_deleted_rows(
                        table, "Delta", ", as deltalake.DeltaTable(path).to_pyarrow_table() makes"
                    )
                if is_folder and (table / ".hoodie").is_dir():
                    raise _holds_deleted_rows(table, "Hudi", "")
        except OSError as error:
            raise InvalidArgumentError(f"{error.filename} cannot be read: {error.strerror}.") from error
        for file in files:
            found.append(
                ("./-" if str(file) == STANDARD_INPUT else str(file), len(file.parents) - len(path.parents) - is_folder)
            )
    if not found:
        raise InvalidArgumentError("No file or row was given.")
    return found


def _files_in(folder: Path, warn: Warn) -> list[Path]:
    """List a folder's files, or else those of its partitions. Markers such as Spark's _SUCCESS are no data."""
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


def _read_delta_log(table: Path) -> tuple[set[str] | None, set[str]]:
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
