"""Runs over a batch's `Entries`: to add the answers up into activations, and to spread gradients back."""

from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, Rows, cold_kernel, kernel
from embedrock.backends.cpu.sparse.prefetch import STREAM_LINES, rows_ahead
from embedrock.dtypes import float32, float64, int32


class Task(Record):
    """One route."""

    function = Field()  # 0 if there is nothing to do
    matrix = Field()  # the address of its first column
    stride = Field()
    first = Field()  # of its entries
    stop = Field()


class Job(Record):
    tasks = Field()
    bags = Field()
    cells = Field()
    places = Field()
    scales = Field()
    floats = Field()
    factor = Field()  # the bits of a float64

    def arrays(self) -> tuple[Array, Array, Array, Array]:
        scales, floats = Array(self.k, self.scales, float32), Array(self.k, self.floats, float32)
        return Array(self.k, self.cells, int32), Array(self.k, self.places), scales, floats


@cold_kernel
def run_task(k: Kernel, address: Expr, number: Expr, thread: Expr) -> None:
    task = Task.at(k, Job(k, address).tasks, number)
    with k.when(task.function != 0):
        k.call(task.function, address, task.address)


@kernel
def combine(k: Kernel, job_address: Expr, task_address: Expr, *, dim: int, length: int) -> None:
    """Write every cell of a route, whose bags have `length` cells each."""
    job, task = Job(k, job_address), Task(k, task_address)
    (cells, places, scales, answers), out = job.arrays(), Rows(k, task.matrix, task.stride, float32)
    entry, stop, ahead = k.variable(task.first), task.stop, rows_ahead(dim * float32.itemsize, STREAM_LINES)

    def is_of(cell: Expr) -> Expr:
        return (entry.value < stop) & (k.word(cells[entry.value]) == cell)  # the array has a spare element

    with k.loop(0, job.bags * length) as cell:
        first, bag = entry.value, cell // length
        for columns in k.tiles(dim, float32):
            total, entry.value = k.variable(k.constant(0, float32, columns.lanes)), first
            out[bag + ahead].prefetch(columns, write=True)
            with k.while_(lambda: is_of(cell)):
                (answers + places[k.min(entry.value + ahead, stop - 1)]).prefetch(columns)
                total.value = k.multiply_add((answers + places[entry.value])[columns], scales[entry.value], total.value)
                entry.value += 1
            (out[bag] + cell % length * dim)[columns] = total.value


@kernel
def spread(k: Kernel, job_address: Expr, task_address: Expr, *, dim: int, length: int) -> None:
    """Add each cell's gradient to those of its shares."""
    job, task = Job(k, job_address), Task(k, task_address)
    (cells, places, scales, totals), gradients = job.arrays(), Rows(k, task.matrix, task.stride, float32)
    factor = job.factor.view(float64).astype(float32)
    stop, ahead = task.stop, rows_ahead(dim * float32.itemsize, STREAM_LINES)
    with k.loop(task.first, stop) as entry:
        cell, total, scale = k.word(cells[entry]), totals + places[entry], scales[entry] * factor
        gradient = gradients[cell // length] + cell % length * dim
        for columns in k.tiles(dim, float32):
            gradients[cell // length + ahead].prefetch(columns)
            (totals + places[k.min(entry + ahead, stop - 1)]).prefetch(columns, write=True)
            total[columns] = k.multiply_add(gradient[columns], scale, total[columns])
