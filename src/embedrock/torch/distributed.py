"""The exchange over a process group of torch.distributed."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.algorithms.join import JoinHook
from torch.distributed.rendezvous import rendezvous

from embedrock import arguments, machine
from embedrock.backends import get_backend, threads
from embedrock.embedding.sharded.exchange import ExchangeError


class GroupExchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        arguments.instance("group", group, dist.ProcessGroup, "a process group that this rank is in")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        on_gpu = dist.get_backend(group) == dist.Backend.NCCL  # which moves nothing but device memory
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        if threads._chosen is None and (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
            threads.set_num_threads(max(machine.usable_cores() // neighbours, 1))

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


@contextlib.contextmanager
def launched_group(timeout: float) -> Iterator[GroupExchange]:
    """Meet the other processes that torchrun has started, on gloo. A rank waits `timeout` seconds for another."""
    wait = datetime.timedelta(seconds=timeout)
    try:
        store, rank, size = next(rendezvous("env://", timeout=wait))
        # torchrun may keep its store over a restart, and with it the addresses of the processes that died.
        store = PrefixStore(f"embedrock/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=wait)
    except (RuntimeError, ValueError) as error:
        raise ExchangeError(f"Could not meet the other ranks: {error}") from error
    try:
        assert dist.group.WORLD is not None
        yield GroupExchange(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


class Shadow(JoinHook):
    """Under torch's `Join`, what a rank that has run out of data does in each of the others' iterations."""

    def __init__(self, serve: Callable[[], None]) -> None:
        self._serve = serve

    def main_hook(self) -> None:
        self._serve()
