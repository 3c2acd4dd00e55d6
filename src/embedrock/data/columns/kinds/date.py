"""Encodes a column of dates or times as a category whose values are instants, however they are spelled."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns import dates
from embedrock.data.columns.kinds.base import Column, Tokens
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.numbers import guess_numbers
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.spelling import standardise
from embedrock.data.messages import quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.data.sources.text import TextColumn, to_mask, to_text
from embedrock.errors import InvalidArgumentError


class Date(Category):
    form = Form.NEITHER

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        instants, text, warning = read_instants(chunk, column)
        if text:  # what is no date, such as "never", is a value like any other
            instants = pc.coalesce(to_text(instants), text.texts())
        tokens = self.keys(instants, chunk, column, tasks)
        tokens.warning = warning
        return tokens


def read_instants(chunk: Chunk, column: Column) -> tuple[pa.Int64Array, TextColumn | None, str | None]:
    """Return each row's microseconds since 1970, or null; the column's text, if it has that type; and any warning."""
    array, name = chunk.columns[column.source], column.source
    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        return standardise(array).cast(pa.timestamp("us"), safe=False).cast(pa.int64()), None, None
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return dates.from_numbers(np.asarray(array.cast("float64", safe=False))), None, None

    text, warning = chunk.text(name), None
    day_first, month_first = dates.readings(text.values)
    shown = dates.orders_shown(day_first, month_first)
    order = next(iter(shown)) if len(shown) == 1 else chunk.date_order or (None if shown else column.date_order)
    if not order and (found := chunk.find(name, to_mask(pc.not_equal(day_first, month_first))[text.codes])):
        raise InvalidArgumentError(
            f"{found}, which could have the day or the month first. Pass --date-order dmy or --date-order mdy."
        )
    instants = pc.coalesce(month_first, day_first) if order == "mdy" else pc.coalesce(day_first, month_first)
    if instants.null_count > text.values.null_count:
        instants = pc.coalesce(instants, dates.from_numbers(guess_numbers(text.values)))
    if column.date_order not in (None, order) and not chunk.date_order and order:
        warning = (
            f"{chunk.path}: column {quote(name)} has dates in the order {order}, but training had "
            f"{column.date_order}. Pass --date-order {order}, or long runs of ambiguous ones are misread."
        )
    return instants.take(text.codes), text, warning


DATE = Date("date")
