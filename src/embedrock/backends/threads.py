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
    size: int


lent_team: contextvars.ContextVar[Team | None] = contextvars.ContextVar("lent_team", default=None)
"""While this is set, parallel work runs on that team. Otherwise its idle threads would spin on our pool's cores."""
NO_TEAM = Team(0, 0, size=1)
"""Lend this to keep a small job on the calling thread."""


def set_num_threads(n: int) -> None:
    """Set how many threads the CPU back end uses, in the whole process.

    The default is the number of cores that affinity and container limits allow. The torch module's default is torch's
    own number.

    Args:
        n: The number of threads, the caller's included.
    Raises:
        InvalidArgumentError: `n` is not an integer from 1 to 1024.
    Example:
        >>> er.set_num_threads(2)
        >>> er.get_num_threads()
        2
    """
    global _chosen
    _chosen = arguments.integer("The number of threads", n, at_least=1, at_most=MAX_THREADS)


def get_num_threads() -> int:
    """Return how many threads the CPU back end uses.

    Returns:
        The number of threads, the caller's included.
    Example:
        >>> er.set_num_threads(1)
        >>> er.get_num_threads()
        1
    """
    return _chosen or _default()


def may_use(threads: int) -> bool:
    """Return whether the user has left the number of threads open, or has chosen this one."""
    return _chosen in (None, threads)


def share_cores(processes: int) -> None:
    """Use an even share of the cores among this many processes, unless the user has chosen a number."""
    if _chosen is None:
        set_num_threads(max(machine.usable_cores() // processes, 1))
