"""What one rank tells another in a call, and its form on the wire."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedrock.backends.protocol import split
from embedrock.backends.sharding import Shares
from embedrock.dtypes import float32, int32, int64

NOTHING = np.empty(0, int32)
NO_RATES = np.empty(0, float32)


class Mention(NamedTuple):
    """Refers to one batch. Each field is a vector of int32, whatever its bytes stand for."""

    ticket: np.ndarray
    """One int64."""
    used: np.ndarray
    """The numbers of the features that the call reads or trains, even if they have no id for this rank."""
    # The rest are the question. They are empty if the owner has it already.
    sections: np.ndarray = NOTHING
    """For each route: its feature's number, its `Form`, and its numbers of shares and of ids."""
    ids: np.ndarray = NOTHING
    offsets: np.ndarray = NOTHING
    weights: np.ndarray = NOTHING

    def with_questions(self, features: np.ndarray, shares: Shares) -> list["Mention"]:
        """Return this with the question for each rank. `features` are those of the splitter's routes."""
        sections = np.empty((*shares.counts.shape[:2], 4), int32)
        sections[:, :, 0], sections[:, :, 1], sections[:, :, 2:] = features, shares.forms, shares.counts
        edges, mentions = shares.edges.tolist(), []
        for own, (first_id, first_offset, _), (last_id, last_offset, _) in zip(
            sections, edges, edges[1:], strict=False
        ):
            ids, weights = (x[first_id:last_id].view(int32) for x in (shares.ids, shares.weights))
            mentions.append(Mention(*self[:2], own.ravel(), ids, shares.offsets[first_offset:last_offset], weights))
        return mentions


class Message(NamedTuple):
    live: np.ndarray
    """The int64 tickets of the batches that the sender may still mention. The owner forgets the others."""
    rates: np.ndarray
    """An update's learning rates. They travel with it, because a rank that has run out of data has stale ones."""
    mentions: Sequence[Mention]

    def encode(self) -> np.ndarray:
        """Join the vectors into bytes, after their number and their lengths."""
        vectors = [self.live.view(int32), self.rates.view(int32), *(x for mention in self.mentions for x in mention)]
        return np.concatenate([np.array([len(vectors), *map(len, vectors)], int32), *vectors]).view(np.uint8)

    @staticmethod
    def decode(data: np.ndarray) -> "Message":
        words, size = data.view(int32), len(Mention._fields)
        live, rates, *rest = split(words[1 + words[0] :], words[1 : 1 + words[0]].tolist())
        mentions = [Mention(*rest[start : start + size]) for start in range(0, len(rest), size)]
        return Message(live.view(int64), rates.view(float32), mentions)
