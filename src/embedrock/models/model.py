"""Defines `er.Model`, a trained model as Python callers and the command line use it."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock import arguments, lazy, machine
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.encoder import Encoder
from embedrock.data.dataset.encoding import read_examples
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings
from embedrock.data.sources.memory import InMemory
from embedrock.data.sources.options import FILE_OPTIONS, Data, FileOptions
from embedrock.data.sources.source import Source, open_source
from embedrock.embedding.site import Site
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE, Exchange
from embedrock.models import diagnostics, folder, pickles, stored
from embedrock.models.listener import Listener
from embedrock.models.parts import ModelParts
from embedrock.models.retrieval import Recommended, Retriever, scorer_of, vectors_of
from embedrock.options import check_known, naming_keywords

MOST_TOP = 10_000_000
_COUNTED_REQUESTS = 10  # later ones get one fixed warning, since Python prints and remembers each new text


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

    def __init__(self, learner: ModelParts, results: dict[str, Any], listener: Listener) -> None:
        self._parts, self._listener = learner, listener
        self.results, self._scorer, self._requests_with_unseen = results, scorer_of(learner), itertools.count()
        learner.engine.stop_training()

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
        return load_model(path, device, Listener(), mapped=False)  # it may outlive its folder's files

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
            if decimal is None and not reading:
                findings = Findings()
                if (predictions := self._scorer.predict_request(files, findings)) is not None:
                    self._warn_of_request(files, findings)
                    return predictions
            parts = stream_predictions(self, files, reading | {"decimal": decimal})
            return np.concatenate(
                [
                    np.empty((0, *self._parts.output_shape), np.float32 if self._parts.catalogue else float),
                    *(predictions for _, predictions in parts),
                ]
            )

    def _warn_of_request(self, data: Data, findings: Findings) -> None:
        encoder, warn = self._parts.encoder.for_queries, self._listener.warn
        findings.warn_of_changes(InMemory.name_of(data), encoder, warn)
        if np.count_nonzero(findings.tally[:, 1]):
            if next(self._requests_with_unseen) < _COUNTED_REQUESTS:
                findings.warn_of_unseen(encoder, warn)
            else:
                warnings.warn("More requests have values that were unseen or rare in training.", stacklevel=3)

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
            return measure(self, files, reading | {"decimal": decimal}, group, weight)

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
            encoder, examples = _read_labelled(self, files, reading, Findings(), "", weight)
            return diagnostics.importance(self._parts, encoder, examples, diagnostics.MOST_ROWS)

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
            retriever, top = retriever_of(self), arguments.integer("--top", top, at_least=1, at_most=MOST_TOP)
            if (
                seen is None
                and not reading
                and (vectors := retriever.predict_request(queries, findings := Findings())) is not None
            ):
                self._warn_of_request(queries, findings)
                parts = list(retriever.search(vectors, top))
            else:
                parts = [part[1:] for part in stream_recommendations(self, queries, top, seen, reading)]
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
            return vectors_of(self._parts, self._scorer, column)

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
            export(self, path, "float32" if dtype is _NOT_GIVEN and format == "onnx" else dtype, format)

    def __getstate__(self) -> dict[str, Any]:
        return pickles.write(self._parts) | {"results": self.results}

    def __setstate__(self, values: dict[str, Any]) -> None:
        Model.__init__(self, pickles.read(values), values["results"], Listener())


def load_model(
    path: str | os.PathLike[str], device: str, listener: Listener, *, mapped: bool = True, exchange: Exchange = ALONE
) -> Model:
    parts, run = stored.load(
        folder.find_checkpoint(path, listener.warn), Site(device, exchange=exchange), mapped=mapped
    )
    return Model(parts, run.get("results", {}), listener)


def parts_of(model: Model) -> ModelParts:
    return model._parts  # noqa: SLF001


def export(model: Model, path: str | os.PathLike[str], dtype: str, format: str) -> None:
    if arguments.choice("--format", format, ("embedrock", "onnx")) == "onnx":
        lazy.extra("onnx", "embedrock.models.onnx.file").write(path, parts_of(model), dtype)
    else:
        folder.check_takes_export(path)
        stored.save(path, parts_of(model), {stored.EXPORTED: dtype})


def stream_predictions(
    model: Model, data: Data, reading: dict[str, Any], kept: Sequence[str] = ()
) -> Iterator[tuple[Sequence[pa.Array], np.ndarray]]:
    """Yield the columns `kept` and the predictions, a chunk at a time, for data of any size."""
    findings, parts, source = Findings(), parts_of(model), _open(model, data, reading)
    for chunk, examples in read_examples(source, parts.encoder.for_queries, findings, labelled=False, copied=kept):
        yield chunk.copied, model._scorer.predict(examples)  # noqa: SLF001
    findings.warn_of_unseen(parts.encoder.for_queries, source.warn)


def retriever_of(model: Model) -> Retriever:
    if not isinstance(scorer := model._scorer, Retriever):  # noqa: SLF001
        raise InvalidArgumentError(f"Only a two-tower model recommends, and this is {parts_of(model).settings.model}.")
    return scorer


def stream_recommendations(
    model: Model, queries: Data, top: int, seen: Data, reading: dict[str, Any], kept: Sequence[str] = ()
) -> Iterator[Recommended]:
    source = _open(model, queries, reading)
    has_seen = seen is not None and not (isinstance(seen, list) and not seen)
    seen_source = _open(model, seen, reading) if has_seen else None
    return retriever_of(model).recommend(source, top, seen_source, kept)


def measure(model: Model, data: Data, reading: dict[str, Any], group: str | None, weight: str | None) -> dict[str, Any]:
    findings, parts = Findings(), parts_of(model)
    if group is None and parts.encoder.asides.group in parts.encoder.inputs:
        group = parts.encoder.asides.group
    encoder, examples = _read_labelled(model, data, reading, findings, group, weight)
    scored = model._scorer.score(examples, encoder)  # noqa: SLF001
    return {**parts.task.measure(scored), "rows": len(scored.labels), "unseen": findings.unseen(encoder)}


def _read_labelled(
    model: Model, data: Data, reading: dict[str, Any], findings: Findings, group: str | None, weight: str | None
) -> tuple[Encoder, Iterator[Examples]]:
    """Return the model's encoder with these asides, and the examples that it reads."""
    encoder, named = parts_of(model).encoder, ColumnChoices(group=group, weight=weight).asides
    if encoder.asides.weight and weight is None:
        model._listener.tell("The model was trained with --weight. Without that flag, all rows count alike here.")  # noqa: SLF001
    encoder = encoder.with_asides(named)
    return encoder, (x for _, x in read_examples(_open(model, data, reading), encoder, findings, labelled=True))


def _open(model: Model, data: Data, reading: dict[str, Any]) -> Source:
    check_known(reading, FILE_OPTIONS)
    listener = model._listener  # noqa: SLF001
    advance = functools.partial(listener.progress, "reading")
    return open_source(
        data,
        options=FileOptions(**reading),
        warn=listener.warn,
        advance=advance,
        exchange=parts_of(model).engine.exchange,
    )
