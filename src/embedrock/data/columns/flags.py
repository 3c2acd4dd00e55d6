"""Applies the user's `ColumnChoices` to the columns that the data has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from embedrock.data.columns.asides import Asides
from embedrock.data.columns.choices import ColumnChoices
from embedrock.data.columns.inference import as_flagged_numbers
from embedrock.data.columns.kinds.base import Column, Role
from embedrock.data.columns.kinds.category import CATEGORY, INTEGER_ID
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.lists import LIST, list_items
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.kinds.sequence import SEQUENCE
from embedrock.data.columns.labels import BinaryLabel, Label, NumericLabel, infer_label
from embedrock.data.columns.numbers import guess_numbers
from embedrock.data.columns.time_inference import as_dates
from embedrock.data.messages import Warn, quote, quote_all
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.names import fold, match_names
from embedrock.data.sources.text import TextColumn
from embedrock.errors import InvalidArgumentError

_USUAL_LABELS = (("label",), ("click", "clicked", "is_click", "target"), ("y",))  # in order of preference


def flagged_columns(choices: ColumnChoices, chunk: Chunk) -> dict[str, Column]:
    """Return the columns whose kind or role a flag has set, by their names in the data."""
    columns: dict[str, Column] = {}
    for flag, kind, role, separators in (
        ("--numeric", NUMBER, Role.FEATURE, dict.fromkeys(choices.numeric)),
        ("--categorical", CATEGORY, Role.FEATURE, dict.fromkeys(choices.categorical)),
        ("--ignore", CATEGORY, Role.IGNORED, dict.fromkeys(choices.ignore)),
        ("--multi", LIST, Role.FEATURE, choices.multi),
        ("--time", DATE, Role.TIME, dict.fromkeys(filter(None, [choices.time]))),
        ("--weight", NUMBER, Role.WEIGHT, dict.fromkeys(filter(None, [choices.weight]))),
    ):
        for given, separator in separators.items():
            name = _resolve(flag, given, chunk)
            earlier = columns.get(name)
            if earlier and (earlier.kind, earlier.role) != (kind, role) and not _is_refined(earlier, role):
                made = earlier.to_stored()["kind"]
                raise InvalidArgumentError(f"{flag}: another flag has already made {quote(name)} {made}.")
            columns[name] = Column(name, kind, "set by a flag", separator, role)
    listed = {_resolve("--sequence", x, chunk): _resolve("--sequence", y, chunk) for x, y in choices.sequence.items()}
    categories = dict.fromkeys(listed.values(), "--sequence") | ({choices.item: "--item"} if choices.item else {})
    for given, flag in categories.items():
        column = columns.setdefault(name := _resolve(flag, given, chunk), Column(name, CATEGORY, f"set by {flag}"))
        if (column.kind, column.role) != (CATEGORY, Role.FEATURE) or name in listed:
            raise InvalidArgumentError(f"{flag}: {quote(name)} must be a category, with one value in each row.")
    for name, owner in listed.items():
        if (column := columns.get(name, Column(name, LIST, ""))).kind is not LIST:
            raise InvalidArgumentError(
                f"--sequence: another flag has already made {quote(name)} {column.to_stored()['kind']}."
            )
        columns[name] = replace(
            column, kind=SEQUENCE, reason=f"lists {quote(owner)}", shares=owner, length=choices.max_length
        )
    return columns


def with_items(columns: list[Column], choices: ColumnChoices, path: str) -> list[Column]:
    """Mark the columns of --item and --item-features."""
    names = [column.name for column in columns]
    marked = {_among("--item-features", name, names, path) for name in (*choices.item_features, str(choices.item))}
    if unfit := [c.name for c in columns if c.name in marked and (c.shares or c.role in (Role.TIME, Role.WEIGHT))]:
        raise InvalidArgumentError(f"--item-features: {quote(unfit[0])} describes an event, and not its item.")
    return [replace(column, of_item=column.name in marked) for column in columns]


def _is_refined(earlier: Column, role: Role) -> bool:
    """A time or a weight is not a feature, so --ignore does not contradict it."""
    return earlier.role is Role.IGNORED and role is not Role.FEATURE


def refine(column: Column, sample: TextColumn, date_order: str | None, warn: Warn, *, may_be_dates: bool) -> Column:
    """Make a flagged category a date or an integer id if it is one, and warn of a separator that splits nothing.

    Flagged numbers are a vector if they come in lists.
    """
    if column.kind is NUMBER and column.role is Role.FEATURE:
        return as_flagged_numbers(column, sample)
    if column.kind is CATEGORY and column.role is Role.FEATURE:
        if may_be_dates and (found := as_dates(column.name, sample, date_order, warn)):
            return replace(found[0], reason=column.reason)
        numbers = guess_numbers(sample.values.drop_null())
        if np.all(numbers == np.rint(numbers)):
            return replace(column, kind=INTEGER_ID)
    if column.separator and list_items(sample.values, column.separator)[1].max(initial=0) == 1:
        warn(
            f"--multi: {quote(column.separator)} does not split the values of {quote(column.name)}, "
            f"such as {quote(sample.commonest(1)[0])}. Each is read as a list of one item."
        )
    return column


def asides(named: Mapping[str, str | None], labels: Sequence[str], names: Sequence[str], path: str) -> Asides:
    """Find the columns of --weight, --group and --time among `names`. They must differ, and none may be a label."""
    found, taken = {}, list(labels)
    for role, given in named.items():
        if given:
            found[role] = name = _among(f"--{role}", given, names, path)
            if name in taken:
                raise InvalidArgumentError(f"--{role}: {quote(name)} is a label, or has another role already.")
            taken.append(name)
    return Asides(**found)


def label_names(choices: ColumnChoices, chunk: Chunk) -> list[str]:
    """Return the columns that --label or --labels names, or else the one that has a label's usual name."""
    if choices.item:
        return [_resolve("--item", choices.item, chunk)]
    if len(set(names := [_resolve("--labels", name, chunk) for name in choices.labels])) < len(names):
        raise InvalidArgumentError(f"--labels names a column twice: {quote_all(names)}.")
    if names or choices.label is not None:
        return names or [_resolve("--label", str(choices.label), chunk)]
    for usual in _USUAL_LABELS:
        if candidates := [name for name in chunk.columns if fold(name) in usual]:
            break
    if len(candidates) != 1:
        hint = " If that is several columns, pass --separator." if len(chunk.columns) == 1 else ""
        raise InvalidArgumentError(
            f"Say with --label which column to predict. {chunk.path} has {quote_all(chunk.columns)}.{hint}"
        )
    return candidates


def choose_label(name: str, sample: TextColumn, flagged: Column | None, positive: str | None) -> Label:
    """Make the label numeric or binary, as --numeric or --positive says, or else as its values show."""
    if flagged is None:
        return infer_label(name, sample) if positive is None else BinaryLabel(name, positive=positive)
    if flagged.kind is not NUMBER or flagged.role is not Role.FEATURE:
        raise InvalidArgumentError(f"{quote(name)} is the label, so the only other flag that may name it is --numeric.")
    if positive is not None:
        raise InvalidArgumentError("--positive is for a binary label, but --numeric names the label.")
    return NumericLabel(name)


def _resolve(flag: str, name: str, chunk: Chunk) -> str:
    return _among(flag, name, list(chunk.columns), chunk.path)


def _among(flag: str, name: str, names: Sequence[str], path: str) -> str:
    if not (found := match_names([name], list(names), path)):
        raise InvalidArgumentError(f"{flag}: {path} has no column {quote(name)}. It has {quote_all(names)}.")
    return names[found[name]]
