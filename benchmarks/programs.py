"""Compiled programs beside NumPy and torch: `python benchmarks/programs.py [chain|products|deepfm|compiling ...]`."""

import itertools
import sys
import time

import numpy as np
import torch
from peers import PAIRINGS
from timing import medians, milliseconds, print_table
from workloads import BATCHES, WORKLOADS

import embedrock as er
from embedrock import risc

RANDOM = np.random.default_rng(0)
RATE, BETAS, EPSILON = 1e-3, (0.9, 0.999), 1e-8
Row = list[str]


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def compared(what: str, times: dict[str, float]) -> list[Row]:
    ours = times.pop("ours")
    return [[what, milliseconds(ours), peer, f"**{theirs / ours:.1f}**"] for peer, theirs in times.items()]


def chain() -> list[Row]:
    def ten_ops(library, x, y):
        return library.maximum(library.exp(-(x * x + y) * 0.5) * y - x, 0.0) / 3 + y

    x, y = normal(10**7), normal(10**7)
    program = er.compile(lambda x, y: ten_ops(risc, x, y), x, y)
    np.testing.assert_allclose(program(x, y), ten_ops(np, x, y), rtol=1e-5, atol=1e-5)
    times = medians({"ours": lambda _: program(x, y), "NumPy": lambda _: ten_ops(np, x, y)}, calls=3, rounds=3)
    return compared("ten elementwise ops with an `exp`, 10,000,000 float32", times)


def products() -> list[Row]:
    def one(a: np.ndarray, b: np.ndarray) -> list[Row]:
        program, tensors = er.compile(risc.matmul, a, b), (torch.from_numpy(a), torch.from_numpy(b))
        np.testing.assert_allclose(program(a, b), torch.matmul(*tensors), atol=1e-3)
        sides = {"ours": lambda _: program(a, b), "torch": lambda _: torch.matmul(*tensors)}
        return compared(f"`{list(a.shape)} @ {list(b.shape)}`", medians(sides, calls=10, rounds=3))

    shapes = [((4096, 416), (416, 256)), ((4096, 27, 16), (4096, 16, 27)), ((1536, 1536), (1536, 1536))]
    return [row for a, b in shapes for row in one(normal(*a), normal(*b))]


def deepfm_loss(library, parameters, activations, labels):
    """The same lines serve `er.risc` and torch."""
    hidden = activations
    for weights, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        hidden = library.relu(hidden @ weights + bias)
    totals = activations.reshape(len(labels), -1, 16).sum(1)
    pairs = 0.5 * ((totals * totals).sum(1) - (activations * activations).sum(1))
    logits = pairs + (hidden @ parameters[-2] + parameters[-1])[:, 0]
    return (library.softplus(logits) - labels * logits).mean()


def adam_step(parameters, momenta, velocities, activations, labels, count):
    loss, (gradients, gradient) = er.value_and_grad(deepfm_loss, (1, 2))(risc, parameters, activations, labels)
    momenta = [BETAS[0] * m + (1 - BETAS[0]) * g for m, g in zip(momenta, gradients, strict=True)]
    velocities = [BETAS[1] * v + (1 - BETAS[1]) * g * g for v, g in zip(velocities, gradients, strict=True)]
    rate, scale = RATE / (1 - BETAS[0] ** count), 1 / (1 - BETAS[1] ** count)
    moves = [rate * m / (risc.sqrt(scale * v) + EPSILON) for m, v in zip(momenta, velocities, strict=True)]
    return [p - move for p, move in zip(parameters, moves, strict=True)], momenta, velocities, loss, gradient


def deepfm() -> list[Row]:
    """A whole step: Adagrad on the tables and Adam on a 416-256-128-1 perceptron."""
    return [row for name in ("one-hot", "small-batch") for row in deepfm_on(name)]


def deepfm_on(name: str) -> list[Row]:
    workload = WORKLOADS[name]
    engine, tables = PAIRINGS["Adagrad"].build(workload)
    labels = (RANDOM.random(workload.batch_size) < 0.25).astype(np.float32)
    layers = itertools.pairwise((416, 256, 128, 1))
    parameters = [array for m, n in layers for array in (normal(m, n) / m**0.5, np.zeros(n, np.float32))]

    theirs = [torch.tensor(array, requires_grad=True) for array in parameters]
    optimizer = torch.optim.Adam(theirs, RATE, BETAS, EPSILON, fused=True)

    def torch_step(batch: int) -> float:
        loss = deepfm_loss(torch.nn.functional, theirs, tables.forward(batch), torch.from_numpy(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    state = [parameters, *([np.zeros_like(array) for array in parameters] for _ in range(2))]
    program = er.compile(adam_step, *state, workload.gradient, labels, np.float32(1))
    variables, counts = list(itertools.chain(*state)), itertools.count(1)
    numbers = range(len(variables))

    def our_step(batch: int) -> float:
        args = [*variables, engine.lookup(workload.batches[batch]).array, labels, np.float32(next(counts))]
        loss, gradient = er.execute_and_update_variables(program.key, args, numbers, numbers)
        engine.apply_gradients(workload.batches[batch], gradient)
        return float(loss)

    np.testing.assert_allclose(*([step(batch) for batch in range(3)] for step in (our_step, torch_step)), rtol=1e-3)
    times = medians({"ours": our_step, "torch with FBGEMM": torch_step}, BATCHES, rounds=3)
    return compared(f"a whole DeepFM step, batch {workload.batch_size}", times)


def compiling() -> list[Row]:
    def random_ops(count: int):
        def function(x, y):
            choices = np.random.default_rng(count).integers(4, size=count)
            for op in np.array([risc.add, risc.multiply, risc.subtract, risc.maximum])[choices]:
                x, y = op(x, y), x
            return x

        return function

    def timed(what: str, function, *args) -> Row:
        start = time.perf_counter()
        er.compile(function, *args)
        return [what, f"{time.perf_counter() - start:.2f} s", "", ""]

    x = normal(1000)
    er.compile(risc.negative, x)  # loads LLVM
    rows = [timed(f"compiling {count:,} random ops", random_ops(count), x, x) for count in (1000, 10_000)]
    state = [[normal(32, 20), normal(20), normal(20, 1), normal(1)]] * 3
    for batch, what in ((100, "compiling a small DeepFM step"), (3000, "the same for a new batch size")):
        rows.append(timed(what, adam_step, *state, normal(batch, 32), normal(batch), np.float32(1)))
    return rows


PARTS = {part.__name__: part for part in (compiling, chain, products, deepfm)}


def main(names: list[str]) -> None:
    torch.set_num_threads(er.get_num_threads())
    rows = [row for name in names for row in PARTS[name]()]
    print(f"Programs, on {er.get_num_threads()} threads:")
    print_table(["", "our time", "peer", "times the peer's speed"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
