"""How much a step asks of the host."""

import numpy as np
import pytest
from device_tensors import on_device, to_device
from engines import ones
from torch.utils._python_dispatch import TorchDispatchMode

import embedrock as er
from embedrock.backends import get_backend


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.seen.append(op)
        return op(*arguments, **options or {})


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("length", [None, 1, 30])
def test_a_step_of_26_tables_takes_5_launches_and_10_torch_ops_at_most(length, wait, monkeypatch):
    names, adagrad, launches = [f"t{i}" for i in range(26)], er.optimizers.Adagrad(), []
    tables = [er.TableConfig(name, vocabulary_size=9, dim=16, optimizer=adagrad, combiner="mean") for name in names]
    monkeypatch.setattr(get_backend("cuda").gpu, "launch", lambda *arguments: launches.append(arguments))
    engine = er.Embedding({table.name: er.FeatureConfig(table) for table in tables}, device="cuda")
    ids = np.zeros(26 * 8 * (length or 1), np.int64)
    batch = on_device(er.Batch(names, ids, length and np.arange(0, len(ids) + 1, length)))
    gradient = to_device(ones(8, 26 * 16))
    if not wait:
        engine.never_wait()

    for _ in range(2):  # the first makes the plans
        engine.synchronize()
        launches.clear()
        with Ops() as ops:
            engine.lookup(batch)
            engine.apply_gradients(batch, gradient)
    assert len(launches) == 5
    assert len(ops.seen) <= 10, ops.seen
