"""Encodes a column of text or of ids. Each value that is frequent enough has a row of its own."""

import functools

import numpy as np
import pyarrow as pa

from embedrock.backends.cpu.llvm import Array, Expr, Kernel, kernel
from embedrock.data.columns.hashing import Spell, read_keys
from embedrock.data.columns.kinds.base import Codec, Column, Fitted, Fitter, Past, Tokens
from embedrock.data.columns.python_cells import Form
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.spelling import spell, standardise
from embedrock.data.columns.vocabulary import FIRST_VALUE, MISSING, RARE, Finder, KeyMap
from embedrock.data.messages import quote
from embedrock.data.parallel import Tasks
from embedrock.data.sources.chunks import Chunk
from embedrock.dtypes import DType, int32, uint8, uint16, uint32
from embedrock.exchange import Exchange, add_up, gather
from embedrock.locks import Lock

_NEARLY_ALL = 0.98  # a column with this many distinct values for each row is an identifier
_MOST_WAITING = 10_000_000  # rare values that a column remembers. The newest stay
_EXACT_BITS = {pa.float32(): 24, pa.float64(): 53}
_lock = Lock()


class Category:
    """Looks values up in a vocabulary of their keys. A subclass changes how they are found."""

    is_list, form = False, Form.TEXT

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        return self.keys(chunk.columns[column.name], chunk, column, tasks)

    def keys(self, values: pa.Array, chunk: Chunk, column: Column, tasks: Tasks) -> Tokens:
        warning = None
        if (bits := _EXACT_BITS.get(values.type)) and np.any(np.nan_to_num(np.abs(values), posinf=0) >= 2**bits):
            warning = (
                f"{chunk.path}: column {quote(column.name)} has ids above {2**bits:,} as float{values.type.bit_width}, "
                "which has rounded them, so different ids may have become one. Store them as integers or text."
            )
        values = values if column.rules is Rules.FIRST else standardise(values)
        keys = read_keys(values, self.spelling(column.rules, chunk.decimal), tasks)
        return Tokens(keys, warning=warning, cells=values)

    def spelling(self, rules: Rules, decimal: str | None) -> Spell:
        return functools.partial(spell, rules=rules, is_id=self is INTEGER_ID, decimal=decimal)

    def fitter(self, column: Column, past: Past | None) -> Fitter:
        return _Counter(column, past)

    def codec(self, column: Column, lookup: np.ndarray) -> Codec:
        return _Vocabulary(column, lookup)


