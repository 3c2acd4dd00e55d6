"""Ranks for tests as real processes on gloo and loopback, and what they run."""

import datetime
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import MIXED_PLACEMENT, examples, mixed_batch, mixed_features, mixed_gradient, share_of
from torch import nn
from torch.distributed.algorithms.join import Join

import embedrock as er
import embedrock.torch
from embedrock.torch.distributed import GroupExchange

FEATURES = mixed_features(er.optimizers.Adagrad(learning_rate=0.1))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["embedrock.torch", "torch._dynamo", "pytest"])  # seconds of importing, done once


def in_processes(size, program, *arguments, timeout=60):
    """What `program(*arguments)` returns or raises on each rank, or None for a rank that did neither."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shared = folder, size, timeout, program, arguments
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            processes[0].join(120)
            for process in processes[1:]:
                process.join(timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        files = [folder / str(rank) for rank in range(size)]
        return [torch.load(file, weights_only=False) if file.exists() else None for file in files]


def _rank(rank, folder, size, timeout, program, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    er.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=timeout))
    try:
        result = program(*arguments)
    except BaseException as error:
        result = error
    torch.save(result, folder / str(rank))


class Trainer:
    """Sharded tables beside a DistributedDataParallel model, or outside a process group the plain pair."""

    def __init__(self, tables=None):
        torch.manual_seed(0)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        options = {"group": dist.group.WORLD, "placement": MIXED_PLACEMENT} if self.size > 1 else {}
        self.tables = tables or embedrock.torch.Embedding(FEATURES, **options)
        self.top = nn.parallel.DistributedDataParallel(nn.Linear(24, 24)) if self.size > 1 else nn.Linear(24, 24)
        self.sparse, self.dense = self.tables.optimizer(), torch.optim.SGD(self.top.parameters(), 0.1)

    def loss(self, seed, run=None, learned=False):
        """Its mean over the ranks is the loss of the global batch `seed`."""
        run = run or share_of(30, self.rank, self.size)
        batch = examples(mixed_batch(seed, 30), run)
        if learned:
            history = batch["history"]
            self.weights = torch.from_numpy(history.weights).requires_grad_()
            batch["history"] = er.Ragged(history.values, history.offsets, self.weights)
        errors = self.top(self.tables(batch).array) - torch.from_numpy(mixed_gradient(seed, 30)[run])
        return errors.square().sum() * self.size / 30

    def step(self, scaler=None):
        for optimizer in (self.dense, self.sparse):
            scaler.step(optimizer) if scaler else optimizer.step()
            optimizer.zero_grad()

    def state(self):
        tables = {name: self.tables.retrieve(name) for name in self.tables.placement}
        return {"tables": tables, "dense": [parameter.detach() for parameter in self.top.parameters()]}


def whole_run(path):
    """Plain steps, accumulation with clipping, an overflow on one rank, learned weights, and a checkpoint."""
    trainer, scaler = Trainer(), torch.amp.GradScaler("cpu", 4.0)
    for seed in range(2):
        trainer.loss(seed).backward()
        trainer.step()

    for seed in (2, 3):
        trainer.loss(seed).backward()
    norm = nn.utils.clip_grad_norm_([*trainer.tables.parameters(), *trainer.top.parameters()], 0.5)
    trainer.step()

    for factor in (float("inf") if trainer.rank == 0 else 1, 1):
        scaler.scale(trainer.loss(4) * factor).backward()
        trainer.step(scaler)
        scaler.update()

    trainer.loss(5, learned=True).backward()
    trainer.step()
    trainer.tables.save(path)
    return trainer.state() | {"norm": norm, "weights": trainer.weights.grad / trainer.size}


def from_checkpoints(path, whole_state):
    restored = embedrock.torch.Embedding.restore(path, group=dist.group.WORLD)
    reloaded, from_whole = (embedrock.torch.Embedding(FEATURES, seed=1, group=dist.group.WORLD) for _ in range(2))
    reloaded.load_state_dict(restored.state_dict())
    from_whole.load_state_dict(whole_state)
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, restored.state_dict())
    with pytest.raises(er.InvalidArgumentError, match="this process holds rows"):
        reloaded.load_state_dict(states[dist.get_rank() - 1])
    return [Trainer(tables).state() for tables in (restored, reloaded, from_whole)]


def uneven_data(batches):
    """`batches` has the seeds of each rank. Alone, it is the same run with an empty batch where a rank has none."""
    trainer, everything = Trainer(), slice(0, 30)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.sparse, 0.5)
    if trainer.size == 1:
        for step in range(max(map(len, batches))):
            sum(trainer.loss(seeds[step], everything) for seeds in batches if step < len(seeds)).backward()
            trainer.step()
            scheduler.step()
        return trainer.state()
    with Join([trainer.tables, trainer.top, trainer.sparse]):
        for seed in batches[trainer.rank]:
            trainer.loss(seed, everything).backward()
            trainer.step()
            scheduler.step()
    return trainer.state()


def on_gpus():
    """In Triton's interpreter the tensors of the GPU are on the host, and gloo carries them."""
    trainer, sent, start = Trainer(), [], GroupExchange.start
    trainer.tables._move("cuda")
    GroupExchange.start = lambda self, vectors, received: sent.append(vectors[0]) or start(self, vectors, received)
    for seed in (0, 1):
        trainer.loss(seed, learned=seed == 1).backward()
    nn.utils.clip_grad_norm_([*trainer.tables.parameters(), *trainer.top.parameters()], 0.5)
    trainer.step()
    GroupExchange.start = start
    return trainer.state() | {"floats": {type(vector).__name__ for vector in sent if vector.dtype == "float32"}}


