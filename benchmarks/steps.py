"""Lookups and training steps beside FBGEMM and torch."""

import argparse
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from chart import draw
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

    times = {"lookup": medians({"ours": lookup, "peer": peer.lookup}, BATCHES)} if with_lookup else {}
    return times | {"step": medians({"ours": step, "peer": peer.step}, BATCHES, rounds=3)}


def bytes_moved(workload: Workload, pairing: Pairing | None) -> int:
    """The least that a lookup, or a step, must read and write: each distinct row once, and the batch's own arrays."""
    batch, row = workload.batches[0], 4 * workload.dim
    rows = sum(len(np.unique(ids)) for ids in np.split(batch.values, len(workload.sizes)))
    lookup = rows * row + workload.gradient.nbytes + batch.values.nbytes + batch.offsets.nbytes
    if pairing is None:
        return lookup
    slots = sum(4 * (slot.width or workload.dim) for slot in pairing.optimizer.slots().values())
    return 2 * lookup + rows * (row + 2 * slots)


def bandwidth() -> str:
    """What NumPy streams on all threads."""
    threads = er.get_num_threads()
    parts = np.array_split(np.ones(1 << 27, np.float32), threads)
    with ThreadPoolExecutor(threads) as pool:
        sides = {
            "reading": lambda _: list(pool.map(np.max, parts)),
            "reading and writing": lambda _: list(pool.map(np.negative, parts, parts)),
        }
        times = medians(sides, calls=2, rounds=3)
    return " and ".join(
        f"{(1 + i) * 2**29 / time / 1e9:.0f} GB/s {name}" for i, (name, time) in enumerate(times.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios here")
    options = parser.parse_args()
    torch.set_num_threads(er.get_num_threads())

    ratios: dict[str, list[float]] = defaultdict(list)
    speeds: dict[str, list[str]] = defaultdict(list)
    for workload in map(WORKLOADS.__getitem__, options.workloads):
        for optimizer, pairing in PAIRINGS.items():
            for what, times in compare(workload, pairing, with_lookup=optimizer == "SGD").items():
                label = f"{what if what == 'lookup' else f'step, {optimizer}'} ({pairing.peer.name})"
                moved = bytes_moved(workload, None if what == "lookup" else pairing)
                ratios[label].append(times["peer"] / times["ours"])
                speeds[label].append(f"{milliseconds(times['ours'])}, {moved / times['ours'] / 1e9:.1f} GB/s")

    print(f"Times the peer's speed, on {er.get_num_threads()} threads:")
    print_table(["", *options.workloads], [[label, *(f"{x:.1f}" for x in row)] for label, row in ratios.items()])
    print(f"\nOur time, and the bytes that it must move. This machine streams {bandwidth()}.")
    print_table(["", *options.workloads], [[label, *row] for label, row in speeds.items()])
    if options.chart:
        draw(ratios, options.workloads, options.chart)


if __name__ == "__main__":
    main()
