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
_owner = os.getpid()


@functools.cache
def _team(size: int) -> Team | None:
    """Find torch's OpenMP runtime, if it has one. LLVM's and Intel's have GNU's entry point too."""
    library = ctypes.CDLL(torch._C.__file__)  # a symbol is also sought in the libraries that this one needs
    functions = [getattr(library, name, 0) for name in ("GOMP_parallel", "omp_get_thread_num")]
    parallel, thread_number = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    return Team(parallel, thread_number, size) if parallel and thread_number else None


def on_torchs_threads(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function`, and run its kernels on torch's threads unless the user has chosen another number."""
    # OpenMP hangs in a forked child, and starts its threads anew whenever a team's size changes.
    size = torch.get_num_threads()
    token = lent_team.set(_team(size) if may_use(size) and (size == 1 or os.getpid() == _owner) else None)
    try:
        return function(*args, **kwargs)
    finally:
        lent_team.reset(token)
