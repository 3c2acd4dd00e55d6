"""What the user has said about columns."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from embedrock import arguments
from embedrock.data.columns import Column
from embedrock.data.labels import guess_label_name
from embedrock.data.messages import quote, quote_all
from embedrock.data.names import match_names
from embedrock.errors import InvalidArgumentError

_REASON = "set by a flag"


@dataclass(frozen=True, kw_only=True)
class ColumnChoices:
    """The command line has a flag for each field. Whatever is left open is inferred."""

    label: str | None = None
    positive: str | None = None
    numeric: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    multi: Mapping[str, str] = field(default_factory=dict)  # column to separator
    min_count: int = 2

    def __post_init__(self) -> None:
        arguments.instance("--label", self.label, str | None, "the name of a column")
        arguments.instance("--positive", self.positive, str | None, "a value of the label, as text")
        arguments.instance("--multi", self.multi, Mapping, "a dict from column to separator")
        object.__setattr__(self, "min_count", arguments.integer("--min-count", self.min_count, at_least=1))
        for option in ("numeric", "categorical", "ignore"):
            names = getattr(self, option)
            arguments.instance(f"--{option}", names, str | list | tuple, "a list of names")
            object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))
        for text in (*self.numeric, *self.categorical, *self.ignore, *self.multi, *self.multi.values()):
            arguments.instance("Each column's name or separator", text, str, "text")
        for text in (self.positive or "", *self.multi.values()):
            if text.encode(errors="replace").decode() != text:
                raise InvalidArgumentError(f"--positive and --multi take UTF-8 text, which {quote(text)} is not.")
        for name in (name for name, separator in self.multi.items() if not separator):
            raise InvalidArgumentError(f"--multi: give {quote(name)} a separator, as in --multi 'genres=|'.")

    def label_name(self, names: list[str], path: str) -> str:
        """Which of a file's columns is the label."""
        return guess_label_name(names, path) if self.label is None else _resolve("--label", self.label, names, path)

    def flagged_columns(self, names: list[str], path: str) -> dict[str, Column]:
        """Those of a file's columns whose kind a flag has set."""
        wishes = [
            *(("--numeric", Column(name=name, kind="number", reason=_REASON)) for name in self.numeric),
            *(("--categorical", Column(name=name, kind="category", reason=_REASON)) for name in self.categorical),
            *(("--ignore", Column(name=name, kind="ignored", reason=_REASON)) for name in self.ignore),
            *(("--multi", Column(name=n, kind="list", reason=_REASON, separator=s)) for n, s in self.multi.items()),
        ]
        columns: dict[str, Column] = {}
        for flag, column in wishes:
            name = _resolve(flag, column.name, names, path)
            if name in columns and columns[name].kind != column.kind:
                raise InvalidArgumentError(f"{flag}: another flag has already made {quote(name)} {columns[name].kind}.")
            columns[name] = dataclasses.replace(column, name=name)
        return columns


def _resolve(flag: str, name: str, names: list[str], path: str) -> str:
    if not (found := match_names([name], names, path)):
        raise InvalidArgumentError(f"{flag}: {path} has no column {quote(name)}. It has {quote_all(names)}.")
    return names[found[name]]