def bad_id():
    trainer = Trainer()
    with pytest.raises(er.InvalidArgumentError, match="'target' has id 101"):
        trainer.tables({"target": torch.tensor([100 + trainer.rank])})
    trainer.loss(0).backward()
    trainer.step()
    return trainer.state()


def bad_rate():
    trainer = Trainer()
    group = trainer.sparse.param_groups[0]
    rate = group["lr"]
    trainer.loss(0).backward()
    for bad in (float("nan"), torch.ones(2)):
        group["lr"] = bad if trainer.rank == 0 else rate
        with pytest.raises(er.InvalidArgumentError, match="The lr of table"):
            trainer.sparse.step()
    group["lr"] = rate
    trainer.step()
    return trainer.state()


def replaced_gradient():
    trainer = Trainer()
    trainer.loss(0).backward()
    handle, recorded = trainer.tables.handle, trainer.tables.handle.grad
    handle.grad = torch.zeros_like(handle) if trainer.rank == 0 else recorded
    with pytest.raises(er.InvalidArgumentError, match="was replaced"):
        trainer.sparse.step()
    handle.grad = recorded
    trainer.step()
    return trainer.state()


def lose_rank_1(how):
    tables = Trainer().tables
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), getattr(signal, how))
    tables({"target": torch.tensor([100])})


def misuses():
    """Each would lose training or hang, on all ranks alike. The run goes on after them."""
    trainer, unsharded = Trainer(), embedrock.torch.Embedding(FEATURES)
    batch = {"target": torch.tensor([1])}
    with pytest.warns(UserWarning, match="drift apart"):
        unsharded(batch)
    with pytest.raises(er.InvalidArgumentError, match="drift apart"):
        nn.parallel.DistributedDataParallel(unsharded)(batch)
    with pytest.raises(er.InvalidArgumentError, match="drift apart"):
        nn.parallel.DistributedDataParallel(torch.compile(unsharded, backend="eager"))(batch)
    with pytest.warns(UserWarning, match="only this rank's rows"):
        state = trainer.tables.state_dict()
    with tempfile.TemporaryDirectory() as folder, pytest.raises(dcp.CheckpointException, match=r"save\(path\)"):
        dcp.save(state, checkpoint_id=folder)
    with tempfile.TemporaryDirectory() as folder, pytest.raises(dcp.CheckpointException, match=r"save\(path\)"):
        dcp.async_save(state, checkpoint_id=folder).result()
    if not torch.cuda.is_available():
        with pytest.raises(er.InvalidArgumentError, match="'cuda:gloo', send neither"):
            embedrock.torch.Embedding(FEATURES, group=dist.new_group(backend="cuda:gloo"))

    joinables = [trainer.tables, trainer.top, trainer.sparse]
    for extra in (lambda: trainer.loss(1), lambda: nn.utils.clip_grad_norm_(trainer.tables.parameters(), 1)):
        with Join(joinables):
            trainer.loss(1).backward()
            with pytest.raises(er.InvalidArgumentError, match="one forward"):
                extra()
    trainer.top.zero_grad()
    trainer.tables.zero_grad()
    with Join(joinables, throw_on_early_termination=True):
        for _ in range(2):
            (trainer.loss(0) / 2).backward()
        trainer.step()
    return trainer.state()
