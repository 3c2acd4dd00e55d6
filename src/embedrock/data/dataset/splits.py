"""Chooses the rows of the training data that are held out for validation."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from embedrock.data.columns.encoder import Rows
from embedrock.data.columns.hashing import hash_rows
from embedrock.data.messages import Warn
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Exchange, keeping_touch, sum_before

TENTH = 10


class Split(NamedTuple):
    masks: Callable[[Iterable[Rows]], Iterable[tuple[Rows, np.ndarray]]]
    """Takes this rank's parts of the data, and yields each with the mask of its validation rows."""
    held_before: int = 0
    """How many rows the earlier ranks hold out."""


HOLD_NOTHING = Split(lambda parts: ((part, np.zeros(len(part), bool)) for part in parts))


def hold_by_position(seed: int, first: int, total: int) -> Split:
    """Hold out one row from each whole group of ten consecutive rows. A part waits until its last group is whole.

    This rank's rows start at number `first`, and there are at least `total`.
    """

    def mask(start: int, stop: int, seen: int) -> np.ndarray:
        groups, places = np.divmod(np.arange(start, stop), TENTH)
        return np.asarray((hash_rows(groups, seed) % TENTH == places) & (groups < max(seen, total) // TENTH))

    def masks(parts: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
        waiting, start, seen = collections.deque[Rows](), first, first
        for following in itertools.chain(parts, [None]):
            if following is not None:
                waiting.append(following)
                seen += len(following)
            while waiting and (following is None or start + len(waiting[0]) <= seen - seen % TENTH):
                part = waiting.popleft()
                yield part, mask(start, start := start + len(part), seen)

    return Split(masks, first // TENTH + int(mask(first - first % TENTH, first, total).sum()))


def hold_where(masks: Callable[[], Iterable[np.ndarray]], exchange: Exchange) -> Split:
    """Hold out the rows that an earlier pass has chosen. `masks` yields those of each of this rank's parts."""
    before = 0
    if exchange.size > 1:
        before = sum_before(exchange, sum(int(mask.sum()) for mask in keeping_touch(exchange, masks())))
    return Split(lambda parts: zip(parts, masks(), strict=True), before)


def last_training_moment(times: np.ndarray, warn: Warn) -> float:
    """Find the moment after which the rows are as near to a tenth of all as they come."""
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
    return float(moments[best])
