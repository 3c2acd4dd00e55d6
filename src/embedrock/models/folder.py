"""Manages the folders that hold models: a run's, and an export's.

A finished model is a checkpoint at its top, replaced in one step when a run succeeds. Until then the run keeps to
`unfinished/`, so a run that fails leaves an earlier model whole.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embedrock import checkpoint
from embedrock.checkpoint.folder import OWN_FILE, AnyPath, as_folder, create, own_files, storage_errors
from embedrock.data.messages import Warn
from embedrock.errors import InvalidArgumentError
from embedrock.models.stored import EXPORTED, RUN_SECTION, SECTION

REPORT = "report.html"
_UNFINISHED = "unfinished"
_MODEL, _EXPORT = "a model that training can continue from", "an export, which cannot be trained"


class RunFolder:
    def __init__(self, path: AnyPath) -> None:
        self.path = as_folder(path)
        self.unfinished = self.path / _UNFINISHED
        self.best, self.latest = self.unfinished / "best", self.unfinished / "latest"

    @classmethod
    @contextlib.contextmanager
    def claim(cls, out: AnyPath | None) -> Iterator["RunFolder"]:
        """Hold `out`, or a temporary folder, for one run. A folder made for a run that saved nothing is removed."""
        with contextlib.ExitStack() as stack:
            run = cls(stack.enter_context(tempfile.TemporaryDirectory(prefix="embedrock-")) if out is None else out)
            with storage_errors(f"Cannot use {run.path} for the model"):
                run._check_is_ours()
                if not run.path.exists():
                    stack.callback(_remove_if_empty, run.path)
                create(run.unfinished)
                descriptor = os.open(run.unfinished, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidArgumentError(f"Another run is training into {run.path}. Choose another --out.") from None
            except OSError:
                pass  # some network file systems have no locks
            stack.callback(_remove_if_empty, run.unfinished)
            yield run

    def _check_is_ours(self) -> None:
        if not self.path.is_dir():
            return
        foreign = [item for item in _contents(self.path) if item not in (_MODEL, _UNFINISHED)]
        ours = (self.best, self.latest)
        for path in self.unfinished.rglob("*"):
            is_saved = path.name == checkpoint.MANIFEST or OWN_FILE.fullmatch(path.name)
            if path not in ours and not (path.parent in ours and is_saved):
                foreign.append(str(path.relative_to(self.path)))
        if foreign:
            raise InvalidArgumentError(
                f"--out: {self.path} is not a model's folder: it holds {foreign[0]}. Choose a new or empty one."
            )

    def newest(self) -> Path | None:
        """Return the checkpoint that training can continue from, if there is one."""
        saved = [path for path in (self.best, self.latest) if checkpoint.exists(path)]
        if saved:
            return max(saved, key=lambda path: read_run(path)["progress"]["steps"])
        return self.path if checkpoint.exists(self.path) else None

    def discard_unfinished(self) -> None:
        for path in (self.latest, self.best):  # in this order, what a kill leaves can still be resumed
            if path.exists():
                (path / checkpoint.MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(path)

    def write_report(self, page: str) -> None:
        with storage_errors(f"Cannot write the report in {self.path}"):
            (self.path / REPORT).write_text(page, encoding="utf-8")


def find_checkpoint(path: AnyPath, warn: Warn) -> Path:
    """Return the finished model in a folder or, if there is none, the best checkpoint of an unfinished run."""
    run = RunFolder(path)
    found = next(filter(checkpoint.exists, (run.path, run.best, run.latest)), run.path)
    if found != run.path:
        warn(f"The run in {run.path} has not finished, so this is its best so far. --resume continues it.")
    return found


def read_run(path: Path) -> Any:
    with checkpoint.reading(path) as reader:
        return reader.section(RUN_SECTION)


def check_takes_export(path: AnyPath) -> None:
    """Refuse a folder that holds anything but an earlier export."""
    with storage_errors(f"Cannot export to {(path := as_folder(path))}"):
        foreign = [item for item in _contents(path) if item != _EXPORT] if path.is_dir() else []
    if foreign:
        raise InvalidArgumentError(
            f"{path} is not an export's folder: it holds {foreign[0]}. Choose a new or empty one."
        )


def _contents(path: Path) -> list[str]:
    """Describe the checkpoint in a folder or, if it has none, list the files that no save left there."""
    if not checkpoint.exists(path):
        return sorted(set(os.listdir(path)) - own_files(path))
    with checkpoint.reading(path) as reader:
        if SECTION not in reader.sections:
            return ["a checkpoint of tables"]
        return [_EXPORT if EXPORTED in reader.sections.get(RUN_SECTION, {}) else _MODEL]


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
