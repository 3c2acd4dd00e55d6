"""The exchange over a process group of torch.distributed."""

import collections
import contextlib
import datetime
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.algorithms.join import JoinHook
from torch.distributed.rendezvous import rendezvous
from torch.nn.parallel import DistributedDataParallel

from embedrock import arguments
from embedrock.backends import get_backend, threads
from embedrock.backends.devices import DeviceArray, concatenate
from embedrock.backends.protocol import Buffer, split
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call, ExchangeError

_TAG = 0x45524B  # keeps our messages apart from those that the user sends in the same group


class GroupExchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        arguments.instance("group", group, dist.ProcessGroup, "a process group that this rank is in")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.device = _device_of(group)
        has_gloo = "cpu:gloo" in dist.get_backend_config(group)
        self._gloo: Any = group._get_backend(torch.device("cpu")) if has_gloo else None  # noqa: SLF001
        _defer_to_others("gloo_tcp_loop")
        if (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
            threads.share_cores(neighbours)

    def start(self, sent: Sequence[Buffer], received: Sequence[int]) -> Callable[[], Buffer]:
        is_direct = self._gloo and type(sent[0]) is not DeviceArray
        with self._losing_touch():
            works, result = (self._start_pairs if is_direct else self._start_all_to_all)(sent, received)

        def finish() -> Buffer:
            with self._losing_touch():
                for work in works:
                    # Messages between pairs do not follow the group's set_timeout() by themselves.
                    work.wait(*[self._gloo.options._timeout] if is_direct else ())  # noqa: SLF001
            return result()

        return finish

    def _start_pairs(self, sent: Sequence[np.ndarray], received: Sequence[int]) -> tuple[list[Any], Callable[[], Any]]:
        """Send to each rank from this thread, which spares gloo's all-to-all a copy and two handovers."""
        incoming = get_backend("cpu").empty(1, sum(received), sent[0].dtype)[0]  # recycled, so it has no page faults
        pieces, peers = split(incoming, received), [(self.rank + step) % self.size for step in range(1, self.size)]
        works = [self._gloo.recv([_tensor(pieces[rank])], rank, _TAG) for rank in peers if received[rank]]
        works += [self._gloo.send([_tensor(sent[rank])], rank, _TAG) for rank in peers if len(sent[rank])]
        pieces[self.rank][:] = sent[self.rank]
        return works, lambda: incoming

    def _start_all_to_all(self, sent: Sequence[Buffer], received: Sequence[int]) -> tuple[list[Any], Callable[[], Any]]:
        on_host, joined = type(sent[0]) is not DeviceArray, concatenate(sent)
        outgoing = _tensor(joined).to(self.device) if on_host else joined.tensor
        incoming = outgoing.new_empty(sum(received))
        work = dist.all_to_all_single(incoming, outgoing, [*received], [*map(len, sent)], self.group, async_op=True)
        return [work], lambda: incoming.cpu().numpy() if on_host else DeviceArray(incoming)

    @contextlib.contextmanager
    def _losing_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ExchangeError(
                f"Rank {self.rank} lost touch with another, which has died or has not answered in time: {error}"
            ) from error


def _tensor(vector: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(vector if vector.flags.writeable else vector.copy())


def _defer_to_others(name: str, cores: Sequence[int] = ()) -> None:
    """Have Linux's threads whose names start so wait for a core when they wake, and keep them to any `cores` given.

    Otherwise gloo's network thread interrupts the one that holds its lock, and then spins for a whole time slice.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has ended, or the system forbids this
            if (thread / "comm").read_text().startswith(name):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
                if cores:
                    os.sched_setaffinity(int(thread.name), cores)


def _device_of(group: dist.ProcessGroup) -> torch.device:
    """Return the device from which a group sends the host's arrays: the host, if it has a back end for that."""
    config = dist.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
    kinds = [entry.partition(":")[0] for entry in config.split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if "cuda" in kinds and torch.cuda.is_available():
        return group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
    raise InvalidArgumentError(
        f"The group's back ends, {config!r}, send neither from the CPU nor from a GPU that this machine has. "
        'Give it one for the CPU, as in init_process_group("cpu:gloo,cuda:nccl").'
    )


@contextlib.contextmanager
def launched_group(timeout: float, *, on_gpus: bool) -> Iterator[GroupExchange]:
    """Meet the other processes that torchrun has started. A rank waits `timeout` seconds for another."""
    backend, local_rank = "gloo", int(os.environ.get("LOCAL_RANK", "0"))
    if on_gpus and torch.cuda.is_available():
        if local_rank >= (count := torch.cuda.device_count()):
            raise InvalidArgumentError(f"--device cuda needs a GPU for each rank, and this machine has only {count}.")
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"
    wait = datetime.timedelta(seconds=timeout)
    try:
        store, rank, size = next(rendezvous("env://", timeout=wait))
        store = PrefixStore(name_attempt(PrefixStore("embedrock", store), rank, size, timeout), store)
        with _output_to_stderr():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=wait)
    except (RuntimeError, ValueError) as error:
        raise ExchangeError(f"Could not meet the other ranks: {error}") from error
    try:
        assert dist.group.WORLD is not None
        exchange = GroupExchange(dist.group.WORLD)
        _take_own_cores(local_rank)
        yield exchange
    finally:
        dist.destroy_process_group()


def _take_own_cores(local_rank: int) -> None:
    """If the ranks of a Linux machine keep all its cores busy, stop their threads from getting in each other's way."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if ranks > 1 and len(cores) == ranks * (count := threads.get_num_threads()):
        _defer_to_others("", cores[local_rank * count :][:count])


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep the greeting that gloo prints in torch 2.10 out of a command's own output."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def name_attempt(store: Store, rank: int, size: int, timeout: float) -> str:
    """Agree on a fresh name for this start of the job. Each rank posts a random question, and rank 0 answers it.

    torchrun keeps its store over a restart, and in it the addresses of the processes that died. Its count of restarts
    would not do as a name: a machine counts only those that its own processes caused.
    """
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout
    if rank:
        store.set(f"question/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.set(f"heard/{name}/{rank}", "")
        return name
    for other in range(1, size):
        while not store.check([f"heard/{name}/{other}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"rank {other} has not come within {timeout:g} s")
            store.set(f"answer/{store.get(f'question/{other}').decode()}", name)
            time.sleep(0.005)
    return name


def check_not_replicated() -> None:
    """Refuse, or warn of, unsharded tables in a job of several processes, whose copies would drift apart."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        message = (
            "These tables have no group, so each process would train a copy of its own, and the copies would drift "
            "apart. Build them with group=torch.distributed.group.WORLD, after init_process_group(). "
            "In place of convert(), use Embedding.from_modules(), which takes a group."
        )
        around = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        if around is not None and around.process_group.size() > 1:
            raise InvalidArgumentError(message)
        warnings.warn(message, stacklevel=1)  # a model for each process may be what is meant


class Round(collections.deque[Call]):
    """The calls that idle ranks serve in each iteration under torch's `Join`, with the next one first."""

    def take(self, call: Call) -> None:
        """Advance past `call`. Any other would hang once some rank runs out of data, so it is refused at once."""
        if self and self[0] != call:
            raise InvalidArgumentError(
                "Under Join([tables, dense_model, sparse_optimizer]), each iteration must be one forward of the tables "
                "and one step, with no accumulation, clipping, GradScaler or learned per-id weights. For those, leave "
                "Join out, and let a rank without data pass empty batches."
            )
        self.rotate(-1)


class IdleRankHook(JoinHook):
    """Makes a rank that has run out of data serve one call in each of the others' iterations, under torch's `Join`."""

    def __init__(self, round: Round, call: Call, serve: Callable[[], None]) -> None:
        self._round, self._serve = round, serve
        round.append(call)

    def main_hook(self) -> None:
        self._round.clear()
        self._serve()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._round.clear()
