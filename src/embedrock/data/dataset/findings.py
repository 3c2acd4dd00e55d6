"""Collects what is worth a warning while rows are read and encoded."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from embedrock.data.columns.encoder import Encoder, Rows
from embedrock.data.columns.kinds.base import Tokens
from embedrock.data.columns.labels import Label
from embedrock.data.columns.vocabulary import MISSING, RARE
from embedrock.data.messages import Warn, plural, quote, quote_all
from embedrock.exchange import Exchange, gather

MOST_NEGATIVES = 50  # among more values than this, a label's new one is no surprise
_MOST_NAMED = 5  # columns in one warning
_SURPRISE = 7.0  # in nats: a chance of one in a thousand
_FEWEST_UNSEEN, _MISSING_MARGIN = 10, 0.25
_NO_TALLY = np.zeros((1, 3), np.int64)


def tally(columns: Sequence[Tokens]) -> np.ndarray:
    """Count, for each column of ids: the rows without a value, the values that have no row, and all the values."""

    def count(ids: np.ndarray, lengths: np.ndarray | None) -> tuple[int, int, int]:
        values = int(np.count_nonzero(ids != MISSING))
        missing = len(ids) - values if lengths is None else int(np.count_nonzero(lengths == 0))
        return missing, int(np.count_nonzero(ids == RARE)), values

    return np.array([count(column.values, column.lengths) for column in columns])


class Findings:
    """Counts, by column, the values that are missing, that have no row, and the words among numbers."""

    def __init__(self) -> None:
        self.rows, self.tally = 0, _NO_TALLY
        self.strays: dict[str, int] = {}
        self.first_stray: dict[str, str | None] = {}
        self.warnings: dict[str, None] = {}
        self.negatives: dict[str, str] = {}
        """The label's values other than `--positive`, each with the first file that has it."""

    def add_rows(self, rows: Rows) -> None:
        self.rows += len(rows)
        for name, tokens in rows.columns.items():
            if tokens.strays:
                self.strays[name] = self.strays.get(name, 0) + tokens.strays
                self.first_stray.setdefault(name, tokens.first_stray)
            if tokens.warning:
                self.note(tokens.warning)
        if len(self.negatives) <= MOST_NEGATIVES:
            self.negatives |= dict.fromkeys(sorted(rows.negatives - self.negatives.keys()), rows.path)

    def merge(self, exchange: Exchange) -> None:
        """Become the findings of all ranks' rows."""
        first, *others = gather(exchange, copy.copy(self))
        vars(self).update(vars(first))
        for other in others:
            self.rows, self.tally = self.rows + other.rows, self.tally + other.tally
            self.strays, self.warnings = Counter(self.strays) + Counter(other.strays), self.warnings | other.warnings
            self.first_stray = other.first_stray | self.first_stray
            self.negatives = self.negatives | other.negatives | self.negatives  # earlier files and places come first

    def note(self, warning: str) -> None:
        self.warnings[warning] = None

    def unseen(self, encoder: Encoder) -> dict[str, int]:
        counts = self.tally[:, 1].tolist()
        return {codec.column.name: count for codec, count in zip(encoder.features, counts, strict=False) if count}

    def warn_of_values(self, warn: Warn) -> None:
        for name, count in self.strays.items():
            warn(f"{self.first_stray[name]}, which is not a number. It counts as missing ({count:,} such in all).")
        for warning in self.warnings:
            warn(warning)

    def warn_of_negatives(self, label: Label, known: Collection[str] | None, warn: Warn) -> None:
        """Warn of the label's values that are not `known`, or that look like `--positive`, since they count as 0."""
        like = "".join(filter(str.isalnum, (label.positive or "").lower()))
        new: dict[str, list[str]] = {}
        for value, path in self.negatives.items():
            is_alike = not like.isdigit() and "".join(filter(str.isalnum, value)) == like
            if is_alike or (known is not None and value not in known):
                new.setdefault(path, []).append(value)
        for path, values in new.items():
            warn(
                f"{path}: the label {quote(label.name)} has the new values {quote_all(values)}. They count as 0, "
                f"since they are not --positive {quote(label.positive or '')}."
            )

    def warn_of_changes(self, where: object, encoder: Encoder, warn: Warn) -> None:
        """Warn of the columns that are empty or unseen far more often than they were in training."""
        self.warn_of_values(warn)
        if self.negatives:
            self.warn_of_negatives(encoder.labels[0], encoder.negatives, warn)
        some = _MISSING_MARGIN * self.rows
        for codec, (missing, unseen, values) in zip(encoder.features, self.tally.tolist(), strict=False):
            if (missing <= some and unseen < _FEWEST_UNSEEN) or not (
                usual := encoder.usual.get(name := codec.column.name)
            ):
                continue
            is_empty = missing == self.rows and usual.missing < 1
            if (is_empty or missing > (usual.missing + _MISSING_MARGIN) * self.rows) and _is_no_chance(
                missing, self.rows, usual.missing
            ):
                share = "every row" if is_empty else f"{missing / self.rows:.0%} of the rows"
                name = codec.column.source
                warn(f"{where}: column {quote(name)} is empty in {share}, but was in {usual.missing:.0%} in training.")
            margin = max(0.05, min(usual.unseen, 1 - usual.unseen) / 2)
            if (
                unseen >= _FEWEST_UNSEEN
                and unseen > (usual.unseen + margin) * values
                and _is_no_chance(unseen, values, usual.unseen)
            ):
                warn(
                    f"{where}: {unseen / values:.0%} of the values of column {quote(name)} are unseen or rare in "
                    f"training, where {usual.unseen:.0%} would be usual. They are new, or are written another way."
                )

    def warn_of_unseen(self, encoder: Encoder, warn: Warn) -> None:
        if unseen := Counter(self.unseen(encoder)):
            columns = ", ".join(f"{count:,} in {quote(name)}" for name, count in unseen.most_common(_MOST_NAMED))
            end = ", ..." if len(unseen) > _MOST_NAMED else "."
            warn(f"{plural(unseen.total(), 'value')} unseen or rare in training: {columns}{end}")


def _is_no_chance(count: int, trials: int, usual: float) -> bool:
    """Tell by Chernoff's bound whether so many events are too many for their `usual` share."""
    usual = min(max(usual, 1e-6), 1 - 1e-6)
    terms = (count, usual), (trials - count, 1 - usual)
    return sum(n * math.log(n / (trials * share)) for n, share in terms if n) > _SURPRISE
