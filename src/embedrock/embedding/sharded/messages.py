"""What one rank asks of another about one batch, and its form on the wire."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedrock.backends.protocol import Partition, Shares, split
from embedrock.dtypes import float32, int32, int64
from embedrock.embedding.sharded.placement import Placement
from embedrock.embedding.state.engine_state import EngineState


class Message(NamedTuple):
    """Shares of bags, table after table. The first four fields have an entry for each table."""

    used: np.ndarray
    """Whether the call reads or trains the table, even if it has no id for this rank."""
    rates: np.ndarray
    """An update's learning rates. They travel with it, because a rank that has run out of data has stale ones."""
    share_counts: np.ndarray
    id_counts: np.ndarray
    ids: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray


class MessageLayout:
    """What all ranks agree on to read each other's messages: the order of the tables, and the size of an integer."""

    def __init__(self, state: EngineState, placement: Placement) -> None:
        self.tables = sorted(state.tables.values(), key=lambda table: table.config.dim)
        self.dims = np.array([table.config.dim for table in self.tables])
        self.has_keys = any(table.keys is not None for table in self.tables)
        owners = {table.for_lookup: placement.ownership(table.config.name) for table in self.tables}
        self._word = int64 if self.has_keys or max(owner.run for owner in owners.values()) >= 2**31 else int32
        self.partition = Partition(placement.ranks, owners, self._word)

    def messages(self, shares: Shares, used: Collection[int], rates: np.ndarray) -> list[Message]:
        """Cut a batch's shares into a message for each rank. `used` has the numbers of the tables in use."""
        flags = np.array([table.number in used for table in self.tables])
        ids, lengths = shares.id_counts.sum(1).tolist(), shares.share_counts.sum(1).tolist()
        pieces = split(shares.ids, ids), split(shares.lengths, lengths), split(shares.weights, ids)
        return [Message(flags, rates, *own) for own in zip(shares.share_counts, shares.id_counts, *pieces, strict=True)]

    def floats(self, messages: Sequence[Message]) -> int:
        """Return the length of the answers to these messages, which is also that of their gradients."""
        return sum(int(message.share_counts @ self.dims) for message in messages)

    def encode(self, messages: Sequence[Message]) -> np.ndarray:
        """Join messages into one vector of integers. Each message begins with the lengths of its fields."""
        pieces = [np.empty(0, self._word)]
        for message in messages:
            pieces += [
                np.array(list(map(len, message))),
                *(x.view(int32) if x.dtype == float32 else x for x in message),
            ]
        return np.concatenate(pieces, dtype=self._word, casting="unsafe")

    def decode(self, words: np.ndarray) -> Iterator[Message]:
        while len(words):
            lengths, words = words[: len(Message._fields)].tolist(), words[len(Message._fields) :]
            message = Message(*split(words, lengths))
            yield message._replace(rates=_floats(message.rates), weights=_floats(message.weights))
            words = words[sum(lengths) :]


def _floats(words: np.ndarray) -> np.ndarray:
    return words.astype(int32, copy=False).view(float32)
