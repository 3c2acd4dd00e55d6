"""Copies each model that arrives in the user's folder to a folder of the server's own, from which workers map it.

A mapped file must never change, and the user's may: `cp` writes over a file in place.
"""

import contextlib
import functools
import gc
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from embedrock import checkpoint
from embedrock.models import stored
from embedrock.models.folder import find_checkpoint
from embedrock.serving.versions import POLL_SECONDS, Version, log


class Keeper:
    """Watches the folder `source`, and links `store/newest` to a checked copy of its latest model."""

    def __init__(self, source: Path, store: Path) -> None:
        self._source, self._store, self._number, self._identity = source, store, 0, ""
        self._files = self._list_files()
        self._adopt(find_checkpoint(source, log.warning))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(POLL_SECONDS):
                self._look()

        (thread := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _look(self) -> None:
        """Try a finished model once for each change of the folder, since its files may arrive in any order."""
        if (files := self._list_files()) != self._files:
            self._files = files
            try:
                self._adopt(self._source)
            except Exception as error:  # whatever it is, the old model must go on
                log.error("Still serving version %d, since the new model cannot be used. %s", self._number, error)

    def _list_files(self) -> set[tuple[str, int, int, int]]:
        files = set()
        with contextlib.suppress(OSError), os.scandir(self._source) as entries:
            for entry in entries:
                if entry.name == checkpoint.MANIFEST or entry.name.endswith(".safetensors"):
                    status = entry.stat()
                    files.add((entry.name, entry.inode(), status.st_size, status.st_ctime_ns))
        return files

    def _adopt(self, path: Path) -> None:
        folder = self._store / str(self._number + 1)
        try:
            with checkpoint.reading(path) as reader:
                if reader.identity == self._identity:
                    return
                _copy(reader, folder)
            Version(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (link := self._store / "next").symlink_to(folder.name)
        link.replace(self._store / "newest")
        shutil.rmtree(self._store / str(self._number), ignore_errors=True)
        self._number, self._identity = self._number + 1, reader.identity
        gc.collect()
        log.info("The model in %s is version %d.", path, self._number)


def _copy(reader: checkpoint.Reader, folder: Path) -> None:
    """Copy the arrays that prediction needs, checking every byte. Shards are joined, so that a table can be mapped."""
    model = stored.read_section(reader)
    with checkpoint.writing(folder) as writer:
        writer.add_arrays(
            {
                name: checkpoint.Stream(array.dtype, array.shape, functools.partial(reader.read, name))
                for name, array in reader.arrays.items()
                if stored.predicts(name, model)
            }
        )
        for name, section in reader.sections.items():
            writer.add_section(name, section)
