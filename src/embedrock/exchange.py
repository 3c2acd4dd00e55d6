"""Communication between ranks: one all-to-all primitive, and the collectives built on it, which share errors."""

import contextlib
import enum
import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from embedrock.backends.protocol import Buffer, split
from embedrock.errors import Error, InvalidArgumentError


class ExchangeError(Error, RuntimeError):
    """Another rank has died, has not answered in time, or is making a different call."""


class Exchange(Protocol):
    """This rank's connection to all `size` ranks of a job."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_to_all(self, data: Buffer, sent: Sequence[int], received: Sequence[int]) -> Buffer:
        """Send the next `sent[r]` elements of a vector to each rank `r`. Return what arrives, in the order of ranks."""


class _Alone:
    rank, size = 0, 1

    def all_to_all(self, data: Buffer, sent: Sequence[int], received: Sequence[int]) -> Buffer:
        return data


ALONE: Exchange = _Alone()
"""The exchange of a job that has one process."""


class Call(enum.IntEnum):
    """The kind of a collective call. Ranks compare it, so that none misreads a message of another kind."""

    LOOKUP = 1
    UPDATE = 2
    GRADIENT_NORM = 3
    AGREEMENT = 4


def deliver(
    exchange: Exchange, call: Call, messages: Sequence[np.ndarray], failure: Exception | None = None
) -> list[np.ndarray]:
    """Send `messages[r]` to each rank `r`, in two collectives. If any rank brings a `failure`, all raise."""
    sent = [len(message) for message in messages]
    header = np.array([(call, failure is not None, length) for length in sent], np.int64)
    widths = [header.shape[1]] * exchange.size
    calls, failed, received = exchange.all_to_all(header.ravel(), widths, widths).reshape(header.shape).T.tolist()
    if set(calls) != {call}:
        rank = next(rank for rank, other in enumerate(calls) if other != call)
        raise ExchangeError(
            f"Rank {exchange.rank} is at {call.name.lower()}, but rank {rank} is at {Call(calls[rank]).name.lower()}. "
            "Every rank must make the same calls in the same order; one without data passes an empty batch."
        ) from failure
    if any(failed):
        rank = failed.index(True)
        reports = gather(exchange, failure and _describe(failure))
        raise failure or _revive(rank, *reports[rank])
    return split(exchange.all_to_all(np.concatenate(messages), sent, received), received)


def gather(exchange: Exchange, value: Any, failure: Exception | None = None) -> list[Any]:
    """Return every rank's `value`, which travels as JSON."""
    message = np.frombuffer(json.dumps(value).encode(), np.uint8)
    texts = deliver(exchange, Call.AGREEMENT, [message] * exchange.size, failure)
    return [json.loads(text.tobytes()) for text in texts]


@contextlib.contextmanager
def all_or_none(exchange: Exchange) -> Iterator[None]:
    """Wait until all ranks have run this block, which makes no collective call. If it raises on one, all raise."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    gather(exchange, None, failure)


def add_over_ranks(exchange: Exchange, vector: np.ndarray) -> np.ndarray:
    """Sum all ranks' vectors. Each rank adds up one part and sends it to the others, so all get the same bits."""
    size = exchange.size
    parts = [len(range(rank, len(vector), size)) for rank in range(size)]
    own = parts[exchange.rank]
    total = exchange.all_to_all(vector, parts, [own] * size).reshape(size, own).sum(axis=0)
    return np.asarray(exchange.all_to_all(np.tile(total, size), [own] * size, parts))


def _describe(failure: Exception) -> tuple[str, str, int | None]:
    return type(failure).__name__, getattr(failure, "strerror", None) or str(failure), getattr(failure, "errno", None)


def _revive(rank: int, kind: str, text: str, errno: int | None) -> Error:
    """Build the error that this rank raises for a failure on another."""
    from embedrock.checkpoint import StorageError

    if kind == InvalidArgumentError.__name__:
        return InvalidArgumentError(f"On rank {rank}: {text}")
    if kind == StorageError.__name__:
        return StorageError(errno, f"On rank {rank}: {text}")
    return ExchangeError(f"Rank {rank} failed with {kind}: {text}")
