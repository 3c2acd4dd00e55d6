"""Stand-ins for classes that release 0.1.0 pickled and that no longer exist."""

import sys
import types


class Retired:
    """Holds the attributes of such an object, until the `__setstate__` of its owner takes what it needs."""


def register(*names: str) -> None:
    """Let pickle find a stand-in under each of these names. A module that still exists must be imported first."""
    for name in names:
        module, _, attribute = f"embedrock.{name}".rpartition(".")
        setattr(sys.modules.setdefault(module, types.ModuleType(module)), attribute, Retired)
