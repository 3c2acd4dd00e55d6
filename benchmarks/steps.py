"""Lookups and training steps beside FBGEMM and torch: `python benchmarks/steps.py [WORKLOAD ...]`."""

import sys

import numpy as np
import torch
from peers import PAIRINGS, Pairing
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS, Workload

import embedrock as er


def compare(workload: Workload, pairing: Pairing, with_lookup: bool) -> dict[str, dict[str, float]]:
    engine, peer = pairing.build(workload)
    step = workload.stepper(engine)

    def lookup(batch: int) -> np.ndarray:
        return engine.lookup(workload.batches[batch]).array

    before = lookup(0)
    for batch in range(2):
        step(batch)
        peer.step(batch)
    moved = lookup(0) - before
    np.testing.assert_allclose(peer.lookup(0) - before, moved, rtol=0.01, atol=0.01 * np.abs(moved).mean())

    times = {"step": medians({"ours": step, "peer": peer.step}, BATCHES, rounds=3)}
    if with_lookup:
        times["lookup"] = medians({"ours": lookup, "peer": peer.lookup}, BATCHES)
    return times


def main(names: list[str]) -> None:
    torch.set_num_threads(er.get_num_threads())
    rows: dict[tuple[str, str], list[str]] = {("lookup", "FBGEMM"): []}
    for name in names:
        for optimizer, pairing in PAIRINGS.items():
            for what, times in compare(WORKLOADS[name], pairing, with_lookup=optimizer == "SGD").items():
                cell = f"**{times['peer'] / times['ours']:.1f}** ({milliseconds(times['ours'])})"
                rows.setdefault((what if what == "lookup" else f"step, {optimizer}", pairing.peer.name), []).append(
                    cell
                )
    print(f"Times the peer's speed (and our time), on {er.get_num_threads()} threads:")
    print_table(["", "peer", *names], [[*label, *cells] for label, cells in rows.items()])


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
