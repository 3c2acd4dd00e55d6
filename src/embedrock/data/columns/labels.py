"""Reads a label column as targets, and infers whether it is binary or numeric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.numbers import guess_numbers, read_numbers
from embedrock.data.columns.rules import LATEST
from embedrock.data.columns.spelling import spell
from embedrock.data.messages import quote, quote_all
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk, is_missing
from embedrock.data.sources.decimal_marks import MOSTLY
from embedrock.data.sources.text import TextColumn, to_mask
from embedrock.errors import InvalidArgumentError

TaskName = Literal["binary", "regression", "retrieval"]

_YES = pa.array(["yes", "y", "true", "t"])
_NO = pa.array(["no", "n", "false", "f"])


@dataclass(frozen=True)
class Label(ABC):
    """Describes a column to predict, and reads its targets."""

    name: str
    task: TaskName
    positive: str | None = None  # if set, this value is 1 and any other is 0
    optional: bool = False  # as one of `--labels` is. It is NaN in a row that lacks it

    @abstractmethod
    def read(self, chunk: Chunk) -> np.ndarray:
        """Return a float for each row. A row without a valid label is an error: it is never dropped."""

    def negatives(self, chunk: Chunk) -> set[str]:
        """Return the values that count as 0 only because they are not `positive`."""
        if self.positive is None:
            return set()
        text = chunk.text(self.name)
        return set(pc.utf8_lower(spell(text.values.filter(_classes(text, self.positive) == 0), LATEST)).to_pylist())

    def _checked(self, chunk: Chunk, targets: np.ndarray, expected: str) -> np.ndarray:
        """Return the targets, or refuse the first row whose label is missing, or else the first that is NaN."""
        if not np.isnan(targets).any():
            return targets
        missing = is_missing(chunk.columns[self.name])
        if not self.optional and (found := chunk.find(self.name, missing)):
            raise InvalidArgumentError(f"{found}, and every row needs a label. Fill it in, or remove the row.")
        if found := chunk.find(self.name, np.isnan(targets) & ~missing):
            raise InvalidArgumentError(f"{found}, but the label must be {expected}.")
        return targets

    def to_stored(self) -> dict[str, Any]:
        return {"name": self.name, "task": self.task, "positive": self.positive}


@dataclass(frozen=True)
class BinaryLabel(Label):
    task: TaskName = "binary"

    def read(self, chunk: Chunk) -> np.ndarray:
        text = chunk.text(self.name)
        expected = f"0/1, -1/1, yes/no or true/false. For a numeric label, pass --numeric {quote(self.name)}"
        targets = self._checked(chunk, _classes(text, self.positive).astype(np.float32).take(text.codes), expected)
        if self.positive is None:
            numbers = guess_numbers(text.values)
            if np.any(numbers == 0) and (found := chunk.find(self.name, (numbers == -1).take(text.codes))):
                raise InvalidArgumentError(f"{found}, and other rows have 0. A binary label is 0/1 or -1/1.")
        return targets


@dataclass(frozen=True)
class NumericLabel(Label):
    task: TaskName = "regression"

    def read(self, chunk: Chunk) -> np.ndarray:
        with Tasks() as tasks:
            numbers = read_numbers(chunk, self.name, tasks)
        numbers = np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, np.nan)
        return self._checked(chunk, numbers, "a finite number")


@dataclass(frozen=True)
class ItemLabel(Label):
    """Every row of a log of events is a positive. Its item is read as a feature."""

    task: TaskName = "retrieval"

    def read(self, chunk: Chunk) -> np.ndarray:
        if found := chunk.find(self.name, is_missing(chunk.columns[self.name])):
            raise InvalidArgumentError(f"{found}, and every row needs an item. Fill it in, or remove the row.")
        return np.ones(len(chunk), np.float32)


LABELS: dict[str, type[Label]] = {label.task: label for label in (BinaryLabel, NumericLabel, ItemLabel)}


def infer_label(name: str, sample: TextColumn) -> Label:
    """Decide from a sample of its values whether a label is binary or numeric."""
    counts = sample.counts() * ~sample.missing
    numbers = guess_numbers(sample.values)
    is_number = ~np.isnan(numbers)
    others = counts[np.isnan(_classes(sample, None))].sum()
    if not others and {-1, 0} <= set(numbers):
        raise InvalidArgumentError(
            f"The label {quote(name)} has both -1 and 0. Pass --numeric {quote(name)} to predict it as a number, "
            "or --positive 1 to predict 1 against the rest."
        )
    if others <= max(1, (1 - MOSTLY) * counts.sum()):
        return BinaryLabel(name)  # reading it names the line of any stray value
    if len(np.unique(numbers[is_number])) > 2 and 2 * counts[is_number].sum() > counts.sum():
        return NumericLabel(name)
    raise InvalidArgumentError(
        f"The label {quote(name)} has values such as {quote_all(sample.commonest(5))}. Pass --positive VALUE to say "
        f"which one counts as 1, or --numeric {quote(name)} to predict a number."
    )


def _classes(text: TextColumn, positive: str | None) -> np.ndarray:
    """Return 1 or 0 for each of `text.values`, or NaN where it is neither class."""
    words, numbers = pc.utf8_lower(text.values), guess_numbers(text.values)
    if positive is not None:
        wanted = pa.array([positive.strip()])
        spelled, wanted_spelled = (pc.utf8_lower(spell(x, LATEST)) for x in (text.values, wanted))
        same = to_mask(pc.is_in(words, pc.utf8_lower(wanted))) | to_mask(pc.is_in(spelled, wanted_spelled))
        same |= numbers == guess_numbers(wanted)[0]
        return np.where(text.missing, np.nan, same)
    yes = to_mask(pc.is_in(words, _YES)) | (numbers == 1)
    no = to_mask(pc.is_in(words, _NO)) | (numbers == 0) | (numbers == -1)
    return np.where(yes | no, yes, np.nan)
