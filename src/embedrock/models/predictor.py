"""Defines the `Predictor`, which applies a trained model to data, for `er.Model` and for the commands."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock import arguments, lazy
from embedrock.checkpoint.folder import AnyPath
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
from embedrock.models import diagnostics, folder, stored
from embedrock.models.listener import Listener
from embedrock.models.parts import ModelParts
from embedrock.models.retrieval import Recommended, Retriever, scorer_of
from embedrock.options import check_known

Reading = dict[str, Any]
"""The fields of `FileOptions` that the user has given."""

_COUNTED_REQUESTS = 10  # later ones get one fixed warning, since Python prints and remembers each new text


def default_dtype(format: str) -> str:
    """Return how an export stores its tables unless the user says."""
    return "float32" if format == "onnx" else "int8"


class Predictor:
    """With several ranks, all make the same calls and get all the results."""

    def __init__(self, parts: ModelParts, listener: Listener) -> None:
        self.parts, self.scorer, self._listener = parts, scorer_of(parts), listener
        self._requests_with_unseen = itertools.count()
        parts.engine.stop_training()

    @classmethod
    def open(cls, path: AnyPath, device: str, listener: Listener, exchange: Exchange = ALONE) -> "Predictor":
        """Open a model without its slots. In one process its tables stay in their files, which must not change."""
        site = Site(device, exchange=exchange)
        return cls(stored.load(folder.find_checkpoint(path, listener.warn), site, mapped=True)[0], listener)

    @property
    def retriever(self) -> Retriever:
        if not isinstance(self.scorer, Retriever):
            raise InvalidArgumentError(f"Only a two-tower model recommends, and this is {self.parts.settings.model}.")
        return self.scorer

    def answer(self, data: Data) -> np.ndarray | None:
        """Predict for a few rows in memory. Return None if they need the general reader."""
        if (predictions := self.scorer.predict_request(data, findings := Findings())) is None:
            return None
        encoder, warn = self.parts.encoder.for_queries, self._listener.warn
        findings.warn_of_changes(InMemory.name_of(data), encoder, warn)
        if np.count_nonzero(findings.tally[:, 1]):
            if next(self._requests_with_unseen) < _COUNTED_REQUESTS:
                findings.warn_of_unseen(encoder, warn)
            else:
                warnings.warn("More requests have values that were unseen or rare in training.", stacklevel=3)
        return predictions

    def predictions(
        self, data: Data, reading: Reading, kept: Sequence[str] = ()
    ) -> Iterator[tuple[Sequence[pa.Array], np.ndarray]]:
        """Yield the columns `kept` and the predictions, a chunk at a time, for data of any size."""
        findings, encoder, source = Findings(), self.parts.encoder.for_queries, self._open(data, reading)
        for chunk, examples in read_examples(source, encoder, findings, labelled=False, copied=kept):
            yield chunk.copied, self.scorer.predict(examples)
        findings.warn_of_unseen(encoder, source.warn)

    def recommendations(
        self, queries: Data, top: int, seen: Data, reading: Reading, kept: Sequence[str] = ()
    ) -> Iterator[Recommended]:
        source, has_seen = self._open(queries, reading), seen is not None and not (isinstance(seen, list) and not seen)
        return self.retriever.recommend(source, top, self._open(seen, reading) if has_seen else None, kept)

    def measure(self, data: Data, reading: Reading, group: str | None, weight: str | None) -> dict[str, Any]:
        findings, trained = Findings(), self.parts.encoder
        if group is None and trained.asides.group in trained.inputs:
            group = trained.asides.group
        encoder, examples = self._read_labelled(data, reading, findings, group, weight)
        scored = self.scorer.score(examples, encoder)
        return {**self.parts.task.measure(scored), "rows": len(scored.labels), "unseen": findings.unseen(encoder)}

    def importance(self, data: Data, reading: Reading, weight: str | None) -> dict[str, float]:
        encoder, examples = self._read_labelled(data, reading, Findings(), "", weight)
        return diagnostics.importance(self.parts, self.scorer, encoder, examples, diagnostics.MOST_ROWS)

    def export(self, path: AnyPath, dtype: str, format: str) -> None:
        if arguments.choice("--format", format, ("embedrock", "onnx")) == "onnx":
            lazy.extra("onnx", "embedrock.models.onnx.file").write(path, self.parts, dtype)
        else:
            folder.check_takes_export(path)
            stored.save(path, self.parts, {stored.EXPORTED: dtype})

    def _read_labelled(
        self, data: Data, reading: Reading, findings: Findings, group: str | None, weight: str | None
    ) -> tuple[Encoder, Iterator[Examples]]:
        """Return the model's encoder with these asides, and the examples that it reads."""
        named = ColumnChoices(group=group, weight=weight).asides
        if self.parts.encoder.asides.weight and weight is None:
            self._listener.tell("The model was trained with --weight. Without that flag, all rows count alike here.")
        encoder = self.parts.encoder.with_asides(named)
        return encoder, (x for _, x in read_examples(self._open(data, reading), encoder, findings, labelled=True))

    def _open(self, data: Data, reading: Reading) -> Source:
        check_known(reading, FILE_OPTIONS)
        options, advance = FileOptions(**reading), functools.partial(self._listener.progress, "reading")
        exchange = self.parts.engine.exchange
        return open_source(data, options=options, warn=self._listener.warn, advance=advance, exchange=exchange)
