"""Defines the `Catalogue`: the items that a two-tower model chooses from, each with its features."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from embedrock.data.columns.encoder import Encoder
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING
from embedrock.data.dataset.examples import Examples
from embedrock.data.runs import take_spans

_ARRAYS = "ids", "lengths", "items", "floats"


class Catalogue:
    """Item `i` has row `i + FIRST_VALUE` of its table. `counts` are its positives in the latest training rows."""

    def __init__(self, examples: Examples, counts: np.ndarray) -> None:
        self.examples, self.counts = examples, counts
        self._bounds = np.r_[0, np.cumsum(examples.lengths.sum(axis=1))]

    def __len__(self) -> int:
        return len(self.counts)

    @classmethod
    def of(cls, encoder: Encoder, rows: Iterable[Examples], earlier: "Catalogue | None") -> "Catalogue":
        """Give each item the features of one of its `rows`, or else its `earlier` ones, or else missing values."""
        place, own = encoder.item_place, encoder.for_items
        size = len(encoder.features[place].lookup)
        ids = np.full((size, sum(not column.kind.is_list for column in own.used)), MISSING, np.int32)
        ids[:, own.item_place] = FIRST_VALUE + np.arange(size)
        lengths = np.zeros((size, len(own.used) - ids.shape[1]), np.int32)
        floats = np.full((size, sum(own.float_widths)), np.nan, np.float32)
        counts = np.zeros(size, np.int64)
        parts = [Examples(np.empty((size, 0)), ids, lengths, np.empty(0, np.int32), floats)]  # later parts win
        if earlier:
            parts.append(earlier.examples)
        for part in rows:
            items = part.ids[:, place] - FIRST_VALUE
            distinct, firsts, repeats = np.unique(items, return_index=True, return_counts=True)
            new = part.take(firsts[counts[distinct] == 0]).narrowed(encoder, own)
            parts.append(replace(new, labels=np.empty((len(new), 0))))
            counts[distinct] += repeats
        joined, chosen = Examples.join(parts), np.zeros(size, np.intp)
        np.maximum.at(chosen, joined.ids[:, own.item_place] - FIRST_VALUE, np.arange(len(joined)))
        return cls(joined.take(chosen), counts)

    def take(self, items: np.ndarray) -> Examples:
        """Do as `Examples.take`, in a time that does not depend on the size of the catalogue."""
        whole, listed = self.examples, take_spans(self.examples.items, self._bounds[items], self._bounds[items + 1])
        return Examples(whole.labels[items], whole.ids[items], whole.lengths[items], listed, whole.floats[items])

    def to_stored(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.examples, name) for name in _ARRAYS} | {"counts": self.counts}

    @classmethod
    def restore(cls, read: Callable[[str], np.ndarray]) -> "Catalogue":
        counts = read("counts")
        return cls(Examples(np.empty((len(counts), 0)), *map(read, _ARRAYS)), counts)
