"""The torch module on the device trains as it does on the CPU."""

import pytest
import torch
from torch_modules import Model, bags, batch_of, ids, tables_of

import embedrock as er
from embedrock.backends import get_backend


def moved(module, tables, target):
    """The interpreter has no CUDA tensors for `.to` to make, so there only the engine moves."""
    if torch.cuda.is_available():
        return module.to(target)
    tables._move(target)
    return module


def test_a_model_trains_there_and_comes_back():
    stayed, travelled = Model(), Model()
    for model, targets in ((stayed, []), (travelled, ["cuda", "cpu"])):
        sparse = model.tables.optimizer()
        for seed, target in enumerate(targets or [None, None]):
            if target:
                moved(model, model.tables, target)
                assert model.tables._driver.local.device == target
            batch = {name: x.to(model.top.weight.device) for name, x in batch_of(seed).items()}
            loss = model(batch) + model.tables(batch)["u"].sum()
            batch["t"].zero_()  # the update must use the forward's ids
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            sparse.step()
            model.zero_grad()
    torch.testing.assert_close(travelled.state_dict(), stayed.state_dict())


def test_weights_get_their_gradients():
    tables = tables_of()
    moved(tables, tables, "cuda").optimizer()
    weights = torch.ones(2, requires_grad=True, device=get_backend("cuda").torch_device)
    tables({"t": bags([1, 2], weights=weights)})["t"].sum().backward()
    assert weights.grad.tolist() == [8, 12]


def test_tables_do_not_move_away_from_a_recorded_gradient():
    tables = tables_of()
    tables.optimizer()
    tables(ids(1)).array.sum().backward()
    with pytest.raises(er.InvalidArgumentError, match="between backward"):
        moved(tables, tables, "cuda")
