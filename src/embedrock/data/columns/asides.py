"""Reads what is known of a row beside its features and labels: its weight, its group and its time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedrock.data.columns.hashing import NO_VALUE
from embedrock.data.columns.kinds.base import Column
from embedrock.data.columns.kinds.category import CATEGORY
from embedrock.data.columns.kinds.clock import read_order
from embedrock.data.columns.numbers import read_numbers
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.errors import InvalidArgumentError

_LARGEST_WEIGHT = 1e30


class Asides(NamedTuple):
    """Names their columns. Each that is named follows the labels, in this order, in the matrix of labels."""

    weight: str | None = None
    group: str | None = None
    time: str | None = None  # only while the latest rows are being held out

    def read(self, chunk: Chunk, columns: Sequence[Column]) -> Iterator[np.ndarray]:
        """Yield a float64 for each row."""
        if self.weight:
            with Tasks() as tasks:
                weights = read_numbers(chunk, self.weight, tasks)
            if found := chunk.find(self.weight, ~((weights >= 0) & (weights <= _LARGEST_WEIGHT))):
                raise InvalidArgumentError(f"{found}, but --weight needs a number from 0 to 1e30 in every row.")
            yield weights
        if self.group:
            yield group_keys(chunk, chunk.columns[self.group])
        if self.time:
            times = read_order(
                chunk, next((x for x in columns if x.name == self.time), Column(self.time, CATEGORY, ""))
            )
            if found := chunk.find(self.time, np.isnan(times)):
                raise InvalidArgumentError(f"{found}, but --time needs a time or a number in every row.")
            yield times


def group_keys(chunk: Chunk, values: pa.Array) -> np.ndarray:
    """Return 53 bits of each value's key, or NaN."""
    with Tasks() as tasks:
        keys = CATEGORY.keys(values, chunk, Column("--group", CATEGORY, ""), tasks).values
    return np.where(keys == NO_VALUE, np.nan, keys >> 11)
