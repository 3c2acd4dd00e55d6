"""Training steps through the torch module, beside FBGEMM: `python benchmarks/torch_module.py [WORKLOAD ...]`."""

import dataclasses
import sys
from collections.abc import Callable

import torch
from peers import PAIRINGS, Pairing
from timing import medians, milliseconds, print_table
from workloads import WORKLOADS, Workload

import embedrock as er
import embedrock.torch

_NUDGE = torch.zeros(1 << 17)  # just large enough for torch to share among its threads
# After the other side's turn, the first ten small steps are mostly spent refilling the caches.
WORKLOADS["small-batch"] = dataclasses.replace(WORKLOADS["small-batch"], batch_count=400)


def wake_torch() -> None:
    """As a dense model would. Torch's threads spin for a while afterwards, on the cores that ours want."""
    _NUDGE.add_(1)


def compare(workload: Workload, pairing: Pairing) -> dict[str, float]:
    tables = embedrock.torch.Embedding(workload.features(pairing.optimizer))
    rows = [tables.retrieve(key)["parameters"].numpy() for key in workload.keys]
    peer, sparse = pairing.peer(workload, rows, pairing.peer_optimizer), tables.optimizer()
    batches = [er.Batch(b.keys, torch.from_numpy(b.values), torch.from_numpy(b.offsets)) for b in workload.batches]
    gradient = torch.from_numpy(workload.gradient)

    def ours(batch: int) -> None:
        activations = tables(batches[batch]).array
        wake_torch()
        activations.backward(gradient)
        sparse.step()
        sparse.zero_grad()
        wake_torch()

    def theirs(batch: int) -> None:
        activations = peer.forward(batch)
        wake_torch()
        activations.backward(gradient)
        wake_torch()

    before = tables(batches[0]).array.detach()
    for batch in range(2):
        ours(batch)
        theirs(batch)
    moved = tables(batches[0]).array.detach() - before
    torch.testing.assert_close(peer.forward(0).detach() - before, moved, rtol=0.01, atol=0.01 * moved.abs().mean())
    return medians({"ours": ours, "peer": theirs}, workload.batch_count, rounds=3)


def costs(workload: Workload) -> list[str]:
    """Other forms of an Adagrad step, beside the one from a `Batch`."""
    tables = embedrock.torch.Embedding(workload.features(PAIRINGS["Adagrad"].optimizer))
    sparse, gradient, count = tables.optimizer(), torch.from_numpy(workload.gradient), len(workload.keys)
    plain = [er.Batch(b.keys, torch.from_numpy(b.values), torch.from_numpy(b.offsets)) for b in workload.batches]
    offsets, weights = plain[0].offsets[: workload.batch_size + 1], torch.ones(len(plain[0].values))
    learned = weights.clone().requires_grad_()
    dicts = [
        {key: er.Ragged(ids.clone(), offsets.clone()) for key, ids in zip(b.keys, b.values.chunk(count), strict=True)}
        for b in plain
    ]

    def stepper(batches: list[object], clip: bool = False) -> Callable[[int], None]:
        def step(batch: int) -> None:
            tables(batches[batch]).array.backward(gradient)
            if clip:
                torch.nn.utils.clip_grad_norm_(tables.parameters(), 0.01)
            sparse.step()
            sparse.zero_grad()
            learned.grad = None

        return step

    sides = {"plain": stepper(plain), "dict": stepper(dicts), "clipped": stepper(plain, clip=True)}
    for name, own in {"weighted": weights, "learned": learned}.items():
        sides[name] = stepper([er.Batch(b.keys, b.values, b.offsets, own) for b in plain])
    times = medians(sides, workload.batch_count)
    step = times["plain"]
    ratios = step / times["dict"], (times["clipped"] - step) / step, (times["learned"] - times["weighted"]) / step
    return [f"{ratio:.2f}" for ratio in ratios]


def main(names: list[str]) -> None:
    torch.set_num_threads(er.get_num_threads())
    rows = []
    for optimizer in ("SGD", "Adagrad", "row-wise Adagrad"):
        results = [compare(WORKLOADS[name], PAIRINGS[optimizer]) for name in names]
        rows.append([optimizer, *(f"**{t['peer'] / t['ours']:.1f}** ({milliseconds(t['ours'])})" for t in results)])
    print(f"Times FBGEMM's speed (and our time) through the torch module, on {er.get_num_threads()} threads:")
    print_table(["", *names], rows)
    titles = "a dict of `Ragged`: speed", "clipping by norm: added time", "learned per-id weights: added time"
    columns = [costs(WORKLOADS[name]) for name in names]
    print_table(["of an Adagrad step from a `Batch`", *names], list(zip(titles, *columns, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
