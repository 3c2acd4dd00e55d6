"""What the machine's memory allows, and the least that a workload asks of it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import medians
from workloads import Workload, distinct_rows

import embedrock as er
from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, Rows, kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.cpu.sparse.prefetch import GATHER_LINES, rows_ahead
from embedrock.dtypes import float32

TASKS = 16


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


def bare_step(workload: Workload) -> Callable[[int], None]:
    """Reads each distinct row of a batch, and then rewrites each.

    It is handed those rows sorted, and has no bags, activations, gradients, slots or checks. No real step does less.
    """
    table = buffers.zeros((sum(workload.sizes), workload.dim), float32)
    table[:] = 1
    rows = [distinct_rows(workload, batch) for batch in workload.batches]
    jobs = [np.array([table.ctypes.data, own.ctypes.data, len(own)]) for own in rows]
    passes = [_visit(dim=workload.dim, write=write) for write in (False, True)]

    def step(batch: int) -> None:
        for function in passes:
            current_pool().run(function, buffers.address_of(jobs[batch]), TASKS)

    step.memory = table, rows
    return step


@kernel
def _visit(k: Kernel, job: Expr, task: Expr, thread: Expr, *, dim: int, write: bool) -> Expr:
    start, ids, count = (Array(k, job)[i] for i in range(3))
    table, rows, columns = Rows(k, start, 4 * dim, float32, aligned=True), Array(k, ids), Columns(0, dim)
    total = k.variable(k.constant(0, float32, dim))
    with k.loop(count * task // TASKS, count * (task + 1) // TASKS) as i:
        table[rows[k.min(i + rows_ahead(4 * dim, GATHER_LINES), count - 1)]].prefetch(columns, write=write)
        if write:
            table[rows[i]][columns] += 1
        else:
            total.value += table[rows[i]][columns]
    return k.word(total.value.reduce(Expr.__add__) > 0)  # or the reads would be optimized away
