"""Lets a package import a module only when one of its names is first used."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str, *modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`, which import these modules, or names from them, on first use.

    A name is looked for in one module after another, so list the cheap and common ones first.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in modules:
            return importlib.import_module(f"{package}.{name}")
        if name in namespace["__all__"]:
            for module in modules:
                if name in (found := vars(importlib.import_module(f"{package}.{module}"))):
                    return namespace.setdefault(name, found[name])
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
