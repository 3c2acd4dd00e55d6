"""Passes over all rows of a matrix, in parallel blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Field, Function, Kernel, Record, Rows, kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.cpu.sparse.records import Layout, addresses_of
from embedrock.backends.cpu.sparse.rules import RuleEmitter
from embedrock.backends.protocol import TableBuffers
from embedrock.backends.rule import Rule
from embedrock.dtypes import float32, int64

BLOCK_BYTES = 256 << 10


class Scan(Record):
    """Describes a pass over the rows `range(start, stop, step)`, with `block` rows for each task."""

    start = Field()
    stop = Field()
    step = Field()
    block = Field()
    arrays = Field()
    stride = Field()
    width = Field()
    key = Field()
    floats = Field()  # the address of a rule's rate and count, or of a flag

    @contextmanager
    def rows(self, task: Expr) -> Iterator[Expr]:
        first, step = self.start + task * self.block * self.step, self.step
        with self.k.loop(first, self.k.min(first + self.block * step, self.stop), step) as row:
            yield row


def _scan(function: Function, rows: range, row_bytes: int, **fields: int) -> None:
    block = max(BLOCK_BYTES // row_bytes, 1)
    record = np.array(Scan.pack(start=rows.start, stop=rows.stop, step=rows.step, block=block, **fields), int64)
    current_pool().run(function, address_of(record), -(-len(rows) // block))


def rewrite(table: TableBuffers, rule: Rule, rows: range, learning_rate: float, count: int) -> None:
    layout, addresses = Layout.of(table), np.array(addresses_of(table), int64)
    step = np.array([learning_rate, count], float32)
    function = _rewrite(layout=layout, rule=rule)
    _scan(function, rows, layout.row_bytes, arrays=address_of(addresses), key=table.key, floats=address_of(step))


@kernel
def _rewrite(k: Kernel, address: Expr, task: Expr, thread: Expr, *, layout: Layout, rule: Rule) -> None:
    scan, inputs = Scan(k, address), rule.inputs
    arrays, zero = layout.rows(k, scan.arrays), k.constant(0, float32)
    step = Array(k, scan.floats, float32)
    uniform = {inputs.learning_rate: step[0], inputs.count: step[1], inputs.key: scan.key}
    emitter = RuleEmitter(k, rule, uniform)
    with scan.rows(task) as row:
        emitter.apply(row, [array[row] for array in arrays], lambda _: zero)


def all_finite(matrix: np.ndarray) -> bool:
    flag = np.zeros((), float32)
    if matrix.size:
        fields = {"arrays": address_of(matrix), "stride": matrix.strides[0], "width": matrix.shape[1]}
        _scan(_flag_nonfinite(), range(len(matrix)), 4 * matrix.shape[1], floats=address_of(flag), **fields)
    return not flag


@kernel
def _flag_nonfinite(k: Kernel, address: Expr, task: Expr, thread: Expr) -> None:
    scan = Scan(k, address)
    matrix, width, lanes = Rows(k, scan.arrays, scan.stride, float32), scan.width, k.target.vector_bytes
    total = k.variable(k.constant(0, float32, lanes))
    with scan.rows(task) as row:
        for columns, mask in k.strips(0, width, lanes):
            total.value += matrix[row].load(columns, mask) * 0  # NaN for a NaN or an infinity, and otherwise 0
    with k.when(total.value.reduce(Expr.__add__) != 0):
        Array(k, scan.floats, float32)[0] = 1
