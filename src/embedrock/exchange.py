"""Communication between ranks: one all-to-all primitive, and the collectives built on it, which share errors."""

import contextlib
import enum
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from embedrock.backends.protocol import Buffer, split
from embedrock.errors import Error, InvalidArgumentError

T = TypeVar("T")

_ENVELOPE = np.dtype([("call", "i4"), ("failed", "?"), ("spills", "?"), ("length", "i8"), ("start", "u1", 2032)], True)
"""The first thing that every call sends. Its size is fixed, so ranks can tell when they are at different calls."""
_ROOM = _ENVELOPE["start"].itemsize
_TOUCH_SECONDS = 3.0


class ExchangeError(Error, RuntimeError):
    """Another rank has died, has not answered in time, or is making a different call."""


class Exchange(Protocol):
    """This rank's connection to all `size` ranks of a job."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def start(self, sent: Sequence[Buffer], received: Sequence[int]) -> Callable[[], Buffer]:
        """Start to send the vector `sent[r]` to each rank `r`, and to receive `received[r]` elements from it.

        The function returned waits, and gives all that arrived as one vector. Until then `sent` must not change.
        """


class _Alone:
    rank, size = 0, 1

    def start(self, sent: Sequence[Buffer], received: Sequence[int]) -> Callable[[], Buffer]:
        return lambda: sent[0]


ALONE: Exchange = _Alone()
"""The exchange of a job that has one process."""


class Call(enum.IntEnum):
    """The kind of a collective call. Ranks compare it, so that none misreads a message of another kind."""

    LOOKUP = 1
    UPDATE = 2
    GRADIENT_NORM = 3
    AGREEMENT = 4


def deliver(exchange: Exchange, call: Call, messages: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Send the bytes `messages[r]` to each rank `r`. That is one collective, or two if any message is long."""
    envelopes = np.zeros(exchange.size, _ENVELOPE)
    envelopes["length"] = lengths = [len(message) for message in messages]
    envelopes["spills"] = max(lengths) > _ROOM
    for start, message in zip(envelopes["start"], messages, strict=True):
        if len(message) <= _ROOM:
            start[: len(message)] = message
    envelopes = _open(exchange, call, envelopes, None)
    lengths = envelopes["length"].tolist()
    arrived = [start[:length] for start, length in zip(envelopes["start"], lengths, strict=True)]
    if envelopes["spills"].any():
        lengths = [length * (length > _ROOM) for length in lengths]
        rest = exchange.start([message[: len(message) * (len(message) > _ROOM)] for message in messages], lengths)()
        arrived = [long if len(long) else short for short, long in zip(arrived, split(rest, lengths), strict=True)]
    return arrived


def announce(exchange: Exchange, call: Call, failure: Exception) -> None:
    """Take part in `call` with a failure, so that it raises on all ranks, this one included."""
    _open(exchange, call, np.zeros(exchange.size, _ENVELOPE), failure)


def _open(exchange: Exchange, call: Call, envelopes: np.ndarray, failure: Exception | None) -> np.ndarray:
    envelopes["call"], envelopes["failed"] = call, failure is not None
    sent = envelopes.view(np.uint8).reshape(exchange.size, -1)
    envelopes = np.frombuffer(exchange.start(list(sent), [_ENVELOPE.itemsize] * exchange.size)(), _ENVELOPE)
    calls, failed = envelopes["call"].tolist(), envelopes["failed"].tolist()
    if any(failed):
        rank = failed.index(True)
        reports = gather(exchange, failure and _describe(failure))
        error = failure or _revive(rank, *reports[rank])
        vars(error)["is_on_all_ranks"] = True
        raise error
    if set(calls) != {call}:
        rank = next(rank for rank, other in enumerate(calls) if other != call)
        raise ExchangeError(
            f"Rank {exchange.rank} is at {call.name.lower()}, but rank {rank} is at {Call(calls[rank]).name.lower()}. "
            "Every rank must make the same calls in the same order; one without data passes an empty batch."
        )
    return envelopes


@contextlib.contextmanager
def all_or_none(exchange: Exchange) -> Iterator[None]:
    """Wait until all ranks have run this block. If it raises on one, the others raise at their next call."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, ExchangeError) or hasattr(error, "is_on_all_ranks")):
            announce(exchange, Call.AGREEMENT, error)
        raise
    gather(exchange, None)


def trade(exchange: Exchange, values: Sequence[T]) -> list[T]:
    """Send `values[r]` to each rank `r`, and return what each has sent here. They are pickled, as torch's are."""
    if exchange.size == 1:
        return [*values]
    sent = {id(value): value for rank, value in enumerate(values) if rank != exchange.rank}
    pickles = {
        key: np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8) for key, value in sent.items()
    }
    arrived = deliver(exchange, Call.AGREEMENT, [pickles.get(id(value), np.empty(0, np.uint8)) for value in values])
    return [values[rank] if rank == exchange.rank else pickle.loads(x.data) for rank, x in enumerate(arrived)]


def gather(exchange: Exchange, value: T) -> list[T]:
    """Return every rank's `value`."""
    return trade(exchange, [value] * exchange.size)


def from_first(exchange: Exchange, value: Any) -> Any:
    """Return rank 0's `value`."""
    return gather(exchange, None if exchange.rank else value)[0]


def check_same(exchange: Exchange, what: str, value: Any) -> None:
    """Raise on all ranks unless all have the same `value`, which comes from the user's files or flags."""
    first, *others = gather(exchange, value)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise InvalidArgumentError(f"Ranks 0 and {rank} have different {what}. Give all the same files and flags.")


def add_up(exchange: Exchange, *values: Any) -> list[Any]:
    """Return the sum of each of these values over the ranks."""
    return list(map(sum, zip(*gather(exchange, values), strict=True)))


def sum_before(exchange: Exchange, count: int) -> int:
    """Return the sum of the earlier ranks' counts."""
    return sum(gather(exchange, count)[: exchange.rank])


def in_turn(exchange: Exchange, own: Iterable[T]) -> Iterator[T]:
    """Yield all ranks' items on every rank, one at a time: those of rank 0 first. None is not an item."""
    items = iter(own)
    for rank in range(exchange.size):
        while (item := gather(exchange, next(items, None) if rank == exchange.rank else None)[rank]) is not None:
            yield item


def keeping_touch(exchange: Exchange, own: Iterable[T]) -> Iterator[T]:
    """Yield this rank's items, and then wait for the others to finish theirs, however much longer they take.

    The ranks meet every few seconds, so none times out and all soon hear of a failure. Make no other call meanwhile.
    """
    met = time.monotonic()
    for item in own:
        yield item
        if time.monotonic() > met + _TOUCH_SECONDS:
            gather(exchange, False)
            met = time.monotonic()
    while not all(gather(exchange, True)):
        pass


def start_sum(exchange: Exchange, vector: np.ndarray) -> Callable[[], np.ndarray]:
    """Start to sum all ranks' vectors. The function returned gives the sum, which has the same bits on all."""
    rank, size = exchange.rank, exchange.size
    if size == 2:  # swapping the vectors sends no more than the way below, in one collective less
        swapped = exchange.start([vector[:0], vector][:: -1 if rank else 1], [0, len(vector)][:: -1 if rank else 1])
        return lambda: np.add(vector, swapped())
    lengths = [len(range(other, len(vector), size)) for other in range(size)]
    parts = exchange.start(split(vector, lengths), [lengths[rank]] * size)
    return lambda: exchange.start([parts().reshape(size, lengths[rank]).sum(axis=0)] * size, lengths)()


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
