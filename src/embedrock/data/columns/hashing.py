"""Fixed 64-bit hashes of text and of rows. Saved vocabularies hold these hashes, so they never change."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask, split_lanes
from embedrock.data.columns.cells import Cells, scan
from embedrock.data.columns.spelling import BOOLEANS
from embedrock.data.parallel import Tasks
from embedrock.data.sources.text import MISSING_WORDS, TextColumn, to_text
from embedrock.dtypes import bool_, uint8, uint64

NO_VALUE = 0
"""The key of a missing value."""

Spell = Callable[[pa.StringArray], pa.StringArray]

_GOLDEN = 0x9E3779B97F4A7C15
_WORDS = [*MISSING_WORDS, *BOOLEANS]
_PACKED_WORDS = np.array(_WORDS, "S8").view(np.uint64)


def _mix(x: Any) -> Any:
    """Apply SplitMix64's finaliser, a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def hash_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Hash each row number to a uint64, for random choices that do not depend on how a file was cut into chunks."""
    return np.asarray(rehash(rows.astype(np.uint64), seed))


def rehash(words: Any, seed: int = 0) -> Any:
    """Hash unsigned 64-bit words: an array's, a kernel's, or any others that have the operators."""
    return _mix(words * _GOLDEN + int(_mix(np.array([(seed + _GOLDEN) % 2**64], np.uint64))[0]))


def hash_text(texts: pa.StringArray) -> np.ndarray:
    """Hash each string to a uint64: `mix(length + sum(mix(mix(word) + golden * place)))` over its 8-byte words."""
    keys = np.empty(len(texts), np.uint64)
    with Tasks() as tasks:
        scan(_hash_cells(), texts, keys, tasks)
    return keys


def read_keys(array: pa.Array, spell: Spell, tasks: Tasks) -> np.ndarray:
    """Return the key of each value, once `tasks` have run: the hash of its text, normalised and then `spell`ed.

    Most cells are spelled that way already, and a kernel hashes them. It marks the others, which are left to Arrow.
    """
    keys = np.empty(len(array), np.uint64)
    if pa.types.is_dictionary(array.type) and len(array.dictionary) < len(array):
        values, codes = array.dictionary, array.indices
        if codes.null_count:
            codes = codes.cast("int32").fill_null(len(values))
            values = pa.concat_arrays([values, pa.nulls(1, values.type)])
        distinct = read_keys(values, spell, tasks)
        tasks.afterwards(lambda: distinct.take(codes.to_numpy(), out=keys, mode="clip"))
    elif pa.types.is_integer(array.type) or pa.types.is_string(array.type):
        scan(_hash_cells(), to_text(array), keys, tasks, lambda texts, _: respell(texts, spell))
    else:
        return respell(array, spell)
    return keys


def respell(values: pa.Array, spell: Spell) -> np.ndarray:
    """Return the key of each value, whatever its type and spelling."""
    text = TextColumn.of(values)
    return hash_text(spell(text.values)).take(text.codes)


def hash_plain(offsets: np.ndarray, text: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the keys of strings in Arrow's layout, and the places of those that need `respell`, if any do."""
    keys, marks = np.empty(len(offsets) - 1, np.uint64), np.empty(len(offsets) - 1, bool)
    _hash_cells().call_holding_gil(*map(address_of, (offsets, text)), len(keys), *map(address_of, (keys, marks)))
    return keys, np.flatnonzero(marks) if 1 in marks.tobytes() else None


def hash_columns(columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Combine columns of 8-byte values into one hash for each row."""
    hashes, addresses = np.zeros(rows, np.uint64), np.array([*map(address_of, columns)], np.int64)
    _hash_columns().call(address_of(addresses), len(columns), rows, address_of(hashes))
    return hashes


@kernel
def _hash_cells(k: Kernel, offsets: Expr, data: Expr, count: Expr, out: Expr, marks: Expr) -> None:
    for cells, strip, mask in Cells.each(k, offsets, data, count):
        lengths = cells.lengths
        total, seen, punctuation, last, first = (k.variable(k.constant(0, uint64, strip.lanes)) for _ in range(5))
        at = k.variable(0)
        with k.while_(lambda: bit_mask(lengths > at.value) != 0):  # noqa: B023
            word, bits = cells.word(at.value)
            term = _mix(_mix(word) + ((at.value >> 3) + 1).astype(uint64) * _GOLDEN)
            total.value += (bits != 0).where(term, 0)
            first.value = (at.value == 0).where(word, first.value)
            last.value = (bits != 0).where(word >> (bits - 8 & 63), last.value)
            seen.value |= word
            punctuation.value |= _punctuation(word)
            at.value += 8
        keys = _mix(total.value + lengths.astype(uint64))
        Array(k, out, uint64).store(strip, (lengths == 0).where(NO_VALUE, keys), mask)

        is_padded = ((first.value & 0xFF) <= ord(" ")) | (last.value <= ord(" "))
        is_number_or_time = ((first.value & 0xFF) <= ord("9")) & (punctuation.value != 0)
        is_foreign = (seen.value & 0x8080808080808080) != 0
        marked = k.variable(is_padded | is_number_or_time | is_foreign)
        with k.when(bit_mask(lengths <= max(map(len, _WORDS))) != 0), k.loop(0, len(_WORDS)) as i:
            marked.value |= first.value == Array.constant(k, _PACKED_WORDS)[i]
        Array(k, marks, bool_).store(strip, (lengths > 0) & marked.value, mask)


def _punctuation(words: Expr) -> Expr:
    """Return words that are zero unless they hold a byte that `spell` looks for after a digit."""
    characters = split_lanes(words, uint8)
    found = (characters - ord("+")).below(2) | (characters == ord(".")) | (characters == ord(":"))
    return split_lanes(found.astype(uint8), uint64)


@kernel
def _hash_columns(k: Kernel, addresses: Expr, count: Expr, rows: Expr, out: Expr) -> None:
    hashes = Array(k, out, uint64)
    with k.loop(0, count) as column:
        values = Array(k, Array(k, addresses)[column], uint64)
        for strip, mask in k.strips(0, rows, k.target.vector_bytes // 8):
            product = (hashes.load(strip, mask) ^ values.load(strip, mask)) * _GOLDEN
            hashes.store(strip, product ^ (product >> 32), mask)
