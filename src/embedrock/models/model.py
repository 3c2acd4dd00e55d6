"""Defines `er.Model`, a trained model as Python callers and the command line use it."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedrock.data.dataset.encoding import EncodingStats, read_examples, read_labelled
from embedrock.data.sources.chunks import Source
from embedrock.data.sources.opening import open_source
from embedrock.data.sources.paths import Paths
from embedrock.embedding.site import Site
from embedrock.models import folder, pickles, stored
from embedrock.models.listener import Listener
from embedrock.models.parts import ModelParts
from embedrock.models.scorer import Scorer


class Model:
    """A trained model, which `train` returns and `Model.load` opens. It reads files exactly as training did.

    Example:
        >>> with open("clicks.csv", "w") as file:
        ...     print("click,site", *(f"{i % 2},site{i % 4}" for i in range(400)), sep="\\n", file=file)
        >>> model = er.train("clicks.csv", model="lr", out="run")
        >>> model.results["valid"]["auc"]
        1.0
    """

    results: dict[str, Any]
    """What `embedrock train --json` prints. It is empty for an export, or a run that has not finished."""

    def __init__(self, learner: ModelParts, results: dict[str, Any], listener: Listener) -> None:
        self._parts, self._listener = learner, listener
        self.results = results

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: str = "cpu") -> "Model":
        """Open a saved model. If its run has not finished, open the best epoch so far, with a warning.

        Args:
            path: A folder that `train` or `export` wrote.
            device: "cpu", "cuda" or "reference". It need not be the one that the model was trained on.
        Returns:
            The model.
        Raises:
            InvalidArgumentError: The folder holds no model, or its files are damaged.
        Example:
            >>> er.Model.load("run").results["model"]
            'lr'
        """
        return load_model(path, device, Listener())

    def predict(self, files: Paths, *, decimal: str | None = None) -> np.ndarray:
        """Predict the label of every row. Values that training did not see are counted in a warning.

        Args:
            files: A file, a folder or a list of them, with the columns that the model uses. They need no label.
            decimal: The decimal mark, "." or ",", for files that leave it open.
        Returns:
            A float64 for each row, in order: the probability of a 1, or the value of a numeric label.
        Raises:
            InvalidArgumentError: A file cannot be read, or lacks a column.
        Example:
            >>> (model.predict("clicks.csv")[:4] > 0.5).tolist()
            [False, True, False, True]
        """
        return np.concatenate([np.empty(0), *stream_predictions(self, files, decimal)])

    def evaluate(self, files: Paths, *, decimal: str | None = None) -> dict[str, Any]:
        """Measure the model on labelled rows.

        Args:
            files, decimal: As for `predict`, but every row needs a label.
        Returns:
            `auc` and `logloss`, or `rmse` for a numeric label; `rows`; and `unseen`, which counts by column the values
            that were unseen or rare in training. `auc` is None if all rows have the same label.
        Raises:
            InvalidArgumentError: A file cannot be read, or lacks a column or a label, or there are no rows.
        Example:
            >>> model.evaluate("clicks.csv")["rows"]
            400
        """
        stats, parts, listener = EncodingStats(), self._parts, self._listener
        scored = Scorer(parts).score(
            read_labelled(_open(files, decimal, listener), parts.encoder, stats, listener.warn)
        )
        return {**parts.task.measure(scored), "rows": len(scored.labels), "unseen": dict(stats.unseen)}

    def export(self, path: str | os.PathLike[str], *, dtype: str = "int8") -> None:
        """Write a small copy of the model, which `load` opens but training cannot resume.

        Args:
            path: A new or empty folder, or an earlier export, which is replaced.
            dtype: How the tables are stored, as for `Embedding.export`.
        Raises:
            InvalidArgumentError: The folder holds something else, or `dtype` is unknown.
            OSError: The files cannot be written.
        Example:
            >>> model.export("small", dtype="float16")
            >>> er.Model.load("small").evaluate("clicks.csv")["auc"]
            1.0
        """
        folder.check_takes_export(path)
        stored.save(path, self._parts, {stored.EXPORTED: dtype})

    def __getstate__(self) -> dict[str, Any]:
        return pickles.write(self._parts) | {"results": self.results}

    def __setstate__(self, values: dict[str, Any]) -> None:
        self._parts, self.results, self._listener = pickles.read(values), values["results"], Listener()


def load_model(path: str | os.PathLike[str], device: str, listener: Listener) -> Model:
    parts, run = stored.load(folder.find_checkpoint(path, listener.warn), Site(device))
    return Model(parts, run.get("results", {}), listener)


def parts_of(model: Model) -> ModelParts:
    return model._parts  # noqa: SLF001


def stream_predictions(model: Model, files: Paths, decimal: str | None) -> Iterator[np.ndarray]:
    """Yield what `Model.predict` returns a batch at a time, for files of any size."""
    stats, parts, listener = EncodingStats(), parts_of(model), model._listener  # noqa: SLF001
    yield from Scorer(parts).predict(
        read_examples(_open(files, decimal, listener), parts.encoder, stats, labelled=False)
    )
    stats.warn_of_strays(listener.warn)
    stats.warn_of_unseen(listener.warn)


def _open(files: Paths, decimal: str | None, listener: Listener) -> Source:
    return open_source(files, warn=listener.warn, decimal=decimal, advance=lambda x: listener.progress("reading", x))
