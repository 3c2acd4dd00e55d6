"""The label column: which it is, whether it is binary or numeric, and how it is spelled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.chunks import Cells, Chunk, to_mask
from embedrock.data.messages import quote, quote_all
from embedrock.data.names import fold
from embedrock.data.numbers import MOSTLY, guess_numbers, read_numbers
from embedrock.errors import InvalidArgumentError

Task = Literal["binary", "regression"]

_USUAL_NAMES = (("label",), ("click", "clicked", "is_click", "target"), ("y",))  # from the surest down
_YES = pa.array(["yes", "y", "true", "t"])
_NO = pa.array(["no", "n", "false", "f"])


@dataclass(frozen=True, kw_only=True)
class Label:
    name: str
    task: Task
    positive: str | None = None  # if set, this value is 1 and any other is 0

    def read(self, chunk: Chunk) -> np.ndarray:
        """A float32 for each row. A row without a valid label is an error: it is never dropped."""
        cells = chunk.columns[self.name]
        if self.task == "regression":
            numbers = read_numbers(chunk, self.name)
            values = np.where(np.abs(numbers) <= np.finfo(np.float32).max, numbers, np.nan)
            expected = "a number."
        else:
            values = _classes(cells, self.positive)
            expected = f"0/1, -1/1, yes/no or true/false. For a numeric label, pass --numeric {quote(self.name)}."
        if found := chunk.find(self.name, cells.missing):
            raise InvalidArgumentError(f"{found}, and every row needs a label. Fill it in, or remove the row.")
        if found := chunk.find(self.name, np.isnan(values)):
            raise InvalidArgumentError(f"{found}, but the label must be {expected}")
        if self.task == "binary" and self.positive is None:
            numbers = guess_numbers(cells.values)
            if chunk.find(self.name, numbers == 0) and (found := chunk.find(self.name, numbers == -1)):
                raise InvalidArgumentError(f"{found}, and other rows have 0. A binary label is 0/1 or -1/1.")
        return values.astype(np.float32).take(cells.codes)


def guess_label_name(names: Sequence[str], path: str) -> str:
    for usual in _USUAL_NAMES:
        if candidates := [name for name in names if fold(name) in usual]:
            break
    if len(candidates) != 1:
        raise InvalidArgumentError(f"Say with --label which column to predict. {path} has {quote_all(names)}.")
    return candidates[0]


def infer_label(name: str, sample: Cells, *, numeric: bool, positive: str | None) -> Label:
    if numeric and positive is not None:
        raise InvalidArgumentError("--positive is for a binary label, but --numeric names the label.")
    if numeric or positive is not None:
        return Label(name=name, task="regression" if numeric else "binary", positive=positive)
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
        return Label(name=name, task="binary")  # reading it names the line of any stray value
    if len(np.unique(numbers[is_number])) > 2 and 2 * counts[is_number].sum() > counts.sum():
        return Label(name=name, task="regression")
    raise InvalidArgumentError(
        f"The label {quote(name)} has values such as {quote_all(sample.commonest(5))}. Pass --positive VALUE to say "
        f"which one counts as 1, or --numeric {quote(name)} to predict a number."
    )


def _classes(cells: Cells, positive: str | None) -> np.ndarray:
    """1, 0 or NaN for each of the column's `values`."""
    words, numbers = pc.utf8_lower(cells.values), guess_numbers(cells.values)
    if positive is not None:
        wanted = pa.array([positive.strip()])
        same = to_mask(pc.is_in(words, pc.utf8_lower(wanted))) | (numbers == guess_numbers(wanted)[0])
        return np.where(cells.missing, np.nan, same)
    yes = to_mask(pc.is_in(words, _YES)) | (numbers == 1)
    no = to_mask(pc.is_in(words, _NO)) | (numbers == 0) | (numbers == -1)
    return np.where(yes | no, yes, np.nan)
