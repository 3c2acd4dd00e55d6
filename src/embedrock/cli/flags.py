"""Makes the commands' flags from the declared options, and reads their text."""

import csv
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.sources.options import FileOptions
from embedrock.errors import InvalidArgumentError
from embedrock.models.settings import Settings, Shape
from embedrock.options import flag, show_option

_PANELS = {
    "Files": FileOptions,
    "Columns": ColumnChoices,
    "Model": Shape,
    "Training": Settings,
}  # each with the options that it declares
_FIELDS = {field.name: field for options in _PANELS.values() for field in dataclasses.fields(options)}


def names(values: Iterable[str]) -> list[str] | None:
    """Split at commas. A name that holds a comma is quoted, as in CSV."""
    lines = (line for value in values for line in value.splitlines())
    found = [name.strip() for row in csv.reader(lines, skipinitialspace=True) for name in row]
    return list(filter(None, found)) or None


def _pairs(values: Iterable[str], default: str = "|") -> dict[str, str] | None:
    parts = (value.partition("=") for value in values)
    return {name: separator if equals else default for name, equals, separator in parts} or None


def _widths(text: str) -> list[int]:
    try:
        return [int(width) for width in text.split(",") if width.strip()]
    except ValueError:
        raise InvalidArgumentError(f"--layers takes widths such as 256,128, not {text!r}.") from None


_AS_TEXT: dict[Any, tuple[Any, str, Callable[[Any], Any]]] = {
    Sequence[str]: (list[str], "A,B", names),
    Mapping[str, str]: (list[str], "'A=B'", _pairs),
    Sequence[int]: (str, "N,N", _widths),
}
"""For an option's type that Typer cannot read: the type that it reads instead, a placeholder, and a parser."""


def with_flags(*options: Any) -> Callable[[Any], Any]:
    """Give a command a flag for each field of `options`. One that is not given is None, so `--resume` can tell."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(field) for each in options for field in dataclasses.fields(each)]
        command.__signature__ = inspect.Signature([*added, *(x.replace(kind=x.KEYWORD_ONLY) for x in own)])
        return command

    return decorate


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind, metavar, _ = _AS_TEXT.get(field.type, (field.type, None, None))
    default, panels = (
        field.metadata["default"],
        [x for x, cls in _PANELS.items() if field.name in inspect.get_annotations(cls)],
    )
    shown = field.metadata["shown"] or (show_option(default) if default or type(default) in (int, float) else False)
    option = typer.Option(
        flag(field.name) + (f"/{flag('no_' + field.name)}" if field.type == bool | None else ""),
        help=field.metadata["help"],
        metavar=metavar,
        show_default=shown,
        rich_help_panel=panels[0],
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def read_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the flags that were given to the options of `er.train`."""
    given = {name: value for name, value in flags.items() if value is not None}
    read = {name: form[2](given[name]) for name in given if (form := _AS_TEXT.get(_FIELDS[name].type))}
    return given | read | {"sequence": _pairs(given.get("sequence", ()), default="")}


def check_one_word_a_flag(words: list[str], files: list[str]) -> None:
    """Refuse a second word after a flag, which would be a training file: `--test test-*.csv` would leak silently."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for name, _, following in zip(words, words[1:], words[2:], strict=False):
        if len(files) == 1 or following not in files:
            continue
        if name == "--seen":
            raise InvalidArgumentError(
                f"--seen takes one file or folder, so {following} would be queries. Repeat it for each."
            )
        if name in ("--valid", "--test"):
            raise InvalidArgumentError(
                f"{name} takes one file or folder, so {following} would be trained on. Repeat {name} for each file, "
                "or name all training files before it."
            )
        if name in (
            "--numeric",
            "--categorical",
            "--ignore",
            "--labels",
            "--item-features",
            "--layers",
        ) and not os.path.exists(following):
            raise InvalidArgumentError(
                f"{following} does not exist. If it belongs to {name}, join the values with commas and no spaces."
            )
