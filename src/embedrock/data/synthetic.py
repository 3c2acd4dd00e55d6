"""Generates click logs in Criteo's layout, from a model whose true probabilities are known."""

from collections.abc import Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from embedrock.data.columns.hashing import hash_rows
from embedrock.data.sources.names import CRITEO_CATEGORIES, CRITEO_NUMBERS

# fmt: off
CRITEO_SIZES = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10, 5652,
    2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)
# fmt: on

_ROWS_AT_ONCE = 50_000
_PAIRS = ((5, 13), (16, 21), (22, 24), (1, 19))  # categories whose effects multiply, which a linear model cannot fit
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_click_log(
    file: IO[bytes], rows: int, *, seed: int, sizes: Sequence[int] = CRITEO_SIZES
) -> tuple[np.ndarray, np.ndarray]:
    """Write `rows` rows, and return their labels and true probabilities. `seed` picks the rows, not the model.

    Category `i` draws from `sizes[i]` values by Zipf's law, and every value has a fixed effect of its own.
    """
    random = np.random.default_rng(seed)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    labels, probabilities = [], []
    for start in range(0, rows, _ROWS_AT_ONCE):
        table, chances = _draw(min(_ROWS_AT_ONCE, rows - start), sizes, random)
        pyarrow.csv.write_csv(table, file, options)
        labels.append(table["label"].to_numpy())
        probabilities.append(chances)
    return np.concatenate(labels), np.concatenate(probabilities)


def _draw(rows: int, sizes: Sequence[int], random: np.random.Generator) -> tuple[pa.Table, np.ndarray]:
    logits, columns = np.full(rows, -1.5), {}
    for index, name in enumerate(CRITEO_NUMBERS):
        level, absent = random.standard_normal(rows), random.random(rows) < index % 4 / 10
        counts = np.exp(1 + index % 5 + level).astype(np.int64)
        logits += np.where(absent, 0, 0.2 * (-1) ** index * (np.log1p(counts) - 1 - index % 5))
        columns[name] = pa.array(counts, mask=absent)

    ranks = [((size + 1.0) ** random.random(rows)).astype(np.int64) for size in sizes]
    for index, (name, rank) in enumerate(zip(CRITEO_CATEGORIES, ranks, strict=True)):
        logits += 0.2 * _effects(rank, 100 + index)
        columns[name] = _hex_text(hash_rows(rank, index))
    for first, second in _PAIRS:
        logits += 0.5 * _effects(ranks[first], 200 + first) * _effects(ranks[second], 200 + second)

    chances = 1 / (1 + np.exp(-logits))
    return pa.table({"label": (random.random(rows) < chances).astype(np.int8), **columns}), chances.astype(np.float32)


def _effects(ranks: np.ndarray, seed: int) -> np.ndarray:
    """Return a fixed random effect for each value, uniform with mean 0 and variance 1."""
    return np.asarray((hash_rows(ranks, seed) / 2.0**63 - 1) * np.sqrt(3))


def _hex_text(keys: np.ndarray) -> pa.StringArray:
    digits = _HEX_DIGITS[(keys[:, None] >> np.arange(0, 32, 4, dtype=np.uint64)) & np.uint64(15)]
    offsets = np.arange(0, digits.size + 1, 8, dtype=np.int32)
    return pa.StringArray.from_buffers(len(keys), pa.py_buffer(offsets), pa.py_buffer(digits))
