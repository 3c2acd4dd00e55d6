"""Without a GPU: time the host's share of a GPU step, beside a whole step of the same batch on the CPU.

Kernels are compiled for an H100, and launched into a stand-in for its driver that runs nothing. The step's torch ops
work on small tensors of the host.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from timing import medians, milliseconds, print_table
from workloads import Workload

import embedrock as er

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import mock_h100


def stepper(workload: Workload, device: str, *, wait: bool = True) -> Callable[[int], None]:
    engine = er.Embedding(workload.features(er.optimizers.Adagrad(), combiner="mean"), device=device)
    if not wait:
        engine.never_wait()
    if device == "cpu":
        return workload.stepper(engine)
    batches = [er.Batch(x.keys, torch.tensor(x.values), torch.tensor(x.offsets)) for x in workload.batches]
    gradient = torch.tensor(workload.gradient)

    def step(batch: int) -> None:
        engine.lookup(batches[batch])
        engine.apply_gradients(batches[batch], gradient)

    return step


def main() -> None:
    mock_h100.install()
    workload = Workload((1000,) * 26, dim=16, batch_size=8, bag_length=1, batch_count=200)
    steps = {
        "a whole step on the CPU": stepper(workload, "cpu"),
        "the host's share on a GPU": stepper(workload, "cuda"),
        "the same after never_wait()": stepper(workload, "cuda", wait=False),
    }
    times = medians(steps, calls=200)
    print_table(["26 tables, 8 examples", "time"], [[name, milliseconds(time)] for name, time in times.items()])


if __name__ == "__main__":
    main()
