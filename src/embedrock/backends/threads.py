"""How many threads the CPU back end uses."""

import functools
import os

from embedrock import arguments, machine

MAX_THREADS = 1024
_chosen: int | None = None
_default = functools.cache(machine.usable_cores)
os.register_at_fork(after_in_child=_default.cache_clear)  # a child is often pinned to other cores


def set_num_threads(n: int) -> None:
    """Use `n` threads, the caller's included. The default is the cores that affinity and container limits allow."""
    global _chosen
    _chosen = arguments.integer("The number of threads", n, at_least=1, at_most=MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads in use, the caller's included."""
    return _chosen or _default()
