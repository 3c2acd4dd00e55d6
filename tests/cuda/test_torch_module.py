"""The torch module on the device trains as it does on the CPU."""

import numpy as np
import pytest
import torch
from device_tensors import move, on_device, to_device
from engines import ragged
from torch_models import Shop, Twins
from torch_modules import Model, batch_of, ids, jagged, tables_of

import embedrock as er
import embedrock.torch
from embedrock.torch import borrowed


def test_a_model_trains_there_and_comes_back():
    stayed, travelled = Model(), Model()
    for model, targets in ((stayed, []), (travelled, ["cuda", "cpu"])):
        sparse = model.tables.optimizer()
        for seed, target in enumerate(targets or [None, None]):
            if target:
                move(model, target)
                assert model.tables._steps.recorder.engine.state.device == target
            batch = {name: x.to(model.top.weight.device) for name, x in batch_of(seed).items()}
            loss = model(batch) + model.tables(batch)["u"].sum()
            batch["t"].zero_()  # the update must use the forward's ids
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            sparse.step()
            model.zero_grad()
    torch.testing.assert_close(travelled.state_dict(), stayed.state_dict())


@pytest.mark.slow
@pytest.mark.usefixtures("any_tiles")
def test_the_gradients_norms_are_those_on_the_cpu():
    """With a hot id, a row of two tiles, a rule that visits every row, and a frozen table."""
    kinds = {"wide": (130, er.optimizers.SGD()), "all": (3, er.optimizers.Adam(lazy_adam=False)), "frozen": (2, None)}
    configs = [er.TableConfig(name, vocabulary_size=9, dim=dim, optimizer=rule) for name, (dim, rule) in kinds.items()]
    batch = {"wide": ragged([1] * 300 + [2], [2, 8]), "all": ragged([0, 4], [4], weights=[1, 2, 3]), "frozen": [0, 1]}
    norms = []
    for target in ("cpu", "cuda"):
        tables = move(embedrock.torch.Embedding({config.name: er.FeatureConfig(config) for config in configs}), target)
        tables.optimizer()
        tables(batch).array.add(1).square().sum().backward()
        tables.handle.grad /= 4
        norms.append([tables.handle.grad.norm(order).item() for order in (2, 1.5, torch.inf)])
    np.testing.assert_allclose(*norms, rtol=1e-5)  # float32 sums in another order


def test_loss_scaling_is_undone_and_an_overflow_skips_the_step():
    tables = move(tables_of(), "cuda")
    sparse, scaler = tables.optimizer(), torch.amp.GradScaler(tables.handle.device.type, 8.0)
    for factor in (torch.inf, 1):
        scaler.scale(tables(ids(1)).array.sum() * factor).backward()
        scaler.step(sparse)
        scaler.update()
        sparse.zero_grad()
    assert tables.retrieve("t")["parameters"][:3, 0].tolist() == [1, 1, 3]


@pytest.mark.parametrize("offsets", [[0, 2], None])
def test_weights_get_their_gradients(offsets):
    tables = move(tables_of(), "cuda")
    tables.optimizer()
    weights = to_device(np.float32([1, 1])).requires_grad_()
    tables(er.Batch(["t"], to_device([1, 2]), offsets, weights))["t"].sum().backward()
    assert weights.grad.tolist() == [8, 12]


@pytest.mark.parametrize("offsets", [[0, 1, 2, 2], [1, 1, 2, 3], [0, -2, -1, 3]])
def test_bad_offsets_are_found_before_another_modules_keys_are_cut_out(offsets):
    batch = jagged(on_device(er.Ragged(np.array([1, 2, 3]), np.array(offsets))), keys=["a", "t", "b"])
    with pytest.raises(er.InvalidArgumentError, match="The Batch: offsets must"):
        move(tables_of(), "cuda")(batch)


def test_tables_do_not_move_away_from_a_recorded_gradient():
    tables = tables_of()
    tables.optimizer()
    tables(ids(1)).array.sum().backward()
    with pytest.raises(er.InvalidArgumentError, match="between backward"):
        move(tables, "cuda")


def test_a_converted_model_trains_there(monkeypatch):
    place = to_device([0]).device
    monkeypatch.setattr(borrowed, "_device_of", lambda weight: "cuda")  # the interpreter's tensors are on the host
    twins = Twins(Shop(sparse=False).to(place), "Adagrad")
    assert twins.ours.users.fused_tables.recorder.engine.state.device == "cuda"
    twins.step([x.to(place) for x in Shop.batch(0)])
