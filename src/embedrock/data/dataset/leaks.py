"""Finds what would make validation flatter: a column that gives the label away, and rows that are copies."""

import math
from collections.abc import Mapping

import numpy as np

from embedrock.data.columns.hashing import NO_VALUE, hash_columns
from embedrock.data.columns.kinds.base import Column
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.labels import Label, NumericLabel
from embedrock.data.dataset.splits import Split
from embedrock.data.dataset.survey import Survey
from embedrock.data.messages import Warn, quote

_FEWEST_ROWS = 50  # with fewer, either could be chance
_NEARLY_ALL = 0.99
_MANY_COPIES = 0.05  # of the rows
_BEYOND_CHANCE = 10  # columns that depend on each other make rows repeat a few times as often, too


def warn_of_label_leaks(
    label: Label, columns: list[Column], labels: np.ndarray, sample: Mapping[str, np.ndarray], warn: Warn
) -> None:
    if len(labels := labels[labelled := ~np.isnan(labels)]) < _FEWEST_ROWS:
        return
    for column in columns:
        tokens, is_number = sample[column.name][labelled], column.kind is NUMBER
        known = ~np.isnan(tokens.view(np.float64)) if is_number else tokens != NO_VALUE
        is_filled, values = 2 * known.sum() >= len(known), tokens[known]
        if isinstance(label, NumericLabel):
            leaks = is_filled and is_number and _are_proportional(labels[known], values.view(np.float64))
        else:
            leaks = _marks_a_class(labels == 1, tokens) or (is_filled and _marks_a_class(labels[known] == 1, values))
            leaks = leaks or (is_filled and is_number and _has_a_threshold(labels[known] == 1, values.view(np.float64)))
        if leaks:
            warn(
                f"Column {quote(column.name)} alone gives away the label {quote(label.name)}, so the results may be "
                "too good. If it is not known when predictions are made, that is a leak: "
                f"pass --ignore {quote(column.name)}."
            )


def warn_of_item_leaks(item: str, columns: list[Column], survey: Survey, warn: Warn) -> None:
    """Warn of a query's column that follows from the item, and so gives it away."""
    for name in (name for name, sharer in survey.sharers.items() if sharer.ends_with_its_own):
        warn(f"Column {quote(name)} ends with each row's own item, which is a leak. List only what came before it.")
    sample, columns = survey.sample()[1], [column for column in columns if not column.shares]
    order = np.argsort(sample[item])
    repeats = np.diff(sample[item][order]) == 0
    for column in columns if repeats.sum() >= _FEWEST_ROWS else ():
        same = np.diff(sample[column.name][order]) == 0
        if not column.of_item and same[repeats].mean() >= _NEARLY_ALL and _chance_of_a_match(sample[column.name]) < 0.9:
            warn(
                f"Column {quote(column.name)} follows from the item, so in a query it gives the answer away. "
                f"Pass --item-features {quote(column.name)}."
            )


def _marks_a_class(is_positive: np.ndarray, tokens: np.ndarray) -> bool:
    """Tell whether one value, or the lack of one, is in the rows of a class and in no others."""
    fewest = min(int(is_positive.sum()), int((~is_positive).sum()))

    def marks(in_class: np.ndarray) -> bool:
        some = np.sort(tokens[np.flatnonzero(in_class)[:99]])
        has_value = tokens == some[len(some) // 2]  # a value that most rows have is their median
        return bool(np.count_nonzero(has_value != in_class) <= (1 - _NEARLY_ALL) * fewest)

    return fewest >= _FEWEST_ROWS // 10 and (marks(is_positive) or marks(~is_positive))


def _has_a_threshold(is_positive: np.ndarray, numbers: np.ndarray) -> bool:
    """Tell whether the label says on which side of some value a number is, as `liked` may of `rating`."""
    one, other = numbers[is_positive], numbers[~is_positive]
    return min(len(one), len(other)) >= _FEWEST_ROWS // 10 and bool(one.min() > other.max() or one.max() < other.min())


def _are_proportional(labels: np.ndarray, numbers: np.ndarray) -> bool:
    is_varied = np.abs(numbers).max() < 1e100 and np.ptp(numbers) and np.ptp(labels)
    return bool(is_varied and abs(np.corrcoef(labels, numbers)[0, 1]) > 0.9999)


def split_for_copies(survey: Survey, names: list[str], warn: Warn) -> Split | None:
    """Look for rows that were copied, label and all. Warn of them, and return a better split if there is one.

    Rows also repeat by chance, as they will in the future. Those are as frequent as their columns make them, and
    their labels differ.
    """
    labels, sample = survey.sample()
    pairs = _MANY_COPIES * len(labels) ** 2 / survey.train_rows  # of copies, that the sample would hold at least
    if pairs > _FEWEST_ROWS // 5 and not _chance_of_a_match(hash_columns([sample[x] for x in names], len(labels))):
        return None
    labels, hashes, share = survey.sample_by_content(names)
    labels = labels.astype(np.float64)
    whole = hash_columns([hashes, labels], len(labels))
    distinct = len(np.unique(whole))
    if distinct < _FEWEST_ROWS or distinct > (1 - _MANY_COPIES) * len(whole):
        return None
    alike, equal = (share * _chance_of_a_match(x) for x in (hashes, whole))
    chances = [_chance_of_a_match(sample[name]) for name in names]
    if alike < _BEYOND_CHANCE * math.prod(chances) or 1 - equal / alike > 0.2 * (1 - _chance_of_a_match(labels)):
        return None
    found = f"{1 - distinct / len(whole):.0%} of the rows are duplicates: copies of another row, label and all."
    # If one column decides the rest of its row, holding out all the copies would leave its values untrained.
    if alike >= 0.9 * min(chances) or distinct < 2 * _FEWEST_ROWS:
        warn(f"{found} The rows that are held out are then also trained on, so validation may flatter. Give --valid.")
        return None
    warn(f"{found} Each is kept on the same side of the validation split as its copies.")
    return survey.hold_by_content(names, hashes)


def _chance_of_a_match(values: np.ndarray) -> float:
    """Estimate the chance that two different rows have the same value."""
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1) / max(1, len(values) * (len(values) - 1)))
