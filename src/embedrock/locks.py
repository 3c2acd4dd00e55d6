"""Locks that survive `fork`."""

import _thread
import os
import threading
import weakref


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that `fork` waits for, so that a child finds the lock free and the guarded state consistent.

    It is a subclass because a Ctrl-C can land inside an `__exit__` written in Python, and leave the lock held.
    """

    def __init__(self) -> None:
        with _registry_lock:
            _registry.add(self)


_registry: weakref.WeakSet[Lock] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held_for_fork = threading.local()


def _acquire_all() -> None:
    """Take every lock. It never waits for one while holding another, because their owners nest them in any order."""
    while True:
        _registry_lock.acquire()
        _held_for_fork.locks = held = [_registry_lock]
        for lock in list(_registry):
            if not lock.acquire(blocking=False):
                break
            held.append(lock)
        else:
            return
        _release_all()
        with lock:
            pass


def _release_all() -> None:
    while _held_for_fork.locks:
        _held_for_fork.locks.pop().release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
