"""Runs the work on chunks in parallel: Arrow's on Python threads, and our own kernels on the native pool."""

import array
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Function, Kernel, cold_kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.threads import get_num_threads

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # each holds a chunk in memory
_TASK_WORDS = 8  # a kernel's address, and up to seven arguments


def map_ahead(function: Callable[[T], R], items: Iterable[T], most_threads: int = _MOST_THREADS) -> Iterator[R]:
    """Map on threads, with results and errors in order. Unlike `Executor.map`, read only a few items ahead."""
    threads, items = min(get_num_threads(), most_threads), iter(items)
    if len(first := [*itertools.islice(items, 2)]) < 2:  # starting a thread would cost more than a small item does
        yield from map(function, first)
        return
    items = itertools.chain(iter(first), items)  # unlike the list, its iterator lets go of them
    del first
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[R]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Advance an iterator on another thread. It must not yield None."""
    results = map_ahead(lambda _: next(items, None), itertools.count(), most_threads=1)
    return iter(functools.partial(next, results), None)


class Tasks:
    """Collects calls of kernels, usually one for each column, and runs them as one job when the `with` block ends."""

    def __init__(self) -> None:
        self._words = array.array("q")
        self._held: list[object] = []
        self._afterwards: list[Callable[[], object]] = []

    def add(self, function: Function, *arguments: np.ndarray | int) -> None:
        """Add a call. An array is passed as its address, and is kept alive until the job has run."""
        self._held += [function, arguments]
        words = [function.address, *(address_of(x) if isinstance(x, np.ndarray) else x for x in arguments)]
        self._words.extend(words + [0] * (_TASK_WORDS - len(words)))

    def afterwards(self, function: Callable[[], object]) -> None:
        """Have `function` called once the job has run."""
        self._afterwards.append(function)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            current_pool().run(_run_task(), self._words.buffer_info()[0], len(self._words) // _TASK_WORDS)
            for function in self._afterwards:
                function()


@cold_kernel
def _run_task(k: Kernel, tasks: Expr, task: Expr, thread: Expr) -> None:
    words = Array(k, tasks) + task * _TASK_WORDS
    k.call(*(words[index] for index in range(_TASK_WORDS)))  # C's convention lets a kernel ignore spare arguments
