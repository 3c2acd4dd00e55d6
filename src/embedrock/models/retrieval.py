"""Finds a two-tower model's best items, and names the rows of any model's tables."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from embedrock import lazy
from embedrock.backends.cpu.nearest import nearest
from embedrock.data.columns import kept_values
from embedrock.data.columns.asides import group_keys
from embedrock.data.columns.encoder import Schema
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.vocabulary import FIRST_VALUE
from embedrock.data.dataset.encoding import read_examples
from embedrock.data.dataset.examples import Examples
from embedrock.data.dataset.findings import Findings
from embedrock.data.messages import quote, quote_all
from embedrock.data.sources.names import match_names
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError
from embedrock.models.metrics import TOP, Scored
from embedrock.models.parts import ModelParts
from embedrock.models.scorer import Scorer

_MOST_QUERIES, _MOST_RESULTS = 1024, 1 << 22  # of one search

Found = tuple[np.ndarray, np.ndarray]
"""The numbers of items and their scores, as `nearest` returns them."""
Recommended = tuple[list[pa.Array], np.ndarray, np.ndarray]
"""The same, after some columns of the queries."""


class Retriever(Scorer):
    """Its predictions are the query tower's vectors. It keeps those of all items, so the model must not change."""

    @lazy.attribute
    def items(self) -> np.ndarray:
        assert self._parts.catalogue
        return self.tower_outputs(self._parts.catalogue.examples, tower=1)

    @lazy.attribute
    def names(self) -> np.ndarray:
        """Each item's text, and then None, which is that of `NO_ITEM`."""
        return np.append(_names(self._parts, self._parts.encoder.item_place), [None])

    def search(
        self, queries: np.ndarray, top: int, barred: tuple[np.ndarray, np.ndarray] | None = None
    ) -> Iterator[Found]:
        """Yield the best items, and at most all, for a few queries at a time."""
        top = min(top, len(self.items))
        step = max(1, min(_MOST_QUERIES, _MOST_RESULTS // top))
        for rows in (slice(start, start + step) for start in range(0, len(queries), step)):
            yield nearest(queries[rows], self.items, top, barred and (barred[0], barred[1][rows]))

    def score(self, examples: Iterable[Examples], schema: Schema | None = None) -> Scored:
        """Return each row's item as its label, and the best items for its query as its prediction."""
        encoder, parts = self._parts.encoder, []
        for part in examples:
            found = self.search(self.predict(part.narrowed(encoder, encoder.for_queries)), TOP)
            items = np.where((ids := part.ids[:, encoder.item_place]) >= FIRST_VALUE, ids - FIRST_VALUE, np.inf)
            parts.append((part.labels, items, np.concatenate([best for best, _ in found])))
        matrix, items, best = map(np.concatenate, zip(*parts, strict=True))
        return Scored(items, best, (schema or encoder).unpack(matrix)[1])

    def recommend(self, queries: Source, top: int, seen: Source | None, kept: Sequence[str]) -> Iterator[Recommended]:
        """Yield the columns `kept` and what is `Found`, for the rows of `queries`, less what their group has `seen`."""
        encoder, findings = self._parts.encoder.for_queries, Findings()
        groups, items = self._read_seen(seen) if seen else (np.empty(0), np.empty(0))
        copied, has_matched = [*kept, str(encoder.asides.group)] if seen else kept, False
        for chunk, examples in read_examples(queries, encoder, findings, labelled=False, copied=copied):
            own = group_keys(chunk, chunk.copied[-1]) if seen else np.zeros(len(chunk))
            bounds = np.stack([np.searchsorted(groups, own, side) for side in ("left", "right")], axis=1)
            start, has_matched = 0, has_matched or bool(np.diff(bounds).any())
            for best, scores in self.search(self.predict(examples), top, (items, bounds)):
                yield [column.slice(start, len(best)) for column in chunk.copied[: len(kept)]], best, scores
                start += len(best)
        findings.warn_of_unseen(encoder, queries.warn)
        if len(groups) and findings.rows and not has_matched:
            queries.warn(f"--seen has none of the queries' values of {quote(copied[-1])}, so it leaves nothing out.")

    def _read_seen(self, seen: Source) -> tuple[np.ndarray, np.ndarray]:
        """Return the groups and the items of all pairs, in order."""
        encoder = self._parts.encoder
        if not encoder.asides.group:
            raise InvalidArgumentError(
                "--seen pairs items with a user, so it needs a model that was trained with --group."
            )
        encoder = encoder.only([encoder.labels[0].name]).with_asides({"group": encoder.asides.group})
        read = read_examples(seen, encoder, Findings(), labelled=True, may_be_empty=True)
        pairs = np.concatenate(
            [np.empty((0, 2)), *(np.c_[encoder.unpack(x.labels)[2], x.ids[:, 0] - FIRST_VALUE] for _, x in read)]
        )
        groups, items = pairs[~np.isnan(pairs[:, 0]) & (pairs[:, 1] >= 0)].T
        order = np.lexsort((items, groups))
        return groups[order], items[order].astype(np.int64)


def scorer_of(parts: ModelParts) -> Scorer:
    return Retriever(parts) if parts.catalogue else Scorer(parts)


def vectors_of(parts: ModelParts, scorer: Scorer, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the text of each of a column's values that has a row, and its vector."""
    used = parts.encoder.used
    names = [each.name if isinstance(each.kind, Category) else "" for each in used]
    if not column or (place := match_names([column], names, "The model").get(column)) is None:
        raise InvalidArgumentError(
            f"The model has no category {quote(column)}. It has {quote_all(filter(None, names))}."
        )
    if isinstance(scorer, Retriever) and place == parts.encoder.item_place:
        return scorer.names[:-1].copy(), scorer.items.copy()
    if (table := f"vectors/{used[place].table}") not in parts.engine.state.tables:
        raise InvalidArgumentError(f"--model {parts.settings.model} has no vectors, but only a weight for each value.")
    texts = _names(parts, place)
    with parts.engine.state.snapshot() as snapshot:
        (rows,) = (x.arrays["parameters"](slice(FIRST_VALUE, None)) for x in snapshot.tables if x.name == table)
        return texts, np.array(rows, np.float32)


def _names(parts: ModelParts, place: int) -> np.ndarray:
    codec, values = parts.encoder.features[place], parts.values() if parts.values else {}
    if not kept_values.has(values, codec.column.table):
        raise InvalidArgumentError(
            f"The model holds only the hashes of {quote(codec.column.name)}. {kept_values.ADVICE}"
        )
    names: pa.Array = kept_values.names_of(values, codec)
    return np.asarray(names, object)
