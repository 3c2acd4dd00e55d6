"""How many threads the CPU back end uses."""

import contextvars
import functools
import os
from typing import NamedTuple

from embedrock import arguments, machine

MAX_THREADS = 1024
_chosen: int | None = None
_default = functools.cache(machine.usable_cores)
os.register_at_fork(after_in_child=_default.cache_clear)  # a child is often pinned to other cores


class Team(NamedTuple):
    """Another library's OpenMP threads: the addresses of its `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int
    thread_number: int


lent_team: contextvars.ContextVar[Team | None] = contextvars.ContextVar("lent_team", default=None)
"""While this is set, parallel work runs on that team. Its threads spin when idle, on the cores that ours would need."""


def set_num_threads(n: int) -> None:
    """Use `n` threads, the caller's included. The default is the cores that affinity and container limits allow."""
    global _chosen
    _chosen = arguments.integer("The number of threads", n, at_least=1, at_most=MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads in use, the caller's included."""
    return _chosen or _default()
