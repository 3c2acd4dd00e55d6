"""The CPU back end's implementation of `KeyedBackend`."""

from collections.abc import Mapping, Sequence

import numpy as np

from embedrock import lazy
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.keys.translator import NativeMap, NativeTranslator
from embedrock.backends.cpu.llvm import CACHE_LINE
from embedrock.backends.cpu.sparse import scans
from embedrock.backends.cpu.sparse.offsets import counts_up, offsets_of
from embedrock.backends.cpu.sparse.plan import CpuPlan, Scaled
from embedrock.backends.host import HostMemory
from embedrock.backends.keys import Keyed, KeyedBackend, KeyMap, KeyPolicy, Translator
from embedrock.backends.protocol import Dense, Plan, Route, TableBuffers
from embedrock.backends.rule import Rule
from embedrock.backends.sharding import Partition, Splitter
from embedrock.dtypes import DType


class CpuBackend(HostMemory):
    offsets_of, counts_up, scaled = staticmethod(offsets_of), staticmethod(counts_up), staticmethod(Scaled)

    @lazy.attribute
    def dense(self) -> Dense:
        from embedrock.backends.cpu import dense

        return dense.Dense()

    def footprint(self, rows: int, width: int, dtype: DType) -> int:
        return rows * _padded(width * dtype.itemsize)

    def allocate(self, rows: int, width: int, dtype: DType) -> np.ndarray:
        return buffers.zeros((rows, _padded(width * dtype.itemsize) // dtype.itemsize), dtype)[:, :width]

    def empty(self, rows: int, width: int, dtype: DType) -> np.ndarray:
        return buffers.empty((rows, width), dtype)

    def zeros(self, rows: int, width: int, dtype: DType) -> np.ndarray:
        return buffers.zeros((rows, width), dtype)

    def rewrite(self, table: TableBuffers, rule: Rule, rows: range, learning_rate: float = 0.0, count: int = 0) -> None:
        scans.rewrite(table, rule, rows, learning_rate, count)

    def plan(self, routes: Sequence[Route], dtype: DType, *, update: bool) -> Plan:
        return CpuPlan(routes, dtype, update=update)

    def splitter(self, routes: Sequence[Route], partition: Partition) -> Splitter:
        from embedrock.backends.cpu.sharding.splitter import NativeSplitter

        return NativeSplitter(routes, partition)

    def key_map(self, policy: KeyPolicy) -> KeyMap:
        return NativeMap(policy)

    def key_map_footprint(self, policy: KeyPolicy) -> int:
        return NativeMap.footprint(policy)

    def translator(self, routes: Sequence[Route], keyed: Mapping[TableBuffers, Keyed]) -> Translator:
        return NativeTranslator(routes, keyed)

    def all_finite(self, matrices: Sequence[np.ndarray]) -> bool:
        return all(map(scans.all_finite, matrices))


def _padded(size: int) -> int:
    """Pad a row's size in bytes, so that it spans as few cache lines as possible."""
    return 1 << (size - 1).bit_length() if size < CACHE_LINE else size + -size % CACHE_LINE


def create() -> KeyedBackend:
    return CpuBackend()
