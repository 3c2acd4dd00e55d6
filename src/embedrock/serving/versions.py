"""Loads one version of a model from the server's own folder, and warms it up."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.dataset.findings import Findings
from embedrock.embedding.site import Site
from embedrock.errors import InvalidArgumentError
from embedrock.models import stored
from embedrock.models.retrieval import Retriever, scorer_of

POLL_SECONDS = 0.25
_MOST_WARNINGS = 10  # about requests, for each version, so that clients cannot fill the log
log = logging.getLogger("uvicorn.error")  # the server's log, at every level


class Version:
    """A loaded model, with its tables memory-mapped and every kernel that a request needs compiled."""

    def __init__(self, folder: Path) -> None:
        self.number, self._warnings = folder.name, itertools.count()
        self.parts, _ = stored.load(folder, Site("cpu"), mapped=True)
        self.encoder = self.parts.encoder.for_queries
        self.scorer, self.columns = scorer_of(self.parts), self.encoder.used
        for cell in None, " 1.0", 0.5:  # between them, these compile every kernel
            row = {name: None if column.kind is VECTOR else cell for name, column in self.encoder.inputs.items()}
            predictions = self.scorer.predict_request([row], Findings())
            if predictions is None or not np.isfinite(predictions).all():
                raise InvalidArgumentError("Its predictions are not finite.")
        if isinstance(self.scorer, Retriever):
            for rows in 1, 100:  # small and large batches have different kernels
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
