"""What raw keys and 16-bit rows cost beside plain float32 tables: `python benchmarks/keys.py`."""

import dataclasses
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS

import embedrock as er

ONE_HOT = WORKLOADS["one-hot"]
OPTIMIZERS = {"SGD": er.optimizers.SGD(learning_rate=0.01), "Adagrad": er.optimizers.Adagrad(learning_rate=0.01)}


def scrambled(ids: np.ndarray) -> np.ndarray:
    """A random 64-bit key for each id."""
    return np.random.default_rng(2).integers(-(2**63), 2**63 - 1, max(ONE_HOT.sizes))[ids]


def stepper(engine: er.Embedding, ids: np.ndarray) -> Callable[[int], None]:
    batches = [dataclasses.replace(batch, values=own) for batch, own in zip(ONE_HOT.batches, ids, strict=True)]

    def step(number: int) -> None:
        engine.lookup(batches[number])
        engine.apply_gradients(batches[number], ONE_HOT.gradient)

    return step


def filled(optimizer: er.optimizers.Optimizer, key_of: Callable[[np.ndarray], np.ndarray]) -> er.Embedding:
    """Every table is full, as it is after a long run, with its hot keys scattered among the rest."""
    engine = er.Embedding(ONE_HOT.features(optimizer, keys=er.DynamicKeys()))
    keys = key_of(np.arange(max(ONE_HOT.sizes)))
    for name, size in zip(ONE_HOT.keys, ONE_HOT.sizes, strict=True):
        engine.apply_gradients({name: keys[:size]}, np.zeros((size, ONE_HOT.dim), np.float32))
    return engine


def steps(optimizer: er.optimizers.Optimizer) -> dict[str, float]:
    ids = np.stack([batch.values for batch in ONE_HOT.batches])
    plain = er.Embedding(ONE_HOT.features(optimizer))
    same = filled(optimizer, lambda ids: ids)  # a key starts from the values of the row of that number
    for engine in (plain, same):
        stepper(engine, ids)(0)
    np.testing.assert_array_equal(same.lookup(ONE_HOT.batches[1]).array, plain.lookup(ONE_HOT.batches[1]).array)
    del same

    sides = {"plain ids": stepper(plain, ids)}
    for name, key_of in {"random keys": scrambled, "multiples of 2⁴⁰": lambda ids: ids << 40}.items():
        sides[name] = stepper(filled(optimizer, key_of), key_of(ids))
    sides["random keys, 2% new"] = churning(filled(optimizer, scrambled), scrambled(ids), ids)
    sides["bfloat16"] = stepper(er.Embedding(ONE_HOT.features(optimizer, dtype="bfloat16")), ids)
    return medians(sides, BATCHES)


def churning(engine: er.Embedding, keys: np.ndarray, ids: np.ndarray) -> Callable[[int], None]:
    """A fiftieth of each batch, all in the large tables, is keys never seen before. Each evicts another."""
    large = np.flatnonzero(np.repeat(np.array(ONE_HOT.sizes) > 100_000, ONE_HOT.batch_size))
    places = np.random.default_rng(3).choice(large, ids.shape[1] // 50, replace=False)
    step, firsts = stepper(engine, keys), itertools.count(0, len(places))

    def with_new_keys(number: int) -> None:
        keys[number, places] = next(firsts) + np.arange(len(places))
        step(number)

    return with_new_keys


def bytes_a_key(policy: er.DynamicKeys, capacity: int = 4_000_000) -> float:
    """The resident memory of a full table, beyond that of one with plain ids."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def grown(keys: er.DynamicKeys | None, size: int) -> int:
        before = resident()
        table = er.TableConfig("t", vocabulary_size=size, dim=1, optimizer=OPTIMIZERS["SGD"], keys=keys)
        engine, gradient = er.Embedding({"x": er.FeatureConfig(table)}), np.ones((20_000, 1), np.float32)
        for first in range(0, 2 * size if keys else size, 10_000):
            ids = np.arange(first, first + 10_000)
            engine.apply_gradients({"x": np.concatenate([ids, ids if first < size or not keys else -ids])}, gradient)
        return resident() - before

    for keys in (None, policy):  # compiling, and a thread's scratch memory, are paid once
        grown(keys, 100_000)
    return (grown(policy, capacity) - grown(None, capacity)) / capacity


def main() -> None:
    times = {name: steps(optimizer) for name, optimizer in OPTIMIZERS.items()}
    print(f"A step on the one-hot workload, as times that with plain ids, on {er.get_num_threads()} threads:")
    rows = [
        [side, *(f"**{t[side] / t['plain ids']:.2f}** ({milliseconds(t[side])})" for t in times.values())]
        for side in times["SGD"]
    ]
    print_table(["", *times], rows)
    policies = [er.DynamicKeys(), er.DynamicKeys(min_count=2, evict="lfu")]
    print_table(["", "bytes a key"], [[f"`{policy}`", f"{bytes_a_key(policy):.1f}"] for policy in policies])


if __name__ == "__main__":
    main()
