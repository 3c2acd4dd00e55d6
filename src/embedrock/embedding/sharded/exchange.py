"""How ranks talk: one primitive, and on it the messages that also tell every rank when one has failed."""

import contextlib
import enum
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from embedrock.checkpoint import StorageError
from embedrock.errors import Error, InvalidArgumentError


class ExchangeError(Error, RuntimeError):
    """Another rank has died, has not answered in time, or is making a different call."""


class Exchange(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_to_all(self, data: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        """Send the next `sent[r]` elements of a vector to each rank `r`. Return what arrives, in the order of ranks."""


class Call(enum.IntEnum):
    """What a rank is doing. Ranks that disagree would read each other's messages as their own kind."""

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
    """Every rank's `value`, as JSON carries it."""
    message = np.frombuffer(json.dumps(value).encode(), np.uint8)
    texts = deliver(exchange, Call.AGREEMENT, [message] * exchange.size, failure)
    return [json.loads(text.tobytes()) for text in texts]


@contextlib.contextmanager
def together(exchange: Exchange) -> Iterator[None]:
    """Wait until all ranks have run this block, which makes no collective call. If it raises on one, all raise."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    gather(exchange, None, failure)


def add_over_ranks(exchange: Exchange, vector: np.ndarray) -> np.ndarray:
    """The sum of all ranks' vectors. Each rank adds one part and hands it round, so that all get the same bits."""
    size = exchange.size
    parts = [len(range(rank, len(vector), size)) for rank in range(size)]
    own = parts[exchange.rank]
    total = exchange.all_to_all(vector, parts, [own] * size).reshape(size, own).sum(axis=0)
    return exchange.all_to_all(np.tile(total, size), [own] * size, parts)


def split(vector: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
    """Consecutive views, in a fifth of the time of `np.split`."""
    end = 0
    return [vector[end : (end := end + length)] for length in lengths]


def _describe(failure: Exception) -> tuple[str, str, int | None]:
    return type(failure).__name__, getattr(failure, "strerror", None) or str(failure), getattr(failure, "errno", None)


def _revive(rank: int, kind: str, text: str, errno: int | None) -> Error:
    if kind == InvalidArgumentError.__name__:
        return InvalidArgumentError(f"On rank {rank}: {text}")
    if kind == StorageError.__name__:
        return StorageError(errno, f"On rank {rank}: {text}")
    return ExchangeError(f"Rank {rank} failed with {kind}: {text}")


class InProcess:
    """Ranks that are threads of one process. A group of one needs no thread."""

    def __init__(self, rank: int, posted: list[list[np.ndarray]], barrier: threading.Barrier) -> None:
        self.rank, self.size, self._posted, self._barrier = rank, len(posted), posted, barrier

    @staticmethod
    def group(size: int, timeout: float | None = None) -> list["InProcess"]:
        posted: list[list[np.ndarray]] = [[] for _ in range(size)]
        barrier = threading.Barrier(size, timeout=timeout)
        return [InProcess(rank, posted, barrier) for rank in range(size)]

    def all_to_all(self, data: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        if self.size == 1:
            return data
        self._posted[self.rank] = split(data, sent)
        self._wait()
        arrived = [messages[self.rank] for messages in self._posted]
        assert [len(message) for message in arrived] == list(received)
        result = np.concatenate(arrived)
        self._wait()  # nobody may post again, or reuse its data, until all have read
        return result

    def _wait(self) -> None:
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise ExchangeError("Another rank has not answered in time.") from None
