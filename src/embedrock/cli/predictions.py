"""Writes predictions as CSV, after any columns of the input that the user keeps."""

from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.data.columns.spelling import standardise
from embedrock.data.messages import Warn, once, quote
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.text import ITEM_END, to_text

# A spreadsheet would compute these. A negative number, or an id such as `-x7` or `@ann`, can call nothing.
_FORMULA = r"^\s*(=|[-+@].*([(!|&*/^]|[^eE]\+|\d-\d*$))"


def write_predictions(
    out: TextIO, names: Sequence[str], parts: Iterable[tuple[Sequence[pa.Array], np.ndarray]], warn: Warn
) -> None:
    """Write a header of `names`, and a line for each row of each part: its kept columns, and then its predictions."""
    warn = once(warn)

    def cells(name: str, column: pa.Array) -> pa.StringArray:
        is_id = (
            pa.types.is_floating(column.type) or column.type == pa.uuid()
        )  # as 12345678901, and not 1.2345678901e+10
        column = standardise(column) if is_id else column
        texts = pc.replace_substring(pc.utf8_rtrim(to_text(column), ITEM_END), ITEM_END, "|").fill_null("")
        if pc.any(formulas := pc.match_substring_regex(texts, _FORMULA)).as_py():
            warn(f"--keep: values of {quote(name)} that a spreadsheet would take for formulas now start with a '.")
            texts = pc.if_else(formulas, pc.binary_join_element_wise("'", texts, ""), texts)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(texts, '[",\r\n]'), quoted, texts)

    def lines(part: tuple[Sequence[pa.Array], np.ndarray]) -> str:
        kept, predictions = part
        numbers = [to_text(pa.array(column)) for column in predictions.reshape(len(predictions), -1).T]
        rows = pc.binary_join_element_wise(*map(cells, names, kept), *numbers, ",")
        return str(pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")[0].as_py())

    header = ",".join(cells("the header", pa.array(names)).to_pylist()) + "\n"
    for text in map_ahead(lines, parts):  # the header waits for the first rows, so that a refused file prints nothing
        out.writelines([header, text, "\n"])
        header = ""
    print(header, end="", file=out, flush=True)
