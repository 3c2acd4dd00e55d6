"""Every lazy optimizer's step beside Adam's, and a user's rule beside its built-in twin."""

import sys
from dataclasses import dataclass, replace

from timing import medians, print_table
from workloads import BATCHES, WORKLOADS, Workload

import embedrock as er
from embedrock import optimizers

NAMES = [name for name in optimizers.__all__ if name not in ("Optimizer", "Row", "Slot", "Step", "Adam")]


@dataclass(frozen=True, kw_only=True)
class OwnAdagrad(optimizers.Optimizer):
    def slots(self) -> dict[str, optimizers.Slot]:
        return {"squares": optimizers.Slot(fill=0.1)}

    def update(self, row: optimizers.Row, gradient: er.risc.Value, step: optimizers.Step) -> optimizers.Row:
        squares = gradient * gradient + row.squares
        return row.replace(parameters=row.parameters - gradient * step.learning_rate / squares**0.5, squares=squares)


def ratio(workload: Workload, optimizer: optimizers.Optimizer, baseline: er.Embedding) -> str:
    measured = replace(workload, dim=1) if isinstance(optimizer, optimizers.FrequencyEstimator) else workload
    sides = {
        "rule": measured.stepper(er.Embedding(measured.features(optimizer))),
        "baseline": workload.stepper(baseline),
    }
    times = medians(sides, BATCHES, rounds=3)
    return f"{times['rule'] / times['baseline']:.2f}"


def main(names: list[str]) -> None:
    columns = []
    for workload in map(WORKLOADS.__getitem__, names):
        own = ratio(workload, OwnAdagrad(), er.Embedding(workload.features(optimizers.Adagrad())))
        adam = er.Embedding(workload.features(optimizers.Adam()))
        columns.append([*(ratio(workload, getattr(optimizers, name)(), adam) for name in NAMES), own])
    print("A step's time over Adam's, at default settings:")
    print_table(["", *names], list(zip([*NAMES, "your own Adagrad, over ours"], *columns, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:] or ["one-hot", "multi-hot"])
