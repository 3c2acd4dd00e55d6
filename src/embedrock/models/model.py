"""Defines `er.Model`, a trained model as Python callers use it."""

import os
from typing import Any

import numpy as np

from embedrock import arguments, machine
from embedrock.data.sources.options import Data
from embedrock.embedding.site import Site
from embedrock.keywords import naming_keywords
from embedrock.models import folder, pickles, stored
from embedrock.models.listener import Listener
from embedrock.models.parts import ModelParts
from embedrock.models.predictor import Predictor, default_dtype
from embedrock.models.retrieval import vectors_of

MOST_TOP = 10_000_000


class _Default(str):
    """Can be told from the same text, passed by a caller."""


_NOT_GIVEN = _Default("int8")


class Model:
    """A trained model, which `train` returns and `Model.load` opens. It reads data exactly as training did.

    It can be pickled and copied.

    Example:
        >>> with open("clicks.csv", "w") as file:
        ...     print("click,site", *(f"{i % 2},site{i % 4}" for i in range(400)), sep="\\n", file=file)
        >>> model = er.train("clicks.csv", model="lr", out="run")
        >>> model.results["valid"]["auc"]
        1.0
    """

    results: dict[str, Any]
    """What `embedrock train --json` prints. It is empty for an export, or a run that has not finished."""

    def __init__(self, parts: ModelParts, results: dict[str, Any], listener: Listener) -> None:
        self._parts, self._predictor, self.results = parts, Predictor(parts, listener), results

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
        parts, run = stored.load(folder.find_checkpoint(path, Listener().warn), Site(device))
        return Model(parts, run.get("results", {}), Listener())

    def predict(self, files: Data, *, decimal: str | None = None, **reading: Any) -> np.ndarray:
        """Predict the label of every row. Values that training did not see are counted in a warning.

        Several threads may call this at once. A row's prediction does not depend on the other rows.

        Args:
            files: Data in any form that `train` takes, with the columns that the model uses. It needs no label.
            decimal: The decimal mark, "." or ",", for files that leave it open.
            **reading: `encoding`, `separator`, `header` and `date_order`, as for `train`.
        Returns:
            A float64 for each row, in order: the probability of a 1, or the value of a numeric label. A model of
            several `labels` gives `[rows, labels]`, and a two-tower model each query's float32 vector.
        Raises:
            InvalidArgumentError: The data cannot be read, or lacks a column.
        Example:
            >>> (model.predict("clicks.csv")[:4] > 0.5).tolist()
            [False, True, False, True]
            >>> (model.predict([{"site": "site3"}]) > 0.5).tolist()
            [True]
        """
        with naming_keywords():
            if decimal is None and not reading and (predictions := self._predictor.answer(files)) is not None:
                return predictions
            parts = self._predictor.predictions(files, reading | {"decimal": decimal})
            nothing = np.empty((0, *self._parts.output_shape), np.float32 if self._parts.catalogue else float)
            return np.concatenate([nothing, *(predictions for _, predictions in parts)])

    def evaluate(
        self,
        files: Data,
        *,
        decimal: str | None = None,
        group: str | None = None,
        weight: str | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Measure the model on labelled rows.

        Args:
            files, decimal, **reading: As for `predict`, but every row needs a label.
            group: The column within which `gauc` and `ndcg` are measured. By default it is the one that training had,
                if the model uses it.
            weight: The column of each row's weight. By default all rows count alike.
        Returns:
            `auc` and `logloss`, or `rmse` for a numeric label; `rows`; and `unseen`, which counts by column the values
            that were unseen or rare in training. `auc` is None if all rows have the same label. With several labels,
            the metrics are means, and `labels` has those of each.
        Raises:
            InvalidArgumentError: The data cannot be read, or lacks a column or a label, or there are no rows.
        Example:
            >>> model.evaluate("clicks.csv")["rows"]
            400
        """
        with naming_keywords():
            return self._predictor.measure(files, reading | {"decimal": decimal}, group, weight)

    def importance(self, files: Data, *, weight: str | None = None, **reading: Any) -> dict[str, float]:
        """Measure how much the model depends on each column, by shuffling it among the rows.

        Use rows that it was not trained on. Of more than 100,000, an even sample is used.

        Args:
            files, weight, **reading: As for `evaluate`.
        Returns:
            For each column that the model uses, what shuffling adds to the logloss, the RMSE, or the `loss` of several
            labels. The largest comes first.
        Raises:
            InvalidArgumentError: As for `evaluate`.
        Example:
            >>> model.importance("clicks.csv")["site"] > 0.1
            True
        """
        with naming_keywords():
            return self._predictor.importance(files, reading, weight)

    def recommend(
        self, queries: Data, top: int = 10, *, seen: Data = None, **reading: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the items with the highest scores for each row, exactly. It needs a two-tower model.

        Args:
            queries: Data as for `predict`. It needs no columns of the item.
            top: How many items each query gets.
            seen: Rows that pair values of the model's `group` column with items. A query gets none of its group's.
            **reading: As for `predict`.
        Returns:
            The items' text and their float32 scores, both `[queries, top]` with the best first. Where the items run
            out, they are None and NaN.
        Raises:
            InvalidArgumentError: The model has no towers, or the data cannot be read or lacks a column.
        Example:
            >>> events = [{"user": f"u{i % 4}", "item": f"i{i % 4}"} for i in range(400)]
            >>> towers = er.train(events, model="two-tower", item="item")
            >>> towers.recommend([{"user": "u2"}], top=1)[0].tolist()
            [['i2']]
        """
        with naming_keywords():
            retriever, top = self._predictor.retriever, arguments.integer("--top", top, at_least=1, at_most=MOST_TOP)
            if seen is None and not reading and (vectors := self._predictor.answer(queries)) is not None:
                parts = list(retriever.search(vectors, top))
            else:
                parts = [part[1:] for part in self._predictor.recommendations(queries, top, seen, reading)]
            machine.check_fits(shape := (sum(len(best) for best, _ in parts), top), 12, "--top")
            items, scores = np.full(shape, None), np.full(shape, np.nan, np.float32)
            if parts:
                best, found = map(np.concatenate, zip(*parts, strict=True))
                items[:, : best.shape[1]], scores[:, : best.shape[1]] = retriever.names[best], found
            return items, scores

    def vectors(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of a column that have rows of their own, and their vectors.

        For a two-tower model's item, they are the item tower's outputs, and `predict` gives those of the queries. Any
        other column needs a model that was trained with `keep_values=True`.

        Args:
            column: The name of a category, an id, a list or a date.
        Returns:
            The text of each value, and a float32 matrix with a row for each.
        Raises:
            InvalidArgumentError: There is no such column, or the model has no vectors or no text for it.
        Example:
            >>> values, vectors = er.train("clicks.csv", dim=4, keep_values=True).vectors("site")
            >>> sorted(values), vectors.shape
            (['site0', 'site1', 'site2', 'site3'], (4, 4))
        """
        with naming_keywords():
            arguments.instance("The column", column, str, "a name")
            return vectors_of(self._parts, self._predictor.scorer, column)

    def export(self, path: str | os.PathLike[str], *, dtype: str = _NOT_GIVEN, format: str = "embedrock") -> None:
        """Write a small copy of the model, which `load` opens but training cannot resume. Or write it as ONNX.

        Args:
            path: A new or empty folder, or an earlier export, which is replaced. For ONNX, a file.
            dtype: How the tables are stored, as for `Embedding.export`. For ONNX, the default is "float32".
            format: "embedrock" or "onnx". ONNX needs the extra `onnx`, and a model trained with `keep_values=True`.
        Raises:
            InvalidArgumentError: `path` holds something else, `dtype` or `format` is unknown, or the model has no ONNX
                form.
            OSError: The files cannot be written.
        Example:
            >>> model.export("small", dtype="float16")
            >>> er.Model.load("small").evaluate("clicks.csv")["auc"]
            1.0
        """
        with naming_keywords():
            self._predictor.export(path, default_dtype(format) if dtype is _NOT_GIVEN else dtype, format)

    def __getstate__(self) -> dict[str, Any]:
        return pickles.write(self._parts) | {"results": self.results}

    def __setstate__(self, values: dict[str, Any]) -> None:
        Model.__init__(self, pickles.read(values), values["results"], Listener())
