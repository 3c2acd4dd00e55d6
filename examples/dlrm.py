"""A DLRM (Naumov and others, 2019) on synthetic clicks, with its tables in Embedrock and the rest in torch.

python examples/dlrm.py
torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/dlrm.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import embedrock as er
import embedrock.torch

SIZES = {"user": 1_000_000, "item": 200_000, "site": 5_000, "device": 300, "hour": 24}
NUMBERS, DIM = 4, 16


class Dense(nn.Module):
    """The numbers become one more vector, and the top layers see the dot product of every pair of vectors."""

    def __init__(self) -> None:
        super().__init__()
        self.pairs = tuple(torch.triu_indices(len(SIZES) + 1, len(SIZES) + 1, offset=1))
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + len(self.pairs[0]), 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers: torch.Tensor, activations: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(numbers)
        vectors = torch.cat([bottom, activations], 1).unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT)[:, *self.pairs]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def clicks(size: int) -> tuple[er.Batch, torch.Tensor, torch.Tensor]:
    """Skewed ids, numbers, and labels that depend on both."""
    ids = torch.stack([(rows ** torch.rand(size)).long() - 1 for rows in SIZES.values()])
    numbers = torch.randn(size, NUMBERS)
    logits = torch.sin(ids + torch.arange(len(SIZES))[:, None]).sum(0) + 0.5 * numbers[:, 0]
    return er.Batch(list(SIZES), ids.flatten(), offsets=None), numbers, torch.bernoulli(logits.sigmoid())


def main(steps: int) -> None:
    if launched := dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    rank = dist.get_rank() if launched else 0
    torch.manual_seed(rank)

    shared = {"dim": DIM, "optimizer": er.optimizers.RowWiseAdagrad(learning_rate=0.05)}
    features = {
        name: er.FeatureConfig(er.TableConfig(name, vocabulary_size=rows, **shared)) for name, rows in SIZES.items()
    }
    tables = embedrock.torch.Embedding(features, group=dist.group.WORLD if launched else None)
    dense = nn.parallel.DistributedDataParallel(Dense()) if launched else Dense()
    optimizers = tables.optimizer(), torch.optim.Adam(dense.parameters(), lr=0.003)

    for step in range(steps + 1):
        batch, numbers, labels = clicks(1024)
        loss = nn.functional.binary_cross_entropy_with_logits(dense(numbers, tables(batch).array), labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 50 == 0 and rank == 0:
            print(f"step {step:4}  logloss {loss.item():.4f}")  # every batch is new, so this is a held-out figure
    if launched:
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args().steps)
