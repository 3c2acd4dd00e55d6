"""Processes several chunks at once on threads. Arrow and NumPy release the GIL for most of that work."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from embedrock.backends.threads import get_num_threads

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4  # each holds a chunk in memory


def map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map on threads, with results and errors in order. Unlike `Executor.map`, read only a few items ahead."""
    threads = min(get_num_threads(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[R]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
