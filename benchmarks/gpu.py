"""On a real GPU: time lookups and steps beside torch, and FBGEMM if its CUDA build is installed."""

import argparse
import dataclasses
import importlib.metadata
import logging
from collections.abc import Callable, Mapping

import numpy as np
import torch
from peers import ADAGRAD_START, EPSILON, LEARNING_RATE, PAIRINGS, Fbgemm
from timing import medians, milliseconds, print_table
from workloads import WORKLOADS, Workload, bytes_moved

import embedrock as er

LARGER_BATCHES = (16_384, 65_536)
TORCH_OPTIMIZERS = {  # torch has no row-wise Adagrad
    "SGD": lambda weights: torch.optim.SGD(weights, LEARNING_RATE),
    "Adagrad": lambda weights: torch.optim.Adagrad(weights, LEARNING_RATE, initial_accumulator_value=ADAGRAD_START),
    "Adam": lambda weights: torch.optim.SparseAdam(weights, LEARNING_RATE, eps=EPSILON),
}


class Data:
    """A workload's batches and gradient, on the device before any timing."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.ids = [torch.tensor(batch.values, device=device) for batch in workload.batches]
        self.offsets = torch.tensor(workload.batches[0].offsets, device=device)
        self.gradient = torch.tensor(workload.gradient, device=device)


class Ours:
    def __init__(self, data: Data, optimizer: str, wait: bool = True) -> None:
        self.engine = er.Embedding(data.workload.features(PAIRINGS[optimizer].optimizer), device="cuda")
        if not wait:
            self.engine.never_wait()
        self._batches = [er.Batch(data.workload.keys, ids, data.offsets) for ids in data.ids]
        self._gradient = data.gradient

    def lookup(self, batch: int) -> torch.Tensor:
        return self.engine.lookup(self._batches[batch]).array

    def step(self, batch: int) -> None:
        self.lookup(batch)
        self.engine.apply_gradients(self._batches[batch], self._gradient)


class Torch:
    def __init__(self, data: Data, optimizer: str, tables: list[np.ndarray]) -> None:
        weights = (torch.tensor(table, device=data.device) for table in tables)
        self._bags = [torch.nn.EmbeddingBag.from_pretrained(w, freeze=False, mode="sum", sparse=True) for w in weights]
        self._optimizer = TORCH_OPTIMIZERS[optimizer]([bag.weight for bag in self._bags])
        self._ids = [ids.chunk(len(tables)) for ids in data.ids]
        self._offsets = data.offsets[: data.workload.batch_size]
        self._gradients = [part.contiguous() for part in data.gradient.chunk(len(tables), 1)]

    def _forward(self, batch: int) -> list[torch.Tensor]:
        return [bag(ids, self._offsets) for bag, ids in zip(self._bags, self._ids[batch], strict=True)]

    @torch.no_grad()
    def lookup(self, batch: int) -> torch.Tensor:
        return torch.cat(self._forward(batch), 1)

    def step(self, batch: int) -> None:
        torch.autograd.backward(self._forward(batch), self._gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()


class DeviceFbgemm:
    def __init__(self, data: Data, optimizer: str, tables: list[np.ndarray]) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        logging.disable(logging.WARNING)
        where = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        if data.device.type == "cpu":  # in this program's own test
            where = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        self._data, rule = data, EmbOptimType[PAIRINGS[optimizer].peer_optimizer]
        self._module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(*table.shape, *where) for table in tables], optimizer=rule, learning_rate=LEARNING_RATE, eps=EPSILON
        )
        for weights, table in zip(self._module.split_embedding_weights(), tables, strict=True):
            weights.copy_(torch.from_numpy(table))
        for (accumulators,) in self._module.split_optimizer_states() if optimizer == "Adagrad" else ():
            accumulators.fill_(ADAGRAD_START)

    @torch.no_grad()
    def lookup(self, batch: int) -> torch.Tensor:
        return self._module(self._data.ids[batch], self._data.offsets)

    def step(self, batch: int) -> None:
        self._module(self._data.ids[batch], self._data.offsets).backward(self._data.gradient)


Side = Ours | Torch | DeviceFbgemm


def agreeing_sides(data: Data, optimizer: str, with_fbgemm: bool) -> dict[str, Side]:
    """Ours and each peer that has this rule, from the same first values, checked over a lookup and two steps."""
    ours = Ours(data, optimizer)
    tables = [ours.engine.retrieve(key)["parameters"] for key in data.workload.keys]
    sides: dict[str, Side] = {"ours": ours, "never waiting": Ours(data, optimizer, wait=False)}
    if optimizer in TORCH_OPTIMIZERS:
        sides["torch"] = Torch(data, optimizer, tables)
    if with_fbgemm and PAIRINGS[optimizer].peer is Fbgemm:
        sides["FBGEMM"] = DeviceFbgemm(data, optimizer, tables)
    first, moved = ours.lookup(0), {}
    for name, side in sides.items():
        before = side.lookup(0)
        torch.testing.assert_close(before, first)
        side.step(0)
        side.step(1)
        moved[name] = side.lookup(0) - before
        torch.testing.assert_close(moved[name], moved["ours"], rtol=0.01, atol=0.01 * moved["ours"].abs().mean().item())
    return sides


def seconds(calls: Mapping[str, Callable[[int], object]], data: Data) -> dict[str, float]:
    """A call's share of one pass through all batches. The device is waited for once a pass, as training would."""

    def one_pass(call: Callable[[int], object]) -> Callable[[int], None]:
        def run(_: int) -> None:
            for batch in range(len(data.ids)):
                call(batch)
            torch.get_device_module(data.device).synchronize()

        return run

    passes = medians({name: one_pass(call) for name, call in calls.items()}, calls=1)
    return {name: time / len(data.ids) for name, time in passes.items()}


