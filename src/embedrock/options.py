"""Declares a training option once, as a dataclass field with its default, help and check.

`er.train` takes the fields as keywords, and the command line makes a flag from each.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from embedrock.errors import InvalidArgumentError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WORD = r"(?:(?<=--model )|(?<=optimizer ))(?!must)[\w-]+"
_VALUE = rf"{_QUOTED}|-?\d[\d.e-]*(?<!\.)|VALUE|[.,](?= )|(?<=order )[dmy]{{3}}|{_WORD}"
_FLAG = re.compile(rf"(?<!\S)--([a-z][a-z\d-]+)(?: ({_VALUE}))?")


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


def as_keywords(message: str) -> str:
    """Rewrite the flags in a message as the keywords that a Python caller passes: `--l2 0` becomes `l2=0`."""

    def keyword(found: re.Match[str]) -> str:
        name, value = found[1].replace("-", "_"), found[2] or ""
        if name in ("numeric", "categorical", "ignore", "labels", "item_features") and value:
            value = "[]" if value == "''" else f"[{value}]"
        elif name in ("multi", "sequence") and value:
            value = "{" + value.replace("=", "': '") + "}"
        elif name in ("decimal", "date_order", "positive", "model", "optimizer") and value[:1] not in "'\"V":
            value = repr(value)
        elif name in ("keep_values", "refit"):
            value = "True"
        return f"{name}={value}"

    return _FLAG.sub(keyword, message)


@contextlib.contextmanager
def naming_keywords() -> Iterator[None]:
    """Have the errors that are raised inside name keywords instead of flags."""
    try:
        yield
    except InvalidArgumentError as error:
        error.args = (as_keywords(str(error)),)
        raise


def show_option(value: Any) -> str:
    """Write an option's value as its flag takes it."""
    if isinstance(value, Mapping):
        value = [f"{name}={separator}" for name, separator in value.items()]
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "''"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)