class _Counter:
    """Keeps each key's number in its place, in as few bytes as the keys so far allow."""

    def __init__(self, column: Column, past: Past | None) -> None:
        self._is_list, self._counts, self._filled_lists, self._past = column.kind.is_list, KeyMap(), 0, past
        self.shared = 0  # of the counts, those that came from other columns
        self._numbers: np.ndarray | None = None  # as in `Fitted`

    def add(self, tokens: Tokens, weights: np.ndarray, tasks: Tasks) -> Tokens:
        if tokens.lengths is not None:
            self._filled_lists += int(np.count_nonzero(weights * tokens.lengths))
            weights = np.repeat(weights, tokens.lengths)
        kept = Tokens(self._counts.add(tokens.values, weights, tasks), tokens.lengths)

        def narrow() -> None:
            kept.values = self._counts.numbers_in(kept.values)

        tasks.afterwards(narrow)
        return kept

    def merge(self, exchange: Exchange) -> None:
        """Count all ranks' keys in one map. Taken in the order of the ranks, they get one process's numbers."""
        if exchange.size > 1:
            self._filled_lists, self.shared = add_up(exchange, self._filled_lists, self.shared)
            tallies = gather(exchange, self._counts.items())
            self._counts = KeyMap(sum(len(keys) for keys, _ in tallies) // exchange.size)
            self._numbers = [self._counts.add_counts(*tally) for tally in tallies][exchange.rank]

    def finish(self, sample: np.ndarray, rows: int, min_count: int) -> Fitted:
        keys, counts = self._counts.items()
        self._counts, total = KeyMap(), int(counts.sum())
        old, waiting = self._past or (np.empty(0, np.uint64), None)
        row_of, so_far = np.full(len(keys), RARE, np.int32) if self._past is None else KeyMap.of(old).find(keys), counts
        if waiting is not None:
            places = KeyMap.of(waiting[:, 0]).find(keys) - FIRST_VALUE
            so_far = counts + np.append(0, waiting[:, 1].astype(np.int64))[np.maximum(places + 1, 0)]
            waiting = np.delete(waiting, places[places >= 0], axis=0)
        row_of[0] = MISSING
        is_new = row_of == RARE
        frequent = np.flatnonzero(is_new & (so_far >= min_count))
        frequent = frequent[np.argsort(keys[frequent])]
        row_of[frequent] = FIRST_VALUE + len(old) + np.arange(len(frequent))
        short = np.flatnonzero((row_of == RARE) & (so_far > 0))
        latest = np.stack([keys[short], so_far[short].astype(np.uint64)], axis=1)
        # Were one value left out of the count, those at the limit would be rare too: Good and Turing's estimate.
        rare, unseen = (int(counts @ (is_new & (so_far < x))) / max(1, total) for x in (min_count, min_count + 1))
        row_of = row_of if self._numbers is None else row_of[self._numbers]
        return Fitted(
            np.concatenate([old, keys[frequent]]),
            lambda numbers, ids, tasks: tasks.add(_look_up(), row_of, numbers, numbers.itemsize, ids, len(ids)),
            missing=(rows - (self._filled_lists if self._is_list else total - self.shared)) / rows,
            rare=rare,
            unseen=unseen,
            is_identifier=not (self._is_list or self.shared) and int(np.count_nonzero(counts)) >= _NEARLY_ALL * rows,
            waiting=(latest if waiting is None else np.concatenate([waiting, latest]))[-_MOST_WAITING:],
            numbers=self._numbers,
        )


class Sharer:
    """Counts a sequence's items with the values of the column that it lists. They must not be added at once."""

    def __init__(self, owner: Fitter) -> None:
        assert isinstance(owner, _Counter)
        self._owner, self._filled, self.longest, self._echoes = owner, 0, 1, 0

    def add(self, tokens: Tokens, owners: Tokens, weights: np.ndarray, tasks: Tasks) -> Tokens:
        assert tokens.lengths is not None
        filled = np.flatnonzero(lengths := weights * tokens.lengths)
        self._echoes += int(
            np.count_nonzero(tokens.values[np.cumsum(tokens.lengths)[filled] - 1] == owners.values[filled])
        )
        self._filled, self.longest = (
            self._filled + len(filled),
            max(self.longest, int(tokens.lengths.max())),
        )
        self._owner.shared += int(lengths.sum())
        return self._owner.add(tokens, weights, tasks)

    def merge(self, exchange: Exchange) -> None:
        self._filled, self._echoes = add_up(exchange, self._filled, self._echoes)
        self.longest = max(gather(exchange, self.longest))

    @property
    def ends_with_its_own(self) -> bool:
        """Whether nearly every list ends with the item of its own row."""
        return self._echoes > _NEARLY_ALL * self._filled

    def finish(self, owners: Fitted, rows: int) -> Fitted:
        return owners._replace(missing=1 - self._filled / rows)


@kernel
def _look_up(k: Kernel, rows: Expr, numbers: Expr, width: Expr, ids: Expr, count: Expr) -> None:
    for dtype in uint8, uint16, uint32:
        with k.when(width == dtype.itemsize), k.loop(0, count) as i:
            Array(k, ids, int32)[i] = Array(k, rows, int32)[Array(k, numbers, dtype)[i]]


class _Vocabulary(Codec):
    """Gives the keys consecutive rows."""

    _rows: KeyMap | None = None  # made on first use, since a training run may never need it

    def finder(self, dtype: DType) -> Finder:
        with _lock:
            if self._rows is None:
                self._rows = KeyMap.of(self.lookup)
        return self._rows.finder


CATEGORY, INTEGER_ID = Category("category"), Category("integer id")
