"""What one rank asks of another about one batch, and its form on the wire."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from embedrock.dtypes import DType, float32, int32, int64
from embedrock.embedding.config import FeatureConfig, tables_of
from embedrock.embedding.sharded.exchange import split
from embedrock.embedding.sharded.placement import Placement


class Layout:
    """What all ranks agree on: where rows live, and the order of tables in a message, which is by dim."""

    def __init__(self, features: Mapping[str, FeatureConfig], placement: Placement) -> None:
        tables = sorted(tables_of(features).values(), key=lambda table: table.dim)
        self.features, self.ranks = features, placement.ranks
        self.positions = {table.name: position for position, table in enumerate(tables)}
        self.dims = np.array([table.dim for table in tables])
        self.runs = {name: placement._runs(name) for name in self.positions}
        self.has_keys = any(table.keys is not None for table in tables)
        self.word = int64 if self.has_keys or max(run for _, run in self.runs.values()) >= 2**31 else int32
        self.destination_type = np.min_scalar_type(self.ranks * len(tables))  # NumPy radix-sorts up to 16 bits


class Message(NamedTuple):
    """Shares of bags, table after table. The first four fields have an entry for each table."""

    used: np.ndarray
    """Whether the call reads or trains the table, even if it has no id for this rank."""
    rates: np.ndarray
    """An update's learning rates. They travel with it, because a rank that has run out of data has stale ones."""
    share_counts: np.ndarray
    id_counts: np.ndarray
    ids: np.ndarray
    """Counted from the first row that the receiver holds."""
    lengths: np.ndarray
    """The ids in each share. Empty if every share is one id."""
    weights: np.ndarray
    """Empty if all are 1."""


def encode(message: Message, word: DType) -> list[np.ndarray]:
    """The pieces of a vector of integers that begins with the length of each field."""
    fields = [field.view(int32) if field.dtype == float32 else field for field in message]
    return [np.array([len(field) for field in fields], word), *(field.astype(word, copy=False) for field in fields)]


def decode(words: np.ndarray) -> Iterator[Message]:
    """Each of the messages that follow one another in `words`."""
    while len(words):
        lengths, words = words[: len(Message._fields)].tolist(), words[len(Message._fields) :]
        message = Message(*split(words, lengths))
        yield message._replace(rates=_floats(message.rates), weights=_floats(message.weights))
        words = words[sum(lengths) :]


def _floats(words: np.ndarray) -> np.ndarray:
    return words.astype(int32, copy=False).view(float32)
