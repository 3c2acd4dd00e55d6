"""The user's options for columns. This module imports no PyArrow, so that the command line starts quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from embedrock import arguments
from embedrock.data.messages import quote
from embedrock.errors import InvalidArgumentError
from embedrock.options import Options, option


def _name(flag: str, value: Any, described: str = "text") -> Any:
    arguments.instance(flag, value, str, described)
    return value


def _cell_text(flag: str, value: Any, described: str = "text") -> Any:
    if _name(flag, value, described).encode(errors="replace").decode() != value:
        raise InvalidArgumentError(f"--positive and --multi take UTF-8 text, which {quote(value)} is not.")
    return value


def _names(flag: str, value: Any) -> tuple[str, ...]:
    arguments.instance(flag, value, str | list | tuple, "a list of names")
    return (value,) if isinstance(value, str) else tuple(_name(f"Each name in {flag}", name) for name in value)


def _separators(flag: str, value: Any) -> dict[str, str]:
    arguments.instance(flag, value, Mapping, "a dict from column to separator")
    for name in _names(flag, [*value]):
        if not _cell_text(f"Each separator in {flag}", value[name]):
            raise InvalidArgumentError(f"--multi: give {quote(name)} a separator, as in --multi 'genres=|'.")
    return dict(value)


def _sequences(flag: str, value: Any) -> dict[str, str]:
    arguments.instance(flag, value, Mapping, "a dict from a list's column to that of its items")
    for name in _names(flag, [*value]):
        if not _name(f"Each column in {flag}", value[name]):
            raise InvalidArgumentError(
                f"--sequence: say whose values {quote(name)} lists, as in --sequence 'history=item'."
            )
    return dict(value)


@dataclass(frozen=True, kw_only=True)
class ColumnChoices(Options):
    """Says which column is the label, and overrides the kinds of others. Whatever is left open is inferred."""

    label: str | None = option(None, "The column to predict.", _name, "label or click", described="a column's name")
    labels: Sequence[str] = option((), "Several columns to predict with one model.", _names)
    positive: str | None = option(None, "The label's value that counts as 1.", _cell_text)
    numeric: Sequence[str] = option((), "Columns that are numbers.", _names)
    categorical: Sequence[str] = option((), "Columns that are categories or ids.", _names)
    ignore: Sequence[str] = option((), "Columns to leave out.", _names)
    multi: Mapping[str, str] = option({}, "A list column and its separator.", _separators)
    sequence: Mapping[str, str] = option({}, "An ordered list, and the column whose values it lists.", _sequences)
    max_length: int = option(
        50, "A sequence keeps so many of its latest items.", arguments.integer, at_least=1, at_most=10_000
    )
    item: str | None = option(None, "For two-tower: the column to retrieve.", _name)
    item_features: Sequence[str] = option((), "For two-tower: the columns that describe the item.", _names)
    min_count: int = option(2, "Values seen fewer times share one row.", arguments.integer, at_least=1)
    time: str | None = option(None, "When each row happened. The latest rows validate.", _name)
    group: str | None = option(None, "The user, session or query, for GAUC and NDCG.", _name)
    weight: str | None = option(None, "Each row's weight in the loss and the metrics.", _name)
    keep_values: bool = option(False, "Store the values' text, which ONNX needs.", arguments.flag)

    @property
    def asides(self) -> dict[str, str | None]:
        return {"weight": self.weight, "group": self.group, "time": self.time}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and (self.label is not None or self.positive is not None):
            raise InvalidArgumentError(
                "--label and --positive are for a single label, so they do not go with --labels."
            )
        if self.item and (self.labels or self.label is not None or self.positive is not None):
            raise InvalidArgumentError(
                "With --item, every row is a positive, so there is no --label. Keep only those rows."
            )
        if self.item_features and not self.item:
            raise InvalidArgumentError("--item-features needs --item.")
