"""The native thread pool, and `parallel_for`, which all parallel work goes through.

Workers never enter Python, so a thread that holds the GIL cannot stall them. Each thread has a *lane* of consecutive
tasks, which keeps a table in the same core's cache from call to call. When its own lane is done, it steals from the
others. The caller works too, and never waits for a worker to wake.
"""

import ctypes
import functools
import os
import weakref

from embedrock.backends.cpu.llvm import Expr, Field, Function, Kernel, Operand, Record, kernel
from embedrock.backends.cpu.llvm.subnormals import float_mode, in_float_mode
from embedrock.backends.threads import Team, get_num_threads, lent_team
from embedrock.errors import Error
from embedrock.locks import Lock

SPINS = 4096  # 0.1 to 0.3 ms, which outlasts the Python code between the native calls of one step
_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p


class _Shared(Record):
    threads = Field()
    lanes = Field()
    stopping = Field()
    function = Field()
    context = Field()
    step = Field()  # from one task of a lane to the next: 1 or -1
    float_mode = Field()  # the caller's, so that results do not depend on which thread ran a task
    team_parallel = Field()  # 0, unless another library's OpenMP team runs the tasks
    team_thread_number = Field()
    generation = Field(8)  # advances with every job
    busy = Field(8)
    unfinished = Field(8)
    sleepers = Field(8)
    mutex = Field(16)
    condition = Field(16)


class _Lane(Record):
    shared = Field()
    number = Field()
    end = Field()
    unclaimed = Field(16)  # the next task is `end - unclaimed * step`


def parallel_for(
    k: Kernel, pool: Expr, function: Function | Expr, context: Operand, count: Operand, *, backwards: bool = False
) -> None:
    """Emit calls of `function(context, task, thread)` for each task below `count`. A `pool` of 0 runs them inline.

    No two tasks of one job run at once under the same `thread`, which is below the pool's number of threads.
    With `backwards` each thread starts at the end of its lane, where an earlier job has left the cache warm.
    """
    k.call(_run(), pool, k.address_of(function), context, count, -1 if backwards else 1)


@kernel
def _run(k: Kernel, pool: Expr, function: Expr, context: Expr, count: Expr, step: Expr) -> None:
    shared = _Shared(k, pool)
    with k.when((pool != 0) & (count > 1)), k.when(shared.threads > 1), k.when(shared.atomic("busy").replace(0, 1)):
        shared.set(function=function, context=context, step=step, float_mode=float_mode(k), unfinished=count)
        threads = shared.threads
        with k.loop(0, threads) as number:
            lane = _Lane.at(k, shared.lanes, number)
            low, high = count * number // threads, count * (number + 1) // threads
            lane.end = (step > 0).where(high, low - 1)
            lane.atomic("unclaimed").store(high - low)
        with k.when(shared.team_parallel != 0):
            k.call(shared.team_parallel, k.address_of(_work_in_team()), pool, threads, 0)
        _announce(k, shared)
        _drain(k, shared, k.word(0))
        spins = k.variable(0)
        with k.while_(lambda: shared.atomic("unfinished").load() != 0):
            k.pause()
            spins.value += 1
            with k.when(spins.value > SPINS):  # the last task's thread may be waiting for this core
                k.call_c("sched_yield")
        shared.atomic("busy").store(0)
        k.return_()
    # Run inline: there is nothing to share, or the workers are busy with another caller's job.
    with k.loop(0, count) as task:
        k.call(function, context, (step > 0).where(task, count - 1 - task), 0)


def _announce(k: Kernel, shared: _Shared) -> None:
    shared.atomic("generation").add(1)
    with k.when(shared.atomic("sleepers").load() != 0):
        k.call_c("pthread_mutex_lock", shared.address_of("mutex"))
        k.call_c("pthread_mutex_unlock", shared.address_of("mutex"))
        k.call_c("pthread_cond_broadcast", shared.address_of("condition"))


def _drain(k: Kernel, shared: _Shared, thread: Expr) -> None:
    """Run tasks until none is left. A job's fields are read only after claiming a task, which keeps the job alive."""
    done = k.variable(0)
    with k.loop(thread, thread + shared.threads) as number:
        lane = _Lane.at(k, shared.lanes, number % shared.threads)
        left = k.variable(lane.atomic("unclaimed").load())
        with k.while_(lambda: left.value > 0):
            with k.when(lane.atomic("unclaimed").replace(left.value, left.value - 1)):
                with in_float_mode(k, shared.float_mode):
                    k.call(shared.function, shared.context, lane.end - left.value * shared.step, thread)
                done.value += 1
            left.value = lane.atomic("unclaimed").load()
    with k.when(done.value > 0):
        shared.atomic("unfinished").add(-done.value)


