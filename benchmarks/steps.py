"""Lookups and training steps beside FBGEMM and torch."""

import argparse
from collections import defaultdict

import numpy as np
import torch
from limits import bandwidth, bare_step
from peers import PAIRINGS, Pairing
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS, Workload, bytes_moved

import embedrock as er

FASTEST_PEER = "row-wise Adagrad"


def compare(
    workload: Workload, pairing: Pairing, with_lookup: bool, with_bare_step: bool
) -> dict[str, dict[str, float]]:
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

    times = {"lookup": medians({"ours": lookup, "peer": peer.lookup}, BATCHES)} if with_lookup else {}
    sides = {"ours": step, "peer": peer.step}
    if with_bare_step:
        sides["bare"] = bare_step(workload)
    return times | {"step": medians(sides, BATCHES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios here")
    options = parser.parse_args()
    torch.set_num_threads(er.get_num_threads())

    ratios: dict[str, list[float]] = defaultdict(list)
    speeds: dict[str, list[str]] = defaultdict(list)
    limits: list[str] = []
    for workload in map(WORKLOADS.__getitem__, options.workloads):
        for optimizer, pairing in PAIRINGS.items():
            for what, times in compare(workload, pairing, optimizer == "SGD", optimizer == FASTEST_PEER).items():
                label = f"{what if what == 'lookup' else f'step, {optimizer}'} ({pairing.peer.name})"
                moved = bytes_moved(workload, None if what == "lookup" else pairing.optimizer)
                ratios[label].append(times["peer"] / times["ours"])
                speeds[label].append(f"{milliseconds(times['ours'])}, {moved / times['ours'] / 1e9:.1f} GB/s")
                if "bare" in times:
                    limits.append(f"{milliseconds(times['bare'])}, {times['peer'] / times['bare']:.1f}")

    print(f"Times the peer's speed, on {er.get_num_threads()} threads:")
    print_table(["", *options.workloads], [[label, *(f"{x:.1f}" for x in row)] for label, row in ratios.items()])
    print(f"\nOur time, and the bytes that it must move. This machine streams {bandwidth()}.")
    print_table(["", *options.workloads], [[label, *row] for label, row in speeds.items()])
    print(f"\nA bare loop over a step's rows: its time, and times the speed of FBGEMM's step with {FASTEST_PEER}.")
    print_table(options.workloads, [limits])
    if options.chart:
        from chart import draw  # only this needs Matplotlib

        draw(ratios, options.workloads, options.chart)


if __name__ == "__main__":
    main()
