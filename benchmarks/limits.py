"""What the machine's memory allows, and the least that a workload asks of it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
from timing import medians
from workloads import Workload, distinct_rows

import embedrock as er
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Function, Kernel, Rows, kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.cpu.sparse.prefetch import rows_ahead
from embedrock.dtypes import float32

TASKS = 256
DISTANCES = 8, 24, 48, 96, 192, 384  # in cache lines


def bandwidth() -> str:
    """What NumPy streams on all threads."""
    threads = er.get_num_threads()
    parts = np.array_split(np.ones(1 << 27, np.float32), threads)
    with ThreadPoolExecutor(threads) as pool:
        sides = {
            "reading": lambda _: list(pool.map(np.max, parts)),
            "reading and writing": lambda _: list(pool.map(np.negative, parts, parts)),
        }
        times = medians(sides, calls=2, rounds=3)
    return " and ".join(
        f"{(1 + i) * 2**29 / time / 1e9:.0f} GB/s {name}" for i, (name, time) in enumerate(times.items())
    )


class BareLoop:
    """Moves what a lookup, or a step with SGD, must move, and does nothing else.

    A lookup reads each distinct row once and writes the activations. An update reads the gradients and rewrites each
    distinct row. It is handed those rows sorted, has no bags and no checks, and takes the best prefetch distance.
    """

    def __init__(self, workload: Workload) -> None:
        self._table = buffers.zeros((sum(workload.sizes), workload.dim), float32)
        self._table[:] = 1
        self._matrices = buffers.zeros(workload.gradient.shape, float32), workload.gradient
        self._rows = [distinct_rows(workload, batch) for batch in workload.batches]
        self._lookup, self._update = (self._fastest(workload.dim, update) for update in (False, True))

    def lookup(self, batch: int) -> None:
        self._lookup(batch)

    def step(self, batch: int) -> None:
        self._lookup(batch)
        self._update(batch)

    def _fastest(self, dim: int, update: bool) -> Callable[[int], None]:
        table, matrix = self._table.ctypes.data, self._matrices[update]
        jobs = [np.array([table, x.ctypes.data, len(x), matrix.ctypes.data, matrix.size // dim]) for x in self._rows]

        def run(function: Function, batch: int) -> None:
            current_pool().run(function, buffers.address_of(jobs[batch]), TASKS)

        sides = {lines: functools.partial(run, _move(dim=dim, update=update, lines=lines)) for lines in DISTANCES}
        times = medians(sides, len(jobs), rounds=3)
        return sides[min(times, key=times.get)]


@kernel
def _move(k: Kernel, job: Expr, task: Expr, thread: Expr, *, dim: int, update: bool, lines: int) -> None:
    start, ids, count, floats, vectors = (Array(k, job)[i] for i in range(5))
    table, rows, columns = Rows(k, start, 4 * dim, float32, aligned=True), Array(k, ids), Columns(0, dim)
    matrix, total = Rows(k, floats, 4 * dim, float32), k.variable(k.constant(0, float32, dim))

    def share(size: Expr) -> AbstractContextManager[Expr]:
        return k.loop(size * task // TASKS, size * (task + 1) // TASKS)

    if update:
        with share(vectors) as i:
            total.value += matrix[i][columns]
    with share(count) as i:
        table[rows[k.min(i + rows_ahead(4 * dim, lines), count - 1)]].prefetch(columns, write=update)
        if update:
            table[rows[i]][columns] += total.value
        else:
            total.value += table[rows[i]][columns]
    if not update:
        with share(vectors) as i:
            matrix[i][columns] = total.value
