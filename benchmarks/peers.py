"""What users run today: FBGEMM's table-batched embedding, and torch's EmbeddingBag where FBGEMM has no CPU kernel."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from workloads import Workload

import embedrock as er
from embedrock.backends.cpu import buffers

LEARNING_RATE = 0.01
EPSILON = 1e-3


class Fbgemm:
    name = "FBGEMM"

    def __init__(self, workload: Workload, tables: list[np.ndarray], optimizer: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        logging.disable(logging.WARNING)
        specs = [(size, workload.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for size in workload.sizes]
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=EmbOptimType[optimizer], learning_rate=LEARNING_RATE, eps=EPSILON
        )
        for weights, table in zip(self.module.split_embedding_weights(), tables, strict=True):
            weights.copy_(torch.from_numpy(table))
        if optimizer == "EXACT_ADAGRAD":
            for (accumulators,) in self.module.split_optimizer_states():
                accumulators.fill_(ADAGRAD_START)
        self._batches = [(torch.from_numpy(b.values), torch.from_numpy(b.offsets)) for b in workload.batches]
        self._gradient = torch.from_numpy(workload.gradient)

    def forward(self, batch: int) -> torch.Tensor:
        return self.module(*self._batches[batch])

    @torch.no_grad()
    def lookup(self, batch: int) -> np.ndarray:
        return self.forward(batch).numpy()

    def step(self, batch: int) -> None:
        self.forward(batch).backward(self._gradient)


class JoinedBag:
    """The fastest lookup peer: one call over all tables joined. Its ids are shifted beforehand, which is not timed."""

    name = "joined embedding_bag"

    def __init__(self, workload: Workload, tables: list[np.ndarray]) -> None:
        # Its rows are aligned and on huge pages, as ours are. NumPy's would each span one more cache line.
        rows = buffers.zeros((sum(workload.sizes), workload.dim), tables[0].dtype)
        self._weight, self._features = torch.from_numpy(np.concatenate(tables, out=rows)), len(tables)
        firsts = np.cumsum([0, *workload.sizes[:-1]]).repeat(workload.batch_size * workload.bag_length)
        self._batches = [(torch.from_numpy(b.values + firsts), torch.from_numpy(b.offsets)) for b in workload.batches]

    def forward(self, batch: int) -> torch.Tensor:
        """A row for each bag, feature after feature. A model would still have to put them side by side."""
        ids, offsets = self._batches[batch]
        return torch.nn.functional.embedding_bag(ids, self._weight, offsets, mode="sum", include_last_offset=True)

    def lookup(self, batch: int) -> np.ndarray:
        return torch.cat(self.forward(batch).chunk(self._features), 1).numpy()


class TorchAdam:
    name = "torch"

    def __init__(self, workload: Workload, tables: list[np.ndarray], optimizer: str) -> None:
        options = {"freeze": False, "mode": "sum", "sparse": True}
        self._bags = [torch.nn.EmbeddingBag.from_pretrained(torch.tensor(table), **options) for table in tables]
        self._optimizer = torch.optim.SparseAdam([bag.weight for bag in self._bags], LEARNING_RATE, eps=EPSILON)
        self._ids = [torch.from_numpy(batch.values).chunk(len(tables)) for batch in workload.batches]
        self._offsets = torch.arange(workload.batch_size) * workload.bag_length
        self._gradients = [part.contiguous() for part in torch.from_numpy(workload.gradient).chunk(len(tables), 1)]

    def _forward(self, batch: int) -> list[torch.Tensor]:
        return [bag(ids, self._offsets) for bag, ids in zip(self._bags, self._ids[batch], strict=True)]

    @torch.no_grad()
    def lookup(self, batch: int) -> np.ndarray:
        return torch.cat(self._forward(batch), 1).numpy()

    def step(self, batch: int) -> None:
        torch.autograd.backward(self._forward(batch), self._gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()


@dataclass(frozen=True)
class Pairing:
    """One of our optimizers, and the peer that computes the same rule."""

    optimizer: er.optimizers.Optimizer
    peer: type[Fbgemm | TorchAdam]
    peer_optimizer: str

    def build(self, workload: Workload) -> tuple[er.Embedding, Fbgemm | TorchAdam]:
        """Both sides, with the same first values."""
        engine = er.Embedding(workload.features(self.optimizer))
        tables = [engine.retrieve(key)["parameters"] for key in workload.keys]
        return engine, self.peer(workload, tables, self.peer_optimizer)


ADAGRAD_START = 1.0  # far above EPSILON, which only FBGEMM's Adagrad adds
_RATE = {"learning_rate": LEARNING_RATE}
PAIRINGS = {
    "SGD": Pairing(er.optimizers.SGD(**_RATE), Fbgemm, "EXACT_SGD"),
    "Adagrad": Pairing(
        er.optimizers.Adagrad(**_RATE, initial_accumulator_value=ADAGRAD_START), Fbgemm, "EXACT_ADAGRAD"
    ),
    "row-wise Adagrad": Pairing(
        er.optimizers.RowWiseAdagrad(**_RATE, epsilon=EPSILON), Fbgemm, "EXACT_ROWWISE_ADAGRAD"
    ),
    "Adam": Pairing(
        er.optimizers.Adam(**_RATE, epsilon=EPSILON, bias_correction=True, sum_inside_sqrt=False),
        TorchAdam,
        "SparseAdam",
    ),
}
