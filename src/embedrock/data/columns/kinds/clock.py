"""Reads the column of `--time`: as an order of rows, and as the hour of the day and the day of the week, in UTC."""

import numpy as np
import pyarrow as pa

from embedrock.data.columns import dates
from embedrock.data.columns.kinds.base import Column, Fitter, Past, Tokens
from embedrock.data.columns.kinds.date import read_instants
from embedrock.data.columns.kinds.number import Number
from embedrock.data.columns.numbers import guess_numbers
from embedrock.data.columns.python_cells import Form
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk, is_missing

LEAST_UNIX_TIME = 1e8  # 1973. A smaller number is a counter, or a day such as 20240304


class Cycle(Number):
    """Gives a row to each of the `count` parts of a cycle, which are so many `seconds` long."""

    form = Form.NEITHER

    def __init__(self, name: str, seconds: int, count: int) -> None:
        self.name, self.seconds, self.count = name, seconds, count

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        instants, _, warning = read_instants(chunk, column)
        parts = np.asarray(instants.fill_null(0)) // (self.seconds * dates.SECOND) % self.count
        tokens = Tokens(np.where(unread := np.asarray(instants.is_null()), np.nan, parts), warning=warning)
        if unread.any() and (found := chunk.find(column.source, unread & ~is_missing(chunk.columns[column.source]))):
            tokens.warning = f"{found}, which is not a time. It counts as missing."
        return tokens

    def fitter(self, column: Column, past: Past | None) -> Fitter:
        return super().fitter(column, Past(np.arange(self.count - 1) + 0.5))


HOUR = Cycle("hour", 3600, 24)
CYCLES = HOUR, Cycle("weekday", 86_400, 7)


def read_order(chunk: Chunk, column: Column) -> np.ndarray:
    """Return a float64 that grows with each row's time, or NaN."""
    times = np.asarray(read_instants(chunk, column)[0].cast(pa.float64(), safe=False))
    if pa.types.is_timestamp((array := chunk.columns[column.name]).type) or pa.types.is_date(array.type):
        return times
    numbers = guess_numbers((text := chunk.text(column.name)).values).take(text.codes)
    return np.where(np.abs(numbers) < LEAST_UNIX_TIME, numbers, times)
