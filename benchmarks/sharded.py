"""A sharded step beside TorchRec's, on gloo and loopback: `python benchmarks/sharded.py [WORKLOAD ...]`.

It starts two ranks itself. Each looks up a batch of the workload's size and updates the tables with row-wise Adagrad.
"""

import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from peers import EPSILON, LEARNING_RATE, PAIRINGS
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS, Workload

import embedrock as er
import embedrock.torch

RANKS = 2
OPTIMIZER = PAIRINGS["row-wise Adagrad"].optimizer


class TorchRec:
    """Table-wise sharding, balanced by TorchRec's own planner, with its fused optimizer."""

    def __init__(self, workload: Workload, ours: embedrock.torch.Embedding) -> None:
        import torchrec
        from fbgemm_gpu.split_embedding_configs import EmbOptimType
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        configs = [
            torchrec.EmbeddingBagConfig(name=key, embedding_dim=workload.dim, num_embeddings=size, feature_names=[key])
            for key, size in zip(workload.keys, workload.sizes, strict=True)
        ]
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LEARNING_RATE, "eps": EPSILON}
        self.module = torchrec.distributed.DistributedModelParallel(
            torchrec.EmbeddingBagCollection(configs, device=torch.device("meta")),
            device=torch.device("cpu"),
            sharders=[_table_wise(EmbeddingBagCollectionSharder)(fused_params=fused)],
        )
        with tempfile.TemporaryDirectory() as folder:  # the same first values
            dist.broadcast_object_list(names := [folder])
            ours.save(names[0])
            whole = er.Embedding.restore(names[0])
            dist.barrier()
        for name, tensor in self.module.state_dict().items():
            rows = torch.from_numpy(whole.retrieve(name.split(".")[-2])["parameters"])
            for shard in tensor.local_shards():
                shard.tensor.copy_(rows[shard.metadata.shard_offsets[0] :][: len(shard.tensor)])
        self._jagged = torchrec.KeyedJaggedTensor

    def forward(self, batch: er.Batch) -> Any:
        """A KeyedTensor, whose columns are in the order of the ranks that hold them."""
        return self.module(self._jagged(list(batch.keys), batch.values, offsets=batch.offsets)).wait()


def _table_wise(sharder: type) -> type:
    """Left free, the planner may replicate a table, which the fused optimizer then does not train."""

    class TableWise(sharder):
        def sharding_types(self, compute_device_type: str) -> list[str]:
            return ["table_wise"]

    return TableWise


def compare(workload: Workload) -> list[str]:
    features, gradient = workload.features(OPTIMIZER), torch.from_numpy(workload.gradient)
    tables = embedrock.torch.Embedding(features, group=dist.group.WORLD)
    peer, sparse = TorchRec(workload, tables), tables.optimizer()
    batches = [er.Batch(b.keys, torch.from_numpy(b.values), torch.from_numpy(b.offsets)) for b in workload.batches]
    batches = np.roll(batches, dist.get_rank() * BATCHES // RANKS)

    by_key = dict(zip(workload.keys, gradient.split(workload.dim, 1), strict=True))
    their_gradient = torch.cat([by_key[key] for key in list(peer.forward(batches[0]).keys())], 1)

    def ours(batch: int) -> None:
        tables(batches[batch]).array.backward(gradient)
        sparse.step()
        sparse.zero_grad()

    def theirs(batch: int) -> None:
        peer.forward(batches[batch]).values().backward(their_gradient)

    before = tables(batches[0]).array.detach()
    for batch in range(2):
        ours(batch)
        theirs(batch)
    moved = tables(batches[0]).array.detach() - before
    pooled = peer.forward(batches[0])
    found = torch.cat([pooled[key] for key in workload.keys], 1).detach() - before
    torch.testing.assert_close(found, moved, rtol=0.01, atol=0.01 * moved.abs().mean())

    alone = workload.stepper(er.Embedding(features))
    times = medians({"ours": ours, "peer": theirs, "alone": alone}, BATCHES, rounds=4)
    return [f"**{times['peer'] / times['ours']:.1f}**", *map(milliseconds, times.values())]


def rank_main(rank: int, store: str, names: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    threads = max(er.get_num_threads() // RANKS, 1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[rank * threads :][:threads] or [0])  # for both sides
    er.set_num_threads(threads)
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    rows = [[name, *compare(WORKLOADS[name])] for name in names]
    if rank == 0:
        print(f"{RANKS} ranks of {threads} thread(s):")
        print_table(["", "times TorchRec's speed", "our step", "TorchRec's", "ours without sharding"], rows)
    dist.destroy_process_group()


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder, "store").as_uri(), names), RANKS)


if __name__ == "__main__":
    main(sys.argv[1:] or ["one-hot", "multi-hot"])
