"""A trained model, as Python callers and the command line use it."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedrock import checkpoint
from embedrock.data.dataset import read_labelled
from embedrock.data.encoder import Surprises
from embedrock.data.files import Files
from embedrock.data.paths import Paths
from embedrock.models import folder, stored
from embedrock.models.learner import Learner
from embedrock.models.listener import Listener


class Model:
    """What `train` returns and `Model.load` opens. It reads files as training did, with the same preprocessing."""

    results: dict[str, Any]
    """What `embedrock train --json` prints. It is empty for an export, or a run that has not finished."""

    def __init__(self, learner: Learner, results: dict[str, Any], listener: Listener) -> None:
        self._learner, self._listener = learner, listener
        self.results = results

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "cpu") -> "Model":
        """Open a folder that `train` or `export` wrote."""
        return load_model(path, device, Listener())

    def predict(self, files: Paths, *, decimal: str | None = None) -> np.ndarray:
        """A float64 for each row, in order: the probability of a 1, or the value of a numeric label."""
        return np.concatenate([np.empty(0), *stream_predictions(self, files, decimal)])

    def evaluate(self, files: Paths, *, decimal: str | None = None) -> dict[str, Any]:
        """`auc` and `logloss`, or `rmse`; `rows`; and `unseen`, by column the values that have no row of their own."""
        surprises, learner = Surprises(), self._learner
        source = self._files(files, decimal)
        scored = learner.score(read_labelled(source, learner.encoder, surprises, self._listener.warn))
        return {**scored.metrics(), "rows": len(scored.labels), "unseen": dict(surprises.unseen)}

    def export(self, path: str | os.PathLike[str], *, dtype: str = "int8") -> None:
        """Write a small copy that `load` opens but training cannot resume. `dtype` is as for `Embedding.export`.

        The folder must be new or empty, or hold an earlier export.
        """
        folder.export(path, self._learner, dtype)

    def _files(self, files: Paths, decimal: str | None) -> Files:
        listener = self._listener
        return Files(
            files, warn=listener.warn, decimal=decimal, advance=lambda done: listener.progress("reading", done)
        )


def stream_predictions(model: Model, files: Paths, decimal: str | None) -> Iterator[np.ndarray]:
    """`Model.predict` a batch at a time, for files of any size."""
    surprises, learner, warn = Surprises(), model._learner, model._listener.warn
    examples = learner.encoder.read(model._files(files, decimal), surprises, labelled=False)
    yield from learner.predict(examples)
    surprises.warn_of_strays(warn)
    surprises.warn_of_unseen(warn)


def prediction_name(model: Model) -> str:
    return "probability" if model._learner.task == "binary" else "prediction"


def load_model(path: str | os.PathLike[str], device: str, listener: Listener) -> Model:
    with checkpoint.reading(find_checkpoint(path, listener)) as reader:
        run = reader.sections.get(folder.RUN_SECTION, {})
        learner = stored.read(reader, device, exported=folder.EXPORTED in run)
        return Model(learner, run.get("results", {}), listener)


def find_checkpoint(path: str | os.PathLike[str], listener: Listener) -> os.PathLike[str]:
    """The finished model in a folder, or failing that the best of an unfinished run."""
    run = folder.RunFolder(path)
    found = next(filter(checkpoint.exists, (run.path, run.best, run.latest)), run.path)
    if found != run.path:
        listener.warn(f"The run in {run.path} has not finished, so this is its best so far. --resume continues it.")
    return found
