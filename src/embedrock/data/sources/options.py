"""The user's options for reading files. This module imports no PyArrow, so that the command line starts quickly."""

from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from embedrock import arguments
from embedrock.errors import InvalidArgumentError
from embedrock.options import Options, option

Data: TypeAlias = Any
"""A path or a list of paths, a data frame, an Arrow table or stream, a dict of columns, or a list of dicts."""


def _encoding(flag: str, value: Any) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError):
        raise InvalidArgumentError(f"{flag} takes a name such as utf-8 or shift_jis, not {value!r}.") from None
    return str(value)


def _separator(flag: str, value: Any) -> str:
    value = "\t" if value in ("\\t", "tab") else value  # a shell makes a real tab hard to type
    if not (isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\n\r\0'):
        raise InvalidArgumentError(f"{flag} takes one ASCII character other than a quote, or 'tab', not {value!r}.")
    return value


def _decimal(flag: str, value: Any) -> str:
    if value not in (".", ","):
        raise InvalidArgumentError(f"{flag} is '.' or ',', not {value!r}.")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """Overrules what the content of a file suggests, or settles what it leaves open."""

    encoding: str | None = option(None, "Of text files, such as utf-8 or shift_jis.", _encoding)
    separator: str | None = option(None, "Between fields: one character, or tab.", _separator)
    header: bool | None = option(None, "Whether a line names the columns.", arguments.flag)
    decimal: str | None = option(None, "The decimal mark, where a file leaves it open.", _decimal)
    date_order: str | None = option(
        None,
        "How to read 03/04/2024, where a column leaves it open: dmy or mdy.",
        arguments.choice,
        options=("dmy", "mdy"),
    )


FILE_OPTIONS = {field.name for field in fields(FileOptions)}
