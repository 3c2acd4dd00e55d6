"""The reference back end's implementation of `KeyedBackend`."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from embedrock import lazy
from embedrock.backends.host import HostMemory
from embedrock.backends.keys import Keyed, KeyedBackend, KeyMap, KeyPolicy, Translator
from embedrock.backends.protocol import Dense, Plan, RejectedBags, Route, TableBuffers
from embedrock.backends.reference.keys import DictMap, DictTranslator
from embedrock.backends.reference.sparse import ReferencePlan, apply_rule
from embedrock.backends.reference.splitter import ReferenceSplitter
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType


class ReferenceBackend(HostMemory):
    scaled, splitter = staticmethod(operator.mul), ReferenceSplitter

    @lazy.attribute
    def dense(self) -> Dense:
        from embedrock.backends.reference import dense

        return dense.Dense()

    def footprint(self, rows: int, width: int, dtype: DType) -> int:
        return rows * width * dtype.itemsize

    def allocate(self, rows: int, width: int, dtype: DType) -> np.ndarray:
        return np.zeros((rows, width), dtype)

    empty = zeros = allocate

    def rewrite(self, table: TableBuffers, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        apply_rule(
            table, rule, np.arange(rows.start, rows.stop, rows.step), np.zeros((1, table.dim)), learning_rate, count
        )

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> Plan:
        return ReferencePlan(routes)

    def key_map(self, policy: KeyPolicy) -> KeyMap:
        return DictMap(policy)

    def key_map_footprint(self, policy: KeyPolicy) -> int:
        return policy.state_bytes

    def translator(self, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed]) -> Translator:
        return DictTranslator(routes, keyed)

    def offsets_of(self, segment_ids: np.ndarray, count: int) -> np.ndarray:
        if (segment_ids[1:] < segment_ids[:-1]).any() or ((segment_ids < 0) | (segment_ids >= count)).any():
            raise RejectedBags
        return np.searchsorted(segment_ids, np.arange(count + 1))

    def counts_up(self, offsets: np.ndarray) -> bool:
        return np.array_equal(offsets, np.arange(len(offsets)))

    def all_finite(self, matrices: Sequence[np.ndarray]) -> bool:
        return all(np.isfinite(matrix).all() for matrix in matrices)


def create() -> KeyedBackend:
    return ReferenceBackend()
