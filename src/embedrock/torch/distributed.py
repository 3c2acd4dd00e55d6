"""The exchange over a process group of torch.distributed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from embedrock import arguments
from embedrock.embedding.sharded.exchange import ExchangeError


class GroupExchange:
    def __init__(self, group: dist.ProcessGroup) -> None:
        arguments.instance("group", group, dist.ProcessGroup, "a process group that this rank is in")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        on_gpu = dist.get_backend(group) == dist.Backend.NCCL  # which moves nothing but device memory
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def all_to_all(self, data: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        outgoing = torch.from_numpy(data).to(self.device)
        incoming = outgoing.new_empty(sum(received))
        try:
            dist.all_to_all_single(incoming, outgoing, list(received), list(sent), group=self.group)
        except RuntimeError as error:
            raise ExchangeError(
                f"Rank {self.rank} lost touch with another, which has died or has not answered in time: {error}"
            ) from error
        return incoming.cpu().numpy()


class Shadow(JoinHook):
    """Under torch's `Join`, what a rank that has run out of data does in each of the others' iterations."""

    def __init__(self, serve: Callable[[], None]) -> None:
        self._serve = serve

    def main_hook(self) -> None:
        self._serve()
