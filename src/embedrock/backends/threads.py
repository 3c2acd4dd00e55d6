"""How many threads the CPU back end uses."""

import functools
import numbers
import os

from embedrock import machine
from embedrock.errors import InvalidArgumentError

MAX_THREADS = 1024
_chosen: int | None = None
_default = functools.cache(machine.usable_cores)
os.register_at_fork(after_in_child=_default.cache_clear)  # a child is often pinned to other cores


def set_num_threads(n: int) -> None:
    """Use `n` threads, the caller's included. The default is the cores that affinity and container limits allow."""
    global _chosen
    if isinstance(n, bool) or not isinstance(n, numbers.Integral) or not 1 <= n <= MAX_THREADS:
        raise InvalidArgumentError(f"The number of threads must be an integer from 1 to {MAX_THREADS}, but is {n!r}.")
    _chosen = int(n)


def get_num_threads() -> int:
    """The number of threads in use, the caller's included."""
    return _chosen or _default()
