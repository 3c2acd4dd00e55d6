"""Manages the folders that hold models: a run's, and an export's.

A finished model is a checkpoint at its top, replaced in one step when a run succeeds. Until then the run keeps to
`unfinished/`, so a run that fails leaves an earlier model whole.
"""

import contextlib
import fcntl
import os
import re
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
_DRAFT = "report.tmp"
_HARMLESS = re.compile(r"lost\+found|log(\.txt)?|.*\.(log|out|err)")  # on a new volume; from tee, nohup or Slurm
_MODEL, _EXPORT = "a model that training can continue from", "an export, which cannot be trained"
_TABLES = "a checkpoint of tables"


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
        ours = (self.best, self.latest)
        foreign = [item for item in _contents(self.path) if item not in (_MODEL, _UNFINISHED)]
        if any(map(checkpoint.exists, ours)):  # the log of the run that was stopped may have any name
            foreign = [item for item in foreign if item in (REPORT, checkpoint.MANIFEST, _EXPORT, _TABLES)]
        for path in self.unfinished.rglob("*"):
            is_saved = path.name == checkpoint.MANIFEST or OWN_FILE.fullmatch(path.name)
            if path not in (*ours, self.unfinished / _DRAFT) and not (path.parent in ours and is_saved):
                foreign.append(str(path.relative_to(self.path)))
        if foreign:
            raise InvalidArgumentError(
                f"--out: {self.path} is not a model's folder: it holds {foreign[0]}. Choose a new or empty one."
            )

    def newest(self) -> Path | None:
        """Return the checkpoint that training can continue from, if there is one."""
        steps = {}
        for path in filter(checkpoint.exists, (self.best, self.latest)):
            with contextlib.suppress(InvalidArgumentError):  # damage must not stop a fresh run
                steps[path] = read_run(path)["progress"]["steps"]
        return max(steps, key=steps.__getitem__, default=self.path if checkpoint.exists(self.path) else None)

    def discard_damaged(self, warn: Warn) -> None:
        """Before resuming, remove a damaged checkpoint of the unfinished run. If none is whole, refuse instead."""
        saved = [path for path in (self.best, self.latest) if os.path.lexists(path / checkpoint.MANIFEST)]
        faults = {path: fault for path in saved if (fault := _damage(path))}
        for path, fault in faults.items():
            if len(faults) == len(saved):
                raise InvalidArgumentError(f"{fault} Leave --resume out to train afresh.")
            other, loss = (self.best, "") if path == self.latest else (self.latest, ", which now counts as the best")
            warn(f"{fault} Resuming from {other}{loss}.")
            _discard(path)

    def discard_unfinished(self) -> None:
        for path in (self.latest, self.best):  # in this order, so that a run that is killed here can still resume
            _discard(path)

    def write_report(self, page: str) -> None:
        """Replace the report in one step, so that a full disk leaves the old one."""
        draft = self.unfinished / _DRAFT
        with storage_errors(f"Cannot write the report in {self.path}"):
            try:
                with draft.open("w", encoding="utf-8") as file:
                    file.write(page)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path / REPORT)
            finally:
                draft.unlink(missing_ok=True)


def find_checkpoint(path: AnyPath, warn: Warn) -> Path:
    """Return the finished model in a folder or, if there is none, the best checkpoint of an unfinished run."""
    run = RunFolder(path)
    found = next(filter(checkpoint.exists, (run.path, run.best, run.latest)), run.path)
    if found == run.best and checkpoint.exists(run.latest) and (fault := _damage(found)):
        warn(f"{fault} The run has not finished, so this is its latest checkpoint. --resume continues it.")
        return run.latest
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
    """Describe the checkpoint in a folder or, if it has none, list the files that suggest another use of it."""
    if not checkpoint.exists(path):
        names = set(os.listdir(path)) - own_files(path)
        return sorted(name for name in names if not _HARMLESS.fullmatch(name) and not _is_own_output(path / name))
    try:
        with checkpoint.reading(path) as reader:
            if SECTION not in reader.sections:
                return [_TABLES]
            return [_EXPORT if EXPORTED in reader.sections.get(RUN_SECTION, {}) else _MODEL]
    except InvalidArgumentError:
        if (path / REPORT).is_file():  # the report shows that the damaged checkpoint was a run's model
            return [_MODEL]
        raise


def _is_own_output(file: Path) -> bool:
    """Return whether standard output or error is redirected to this file, and the run would leave it alone."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                return file.name not in (REPORT, checkpoint.MANIFEST)
    return False


def _damage(path: Path) -> str:
    """Say what is wrong with a checkpoint, if anything, after reading all of it."""
    try:
        with checkpoint.reading(path) as reader:
            reader.verify()
    except InvalidArgumentError as error:
        return str(error)
    return ""


def _discard(path: Path) -> None:
    if path.exists():
        (path / checkpoint.MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