@kernel
def _work(k: Kernel, own_lane: Expr) -> None:
    lane = _Lane(k, own_lane)
    shared = _Shared(k, lane.shared)
    generation = shared.atomic("generation")
    seen = k.variable(generation.load())
    with k.while_(lambda: shared.atomic("stopping").load() == 0):
        _drain(k, shared, lane.number)
        spins = k.variable(0)
        with k.while_(lambda: (generation.load() == seen.value) & (spins.value < SPINS)):
            k.pause()
            spins.value += 1
        with k.when(spins.value == SPINS):
            k.call_c("pthread_mutex_lock", shared.address_of("mutex"))
            shared.atomic("sleepers").add(1)
            with k.while_(lambda: generation.load() == seen.value):
                k.call_c("pthread_cond_wait", shared.address_of("condition"), shared.address_of("mutex"))
            shared.atomic("sleepers").add(-1)
            k.call_c("pthread_mutex_unlock", shared.address_of("mutex"))
        seen.value = generation.load()


@kernel
def _work_in_team(k: Kernel, pool: Expr) -> None:
    shared = _Shared(k, pool)
    _drain(k, shared, k.call(shared.team_thread_number) & 0xFFFFFFFF)  # it returns a C int


@kernel
def _start_or_stop(k: Kernel, pool: Expr, stop: Expr) -> None:
    shared = _Shared(k, pool)
    with k.when(stop != 0):
        shared.atomic("stopping").store(1)
        _announce(k, shared)
        k.return_()
    k.call_c("pthread_mutex_init", shared.address_of("mutex"), 0)
    k.call_c("pthread_cond_init", shared.address_of("condition"), 0)


class Pool:
    """Owns `threads - 1` worker threads, which end when this object is dropped. Kernels take its `address`."""

    def __init__(self, threads: int, team: Team | None = None) -> None:
        self.threads = threads
        # Allocate with calloc, so that Python cannot free the memory under the workers when it shuts down.
        self.address: int = _libc.calloc(1, _Shared.size() + threads * _Lane.size())
        lanes = self.address + _Shared.size()
        parallel, thread_number, _ = team or (0, 0, 0)
        words = _Shared.pack(threads=threads, lanes=lanes, team_parallel=parallel, team_thread_number=thread_number)
        for number in range(threads):
            words += _Lane.pack(shared=self.address, number=number)
        ctypes.memmove(self.address, (ctypes.c_int64 * len(words))(*words), 8 * len(words))
        self._run = _run()
        if threads > 1 and team is None:
            self._start(range(lanes + _Lane.size(), lanes + threads * _Lane.size(), _Lane.size()))

    def run(self, function: Function, context: int, count: int) -> None:
        """Run `parallel_for` from Python."""
        self._run.call(self.address, function.address, context, count, 1)

    def _start(self, lanes: range) -> None:
        control, work = _start_or_stop(), _work()
        control.call(self.address, False)
        workers: list[ctypes.c_void_p] = []
        weakref.finalize(self, _stop, os.getpid(), self.address, workers, control, work).atexit = False
        for lane in lanes:
            worker = ctypes.c_void_p()
            code = _libc.pthread_create(
                ctypes.byref(worker), None, ctypes.c_void_p(work.address), ctypes.c_void_p(lane)
            )
            if code:
                raise Error(f"Could not start {self.threads} threads ({os.strerror(code)}): call er.set_num_threads.")
            workers.append(worker)


def _stop(owner: int, address: int, workers: list[ctypes.c_void_p], control: Function, work: Function) -> None:
    """End the workers. `work` is passed so that their code outlives them."""
    if os.getpid() == owner:  # a forked child has none of them
        control.call(address, True)
        for worker in workers:
            _libc.pthread_join(worker, None)
        _libc.free(ctypes.c_void_p(address))


_lock = Lock()
_current: Pool | None = None
_borrowed = functools.cache(Pool)


def current_pool() -> Pool:
    """Return the pool for the current number of threads. Keep a reference for as long as a kernel uses its address."""
    global _current
    if team := lent_team.get():
        return _borrowed(team.size, team)
    pool = _current
    if pool is None or pool.threads != get_num_threads():
        with _lock:
            pool = _current = Pool(get_num_threads())
    return pool


def _forget() -> None:
    global _current
    _current = None


os.register_at_fork(after_in_child=_forget)
