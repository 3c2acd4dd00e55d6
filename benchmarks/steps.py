"""Lookups and training steps beside FBGEMM, torch and a bare loop."""

import argparse
from collections import defaultdict

import numpy as np
import torch
from limits import BareLoop, bandwidth
from peers import PAIRINGS, JoinedBag, Pairing
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS, Workload, bytes_moved

import embedrock as er

BARE = "the bare loop"
ROUNDS = 5


def compare(workload: Workload, pairing: Pairing, bare: BareLoop | None) -> dict[str, dict[str, float]]:
    """Time a step. With a `bare` loop, time a lookup too, and that loop beside both."""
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

    times, sides = {}, {"ours": step, peer.name: peer.step}
    if bare:
        joined = JoinedBag(workload, [engine.retrieve(key)["parameters"] for key in workload.keys])
        np.testing.assert_allclose(joined.lookup(0), lookup(0), atol=1e-5)
        lookups = {"ours": lookup, joined.name: joined.forward, peer.name: peer.lookup, BARE: bare.lookup}
        times["lookup"], sides[BARE] = medians(lookups, BATCHES), bare.step
    return times | {"step": medians(sides, BATCHES, ROUNDS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios here")
    options = parser.parse_args()
    torch.set_num_threads(er.get_num_threads())

    ratios: dict[str, list[float]] = defaultdict(list)
    speeds: dict[str, list[str]] = defaultdict(list)
    shares: dict[str, list[str]] = defaultdict(list)
    for workload in map(WORKLOADS.__getitem__, options.workloads):
        for optimizer, pairing in PAIRINGS.items():
            for what, times in compare(workload, pairing, BareLoop(workload) if optimizer == "SGD" else None).items():
                label, ours = what if what == "lookup" else f"step, {optimizer}", times.pop("ours")
                moved = bytes_moved(workload, None if what == "lookup" else pairing.optimizer)
                speeds[label].append(f"{milliseconds(ours)}, {moved / ours / 1e9:.0f} GB/s")
                if bare := times.pop(BARE, None):
                    shares[label].append(f"{bare / ours:.0%} of {milliseconds(bare)}")
                for peer, time in times.items():
                    ratios[f"{label} ({peer})"].append(time / ours)

    print(f"Times the peer's speed, on {er.get_num_threads()} threads:")
    print_table(["", *options.workloads], [[label, *(f"{x:.1f}" for x in row)] for label, row in ratios.items()])
    print(f"\nOur time, and the bytes that it must move. This machine streams {bandwidth()}.")
    print_table(["", *options.workloads], [[label, *row] for label, row in speeds.items()])
    print("\nOur speed, as a share of the bare loop's.")
    print_table(["", *options.workloads], [[label, *row] for label, row in shares.items()])
    if options.chart:
        from chart import draw  # only this needs Matplotlib

        draw(ratios, options.workloads, options.chart)


if __name__ == "__main__":
    main()
