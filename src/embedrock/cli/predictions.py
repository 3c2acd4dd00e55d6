"""Writes predictions and recommendations as CSV, after any columns that the user keeps, and vectors as Parquet."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedrock.checkpoint.folder import replacing
from embedrock.data.columns.spelling import standardise
from embedrock.data.messages import Warn, once, quote, quote_all
from embedrock.data.parallel import map_ahead
from embedrock.data.sources.text import ITEM_END, to_text
from embedrock.errors import InvalidArgumentError

# A spreadsheet would compute these. A negative number, or an id such as `-x7` or `@ann`, can call nothing.
_FORMULA = r"^\s*(=|[-+@].*([(!|&*/^]|[^eE]\+|\d-\d*$))"


def write_predictions(
    out: TextIO, names: Sequence[str], parts: Iterable[tuple[Sequence[pa.Array], np.ndarray]], warn: Warn
) -> None:
    """Write a header of `names`, and a line for each row of each part: its kept columns, and then its predictions."""
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"--keep: the output would have two columns of one name: {quote_all(names)}.")
    if isinstance(out, io.TextIOWrapper) and not out.isatty():
        out.reconfigure(encoding="utf-8")  # which can hold any kept value
    warn = once(warn)

    def cells(name: str, column: pa.Array) -> pa.StringArray:
        is_id = (
            pa.types.is_floating(column.type) or column.type == pa.uuid()
        )  # as 12345678901, and not 1.2345678901e+10
        column = standardise(column) if is_id else column
        texts = pc.replace_substring(pc.utf8_rtrim(to_text(column), ITEM_END), ITEM_END, "|").fill_null("")
        if pc.any(formulas := pc.match_substring_regex(texts, _FORMULA)).as_py():
            warn(f"Values of {quote(name)} that a spreadsheet would take for formulas now start with a '.")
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


def recommendations(
    found: Iterable[tuple[Sequence[pa.Array], np.ndarray, np.ndarray]], names: np.ndarray
) -> Iterator[tuple[Sequence[pa.Array], np.ndarray]]:
    """Make a line of each item that was found: the kept columns, its row, its rank and its text, and its score."""
    start = 0
    for kept, best, scores in found:
        rows, places = np.nonzero(~np.isnan(scores))
        if len(rows):
            own = [start + rows, places + 1, names[best[rows, places]]]
            yield [*(column.take(rows) for column in kept), *map(pa.array, own)], scores[rows, places]
        start += len(best)


def write_vectors(path: str, values: np.ndarray, vectors: np.ndarray) -> None:
    import pyarrow.parquet

    lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with replacing(path, ".parquet") as draft:
        pyarrow.parquet.write_table(pa.table({"value": pa.array(values, pa.string()), "vector": lists}), draft)