def copy_bandwidth(data: Data, size: int = 2**30) -> float:
    """Bytes read plus bytes written in a second."""
    source, target = (torch.zeros(size // 4, device=data.device) for _ in range(2))
    return 2 * size / seconds({"copy": lambda _: target.copy_(source)}, data)["copy"]


def measure(
    data: Data, optimizer: str, bandwidth: float, with_fbgemm: bool, with_lookup: bool = True
) -> list[list[str]]:
    sides, rows = agreeing_sides(data, optimizer, with_fbgemm), []
    for call in ("lookup", "step") if with_lookup else ("step",):
        times = seconds({name: getattr(side, call) for name, side in sides.items()}, data)
        ratios = [f"{times[peer] / times['ours']:.1f}" if peer in times else "-" for peer in ("torch", "FBGEMM")]
        moved = bytes_moved(data.workload, PAIRINGS[optimizer].optimizer if call == "step" else None)
        share = moved / times["ours"] / bandwidth
        label = f"step, {optimizer}" if call == "step" else call
        rows.append([label, milliseconds(times["ours"]), milliseconds(times["never waiting"]), *ratios, f"{share:.0%}"])
    return rows


def has_cuda_fbgemm() -> bool:
    builds = importlib.metadata.packages_distributions().get("fbgemm_gpu", [])
    return any("cpu" not in name and "cpu" not in importlib.metadata.version(name) for name in builds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default, all")
    parser.add_argument("--brief", action="store_true", help="only Adagrad, at the smallest and the largest batch size")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}")
    from embedrock.backends.cuda.gpu import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch, with TRITON_INTERPRET unset")

    with_fbgemm, triton = has_cuda_fbgemm(), importlib.metadata.version("triton")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton}")
    if not with_fbgemm:
        print("FBGEMM's CUDA build (fbgemm-gpu) is not installed, so it is left out.")
    optimizers, larger = (["Adagrad"], LARGER_BATCHES[-1:]) if options.brief else (list(PAIRINGS), LARGER_BATCHES)
    for name in options.workloads or WORKLOADS:
        own = WORKLOADS[name]
        for size in (own.batch_size, *larger * (name != "small-batch")):
            batches = max(own.batch_count * own.batch_size // size, 3)  # about as many ids in all
            data = Data(dataclasses.replace(own, batch_size=size, batch_count=batches), torch.device("cuda"))
            bandwidth = copy_bandwidth(data)
            rows = [row for x in optimizers for row in measure(data, x, bandwidth, with_fbgemm, x == optimizers[0])]
            columns = ["our time", "after never_wait()", "times torch", "times FBGEMM"]
            print_table([f"{name}, batch {size:,}", *columns, f"share of a copy's {bandwidth / 1e9:.0f} GB/s"], rows)


if __name__ == "__main__":
    main()
