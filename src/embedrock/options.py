"""Declares a training option once, as a dataclass field with its default, help and check.

`er.train` takes the fields as keywords, and the command line makes a flag from each.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from embedrock.errors import InvalidArgumentError


def option(default: Any, help: str, check: Callable[..., Any], shown: str = "", **limits: Any) -> Any:
    """Declare a field. `check(flag, value, **limits)` returns its value, and `shown` puts a default in words."""
    metadata = {"help": help, "check": functools.partial(check, **limits), "shown": shown}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata | {"default": default})


class Options:
    """The base of a frozen dataclass whose fields are all options. None is not checked where it is the default."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None or field.metadata["default"] is not None:
                object.__setattr__(self, field.name, field.metadata["check"](flag(field.name), value))


def check_known(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(given).difference(known)):
        raise InvalidArgumentError(f"There is no option {unknown[0]!r}. There are {', '.join(sorted(known))}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def show_option(value: Any) -> str:
    """Write an option's value as its flag takes it."""
    if isinstance(value, Mapping):
        value = [f"{name}={separator}" for name, separator in value.items()]
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "''"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)
