"""Works out each table's learning rate, which is a constant or arrives with each update under a tag."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import arguments
from embedrock.embedding.config import TableConfig
from embedrock.errors import InvalidArgumentError
from embedrock.optimizers.base import DynamicLearningRate
from embedrock.optimizers.rules import Rules


class Rates:
    def __init__(self, tables: Sequence[TableConfig], rules: Sequence[Rules]) -> None:
        given = [table.optimizer and table.optimizer.learning_rate for table in tables]
        tags = {number: rate.tag for number, rate in enumerate(given) if isinstance(rate, DynamicLearningRate)}
        self.tag_count = _count_tags(set(tags.values()))
        self._tagged, self._tags = np.array(list(tags), int), np.array(list(tags.values()), int)
        self._divisors = {i: t for i, t in enumerate(tables) if rules[i].divides_by_learning_rate}
        self.constants = np.array(
            [0 if r is None or i in tags else arguments.number("learning_rate", r) for i, r in enumerate(given)],
            np.float32,
        )
        """A rate for each table, with 0 where it is dynamic."""
        self.check(self.constants, np.array([number not in tags for number in range(len(tables))]))

    def resolve(self, learning_rates: Any) -> np.ndarray:
        """Turn a caller's rate for each tag into a float32 rate for each table."""
        if learning_rates is None and not self.tag_count:
            return self.constants
        values = [] if learning_rates is None else learning_rates
        if not isinstance(values, list | tuple) and getattr(values, "ndim", None) != 1:
            raise InvalidArgumentError(f"learning_rates must be a list with a rate for each tag, but is {values!r}.")
        if len(values) != self.tag_count:
            raise InvalidArgumentError(
                f"learning_rates has {len(values)} rates, but the tables use {self.tag_count} dynamic tags: "
                "pass exactly one rate for each tag."
            )
        by_tag = [arguments.number(f"learning_rates[{tag}]", _unwrap(rate)) for tag, rate in enumerate(values)]
        rates = self.constants.copy()
        rates[self._tagged] = np.array(by_tag)[self._tags]
        return rates

    def check(self, rates: np.ndarray, in_use: np.ndarray) -> None:
        """Refuse a rate of 0 for a table in use whose optimizer divides by it, which would fill it with NaN."""
        for number, table in self._divisors.items():
            if in_use[number] and not rates[number] >= np.finfo(np.float32).tiny:
                raise InvalidArgumentError(
                    f"Table {table.name!r} has a learning rate of {rates[number]}, but its optimizer "
                    "divides by it. Keep it above 0, or set multiply_linear_by_learning_rate=True."
                )


def _unwrap(rate: Any) -> Any:
    return rate.item() if getattr(rate, "ndim", None) == 0 else rate


def _count_tags(tags: set[int]) -> int:
    for expected, found in enumerate(sorted(tags)):
        if found != expected:
            raise InvalidArgumentError(
                f"Dynamic learning rate tags must run from 0 without gaps, but tag {expected} is missing: tag {found} "
                f"stands in its place. There are {len(tags)} distinct tags, so they must be 0 to {len(tags) - 1}."
            )
    return len(tags)
