"""Puts work off until its result is first used: the import of a module, or the value of an attribute.

The work is done under a new `Lock`, which no thread waits for but `fork` does. A child that was forked in the middle of
another thread's import would wait for that module for ever.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock

T = TypeVar("T")


def module(name: str) -> Any:
    """Import a module. `fork` waits for that, since a child would hang on an import that it finds half done."""
    with Lock():
        return importlib.import_module(name)


def extra(name: str, path: str) -> Any:
    """Import the module at `path`, which needs the packages of the extra `name`, or say how to install them."""
    try:
        return module(path)
    except ModuleNotFoundError as error:
        raise InvalidArgumentError(
            f"This needs the package {error.name}. In Embedrock's folder, run: pip install '.[{name}]'"
        ) from None


def exports(package: str, *modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`, which import these modules, or names from them, on first use.

    A name is looked for in one module after another, so list the cheap and common ones first.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in modules:
            return module(f"{package}.{name}")
        if name in namespace["__all__"]:
            for path in (f"{package}.{each}" for each in modules):
                if path.endswith(f".{name}"):
                    return namespace.setdefault(name, module(path))
                if name in (found := vars(module(path))):
                    return namespace.setdefault(name, found[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*namespace, *namespace["__all__"]})


class attribute(Generic[T]):
    """A property that is computed on first use. Threads that race may each compute it, but all get the same value.

    `functools.cached_property` holds a lock in Python 3.11, which a child of `fork` may find taken for ever.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        with Lock():
            value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
