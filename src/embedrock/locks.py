"""Locks that survive `fork`."""

import os
import threading
import weakref
from types import TracebackType


class Lock:
    """A reentrant lock that `fork` waits for, so that a child finds it free and what it guards whole."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with _registry_lock:
            _registry.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lock.release()


_registry: weakref.WeakSet[Lock] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held_for_fork = threading.local()


def _acquire_all() -> None:
    """Take every lock. Never wait for one while holding another: their owners nest them in any order."""
    while True:
        _registry_lock.acquire()
        _held_for_fork.locks = held = [_registry_lock]
        for lock in list(_registry):
            if not lock._lock.acquire(blocking=False):
                break
            held.append(lock._lock)
        else:
            return
        _release_all()
        with lock:
            pass


def _release_all() -> None:
    while _held_for_fork.locks:
        _held_for_fork.locks.pop().release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
