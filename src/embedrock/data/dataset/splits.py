"""Chooses the rows of the training data that are held out for validation."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from embedrock.data.columns.encoder import Rows
from embedrock.data.columns.hashing import hash_rows
from embedrock.data.messages import Warn
from embedrock.errors import InvalidArgumentError

Split = Callable[[Iterable[Rows], int], Iterator[tuple[Rows, np.ndarray]]]
"""Takes consecutive parts of the data and a seed, and yields each part with the mask of its validation rows."""

TENTH = 10


def hold_nothing(parts: Iterable[Rows], seed: int) -> Iterator[tuple[Rows, np.ndarray]]:
    return ((part, np.zeros(len(part), bool)) for part in parts)


def hold_by_position(parts: Iterable[Rows], seed: int) -> Iterator[tuple[Rows, np.ndarray]]:
    """Hold out one row from each whole group of ten consecutive rows. A part waits until its last group is whole."""
    waiting, start, seen = collections.deque[Rows](), 0, 0
    for following in itertools.chain(parts, [None]):
        if following is not None:
            waiting.append(following)
            seen += len(following)
        while waiting and (following is None or start + len(waiting[0]) <= seen - seen % TENTH):
            part = waiting.popleft()
            groups, places = np.divmod(start + np.arange(len(part)), TENTH)
            yield part, (hash_rows(groups, seed) % TENTH == places) & (groups < seen // TENTH)
            start += len(part)


def hold_by_content(hashes: Iterable[np.ndarray], sample: np.ndarray) -> Split:
    """Hold out a tenth of the rows, each with all its copies, given the `hashes` of each part's rows and a sample."""

    def split(parts: Iterable[Rows], seed: int) -> Iterator[tuple[Rows, np.ndarray]]:
        ranks = np.sort(hash_rows(sample, seed))
        limit = max(ranks[len(ranks) // TENTH], ranks[0] + 1)
        return ((part, hash_rows(own, seed) < limit) for part, own in zip(parts, hashes, strict=True))

    return split


def hold_latest(times: np.ndarray, warn: Warn) -> Split:
    """Hold out the latest moments, as near to a tenth of the rows as they come. A row's time is its last aside."""
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) == 1:
        raise InvalidArgumentError(
            "--time: all rows have the same time, so none are later. Give --valid, or --time '' for a random tenth."
        )
    shares = 1 - np.cumsum(counts[:-1]) / len(times)
    best = np.abs(np.log(shares * TENTH)).argmin()
    if not 1 / 4 < shares[best] * TENTH < 4:
        warn(
            f"--time: so many rows share a moment that {shares[best]:.1%} of them validate. --valid can choose others."
        )
    return lambda parts, seed: ((part, part.labels[:, -1] > moments[best]) for part in parts)
