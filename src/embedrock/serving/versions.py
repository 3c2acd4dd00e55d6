"""Copies each model that arrives in the user's folder to a folder of the server's own, from which workers map it.

A mapped file must never change, and the user's may: `cp` writes over a file in place.
"""

import contextlib
import functools
import gc
import itertools
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embedrock import checkpoint
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.dataset.findings import Findings
from embedrock.embedding.site import Site
from embedrock.errors import InvalidArgumentError
from embedrock.models import stored
from embedrock.models.folder import find_checkpoint
from embedrock.models.retrieval import Retriever, scorer_of

POLL_SECONDS = 0.25
_MOST_WARNINGS = 10  # about requests, for each version, so that clients cannot fill the log
log = logging.getLogger("uvicorn.error")  # the server's log, at every level


class Version:
    """A model that is warm. Its tables are mapped."""

    def __init__(self, folder: Path) -> None:
        self.number, self._warnings = folder.name, itertools.count()
        self.parts, _ = stored.load(folder, Site("cpu"), mapped=True)
        self.encoder = self.parts.encoder.for_queries
        self.scorer, self.columns = scorer_of(self.parts), self.encoder.used
        for cell in None, " 1.0", 0.5:  # between them, these compile every kernel
            predictions = self.scorer.predict_request(
                [{name: None if x.kind is VECTOR else cell for name, x in self.encoder.inputs.items()}], Findings()
            )
            if predictions is None or not np.isfinite(predictions).all():
                raise InvalidArgumentError("Its predictions are not finite.")
        if isinstance(self.scorer, Retriever):
            for rows in 1, 100:  # which have a kernel each
                self.recommend(np.zeros((rows, self.parts.settings.dim)), top=1)

    def recommend(self, queries: np.ndarray, top: int) -> dict[str, list[Any]]:
        assert isinstance(self.scorer, Retriever)
        best, scores = map(np.concatenate, zip(*self.scorer.search(queries, top), strict=True))
        return {"items": self.scorer.names[best].tolist(), "scores": scores.tolist()}

    def warn(self, message: str) -> None:
        if next(self._warnings) < _MOST_WARNINGS:
            log.warning("%s", message)


def newest(store: Path) -> Path:
    return store / (store / "newest").readlink()


class Keeper:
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
                    files.add((entry.name, entry.inode(), (status := entry.stat()).st_size, status.st_ctime_ns))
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
    """Copy what predicts, checking every byte. The pieces of a sharded table become one, which can be mapped."""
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
