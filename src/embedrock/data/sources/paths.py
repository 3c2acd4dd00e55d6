"""Expands the paths that a user gives into a list of files, each with the partition that it belongs to."""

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


def expand(paths: Sequence[str | os.PathLike[str]], warn: Warn) -> list[tuple[str, dict[str, str | None]]]:
    """Check that the paths exist, and return them in order, with each folder replaced by its files."""
    found: list[tuple[str, dict[str, str | None]]] = []
    for given in paths:
        path = Path(os.path.expanduser(given))  # unlike Path's, it leaves a name such as `~$data.csv` alone
        try:
            if given == STANDARD_INPUT:
                found.append((STANDARD_INPUT, {}))
            elif not (os.fspath(given) and path.exists()):
                raise InvalidArgumentError(f"{os.fspath(given) or 'A file with an empty name'} does not exist.")
            elif not path.is_dir():
                found.append(("./-" if str(path) == STANDARD_INPUT else str(path), {}))
            elif files := _files_in(path, warn):
                _check_all_are_live(path, files)
                found += [(str(file), _partition(file.relative_to(path))) for file in files]
            else:
                raise InvalidArgumentError(
                    f"{path} has no files with content. Folders inside it are read only if named like country=de."
                )
        except OSError as error:
            raise InvalidArgumentError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not found:
        raise InvalidArgumentError("No file was given.")
    return found


def _files_in(folder: Path, warn: Warn) -> list[Path]:
    """List a folder's files, or else those of its partitions. Markers such as Spark's _SUCCESS are no data."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "_")))
    files = [entry for entry in entries if entry.stat().st_size and entry.is_file()]
    partitions = [entry for entry in entries if "=" in entry.name and entry.is_dir() and not files]
    if (files or partitions) and (skipped := sorted(set(entries) - {*files, *partitions})):
        warn(f"{folder}: skipped the empty files or inner folders {quote_all(entry.name for entry in skipped)}.")
    return files + [file for partition in partitions for file in _files_in(partition, warn)]


def _partition(file: Path) -> dict[str, str | None]:
    """Read the columns in a path such as `country=de/day=2/part-0.parquet`, as text."""
    if not file.parent.parts:
        return {}
    dataset = lazy.module("pyarrow.dataset")
    names = [unquote(folder.partition("=")[0]) for folder in file.parent.parts]
    hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    return dict.fromkeys(names) | dict(dataset.get_partition_keys(hive.parse(file.as_posix())))


def _check_all_are_live(folder: Path, files: list[Path]) -> None:
    """Refuse a Delta or Hudi table, or a partition of one, unless its log shows that it was only ever added to."""
    folder = folder.absolute()
    table = next(itertools.dropwhile(lambda path: "=" in path.name, [folder, *folder.parents]))
    for root in {folder, table}:
        if (root / ".hoodie").is_dir():
            raise _holds_deleted_rows(root, "Hudi", "")
        if (log := root / "_delta_log").is_dir() and not {file.name for file in files} <= _only_added(log):
            raise _holds_deleted_rows(root, "Delta", ": in Python, deltalake.DeltaTable(path).to_pyarrow_table()")


def _only_added(log: Path) -> set[str]:
    """Return the names of the files that a Delta log adds, or none if it removes anything or cannot be understood."""
    try:
        actions = [json.loads(line) for commit in log.glob("*.json") for line in commit.read_bytes().splitlines()]
        added = {Path(unquote(action["add"]["path"])).name for action in actions if "add" in action}
    except (ValueError, KeyError, TypeError):
        return set()
    return set() if any("remove" in action for action in actions) else added


def _holds_deleted_rows(root: Path, kind: str, how: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{root} is a {kind} table, whose files may hold deleted rows. Export its live rows to Parquet, or pass "
        f"them as a table{how}."
    )
