"""Lends torch's threads to the tables' kernels.

After a parallel op, torch's OpenMP workers spin for milliseconds on the very cores that our own would need: beside
them, a step on the one-hot workload took 6.1 ms instead of 3.5.
"""

import ctypes
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from embedrock.backends.threads import Team, get_num_threads, lent_team

P = ParamSpec("P")
T = TypeVar("T")

# Fewer are not worth waking a thread of ours, or waiting for one of torch's, which on a busy machine takes 4 ms.
FEWEST_SHARED_IDS = 8192
_CALLER_ALONE = Team(0, 0)


def _find_team() -> Team | None:
    """Find torch's OpenMP runtime, if it has one. LLVM's and Intel's have GNU's entry point too."""
    library = ctypes.CDLL(torch._C.__file__)  # a symbol is also sought in the libraries that this one needs
    functions = [getattr(library, name, 0) for name in ("GOMP_parallel", "omp_get_thread_num")]
    parallel, thread_number = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    return Team(parallel, thread_number) if parallel and thread_number else None


_team, _owner = _find_team(), os.getpid()


def on_torchs_threads(ids: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function`, and run its kernels on torch's threads if there are enough `ids` to share out."""
    # OpenMP hangs in a forked child, and starts its threads anew whenever a team's size changes.
    if os.getpid() != _owner or torch.get_num_threads() != get_num_threads():
        return function(*args, **kwargs)
    token = lent_team.set(_team if ids >= FEWEST_SHARED_IDS else _CALLER_ALONE)
    try:
        return function(*args, **kwargs)
    finally:
        lent_team.reset(token)
