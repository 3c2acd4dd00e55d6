"""Lends torch's threads to the tables' kernels.

After a parallel op, torch's OpenMP workers spin for milliseconds on the very cores that our own would need: beside
them, a step on the one-hot workload took 6.1 ms instead of 3.5.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from embedrock.backends.threads import Team, lent_team, may_use

P = ParamSpec("P")
T = TypeVar("T")

# Fewer are not worth waking a thread of ours, or waiting for one of torch's, which on a busy machine takes 4 ms.
FEWEST_SHARED_IDS = 8192
_CALLER_ALONE = Team(0, 0, 1)


@functools.cache
def _team(size: int) -> Team | None:
    """Find torch's OpenMP runtime, if it has one. LLVM's and Intel's have GNU's entry point too."""
    library = ctypes.CDLL(torch._C.__file__)  # a symbol is also sought in the libraries that this one needs
    functions = [getattr(library, name, 0) for name in ("GOMP_parallel", "omp_get_thread_num")]
    parallel, thread_number = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    return Team(parallel, thread_number, size) if parallel and thread_number else None


_owner = os.getpid()


def on_torchs_threads(ids: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function`, and run its kernels on torch's threads if there are enough `ids` to share out."""
    if not may_use(size := torch.get_num_threads()):  # OpenMP starts its threads anew whenever a team's size changes
        team = None
    elif size == 1 or ids < FEWEST_SHARED_IDS:
        team = _CALLER_ALONE
    else:
        team = _team(size) if os.getpid() == _owner else None  # OpenMP hangs in a forked child
    token = lent_team.set(team)
    try:
        return function(*args, **kwargs)
    finally:
        lent_team.reset(token)
