"""The exchange over a process group of torch.distributed."""

import collections
import contextlib
import datetime
import os
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.algorithms.join import JoinHook
from torch.distributed.rendezvous import rendezvous
from torch.nn.parallel import DistributedDataParallel

from embedrock import arguments
from embedrock.backends import get_backend, threads
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import Call, ExchangeError


class GroupExchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        arguments.instance("group", group, dist.ProcessGroup, "a process group that this rank is in")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.device = _device_of(group)
        if (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
            threads.share_cores(neighbours)

    def all_to_all(self, data: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        outgoing = torch.from_numpy(data).to(self.device)
        if outgoing.is_cuda:
            incoming = outgoing.new_empty(sum(received))
        else:  # recycled, so that its pages are not faulted in at every step
            incoming = torch.from_numpy(get_backend("cpu").empty(1, sum(received), data.dtype)[0])
        try:
            dist.all_to_all_single(incoming, outgoing, list(received), list(sent), group=self.group)
        except RuntimeError as error:
            raise ExchangeError(
                f"Rank {self.rank} lost touch with another, which has died or has not answered in time: {error}"
            ) from error
        return incoming.cpu().numpy()


def _device_of(group: dist.ProcessGroup) -> torch.device:
    """Return the device from which a group sends: the host, if it has a back end for that."""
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
def launched_group(timeout: float) -> Iterator[GroupExchange]:
    """Meet the other processes that torchrun has started, on gloo. A rank waits `timeout` seconds for another."""
    wait = datetime.timedelta(seconds=timeout)
    try:
        store, rank, size = next(rendezvous("env://", timeout=wait))
        store = PrefixStore(name_attempt(PrefixStore("embedrock", store), rank, size, timeout), store)
        with _output_to_stderr():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=wait)
    except (RuntimeError, ValueError) as error:
        raise ExchangeError(f"Could not meet the other ranks: {error}") from error
    try:
        assert dist.group.WORLD is not None
        yield GroupExchange(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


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
