"""What one rank asks of another about one batch, and its form on the wire."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embedrock.dtypes import DType, float32, int32
from embedrock.embedding.sharded.exchange import split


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
