"""Each model's compiled step, against the same model written in torch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.dense import DenseVariables
from embedrock.models.functions import Pace
from embedrock.models.layers import Network
from embedrock.models.layout import Signature
from embedrock.models.settings import Settings
from embedrock.models.tasks import from_stored

FEATURES, DIM, BATCH = 3, 4, 9


def torch_logits(model, p, statistics, activations, training):
    def linear(name, x):
        return x @ p[f"{name}/kernel"] + p[f"{name}/bias"]

    def mlp(x, side=""):
        for i in range(2):
            moments = statistics[f"{side}norm{i}/mean"], statistics[f"{side}norm{i}/variance"]
            x = linear(f"{side}mlp{i}", x)
            x = functional.batch_norm(
                x, *moments, p[f"{side}norm{i}/scale"], p[f"{side}norm{i}/shift"], training
            ).relu()
        return x

    def dots(vectors):
        return torch.stack([(a * b).sum(1) for i, a in enumerate(vectors) for b in vectors[:i]], 1)

    flat, weights = activations[:, : FEATURES * DIM], activations[:, -FEATURES:]
    if model == "dlrm":
        dense = linear("bottom", flat).relu()
        return linear("head", mlp(torch.cat([dense, dots([dense, *flat.split(DIM, 1)])], 1)))[:, 0]
    if model == "finalmlp":
        gates = {x: 2 * linear(f"{x}gate", linear(f"{x}context", flat).relu()).sigmoid() for x in ("left/", "right/")}
        left, right = (mlp(gate * flat, side) for side, gate in gates.items())
        bilinear = functional.bilinear(left, right, p["fusion/kernel"][None])
        return (linear("head", left) + bilinear)[:, 0] + right @ p["fusion/bias"]
    if model == "dcnv2":
        x = flat
        for i in range(3):
            x = flat * linear(f"cross{i}", x) + x
        return linear("head", torch.cat([x, mlp(flat)], 1))[:, 0]
    pairs = 0 if model == "lr" else dots(flat.split(DIM, 1)).sum(1)
    return weights.sum(1) + pairs + (linear("head", mlp(flat))[:, 0] if model == "deepfm" else 0)


PLAIN = [name for name, each in ARCHITECTURES.items() if not each.is_ordered]


@pytest.mark.parametrize(("model", "task"), [*itertools.product(PLAIN, ["binary"]), ("deepfm", "regression")])
def test_a_step_and_a_prediction_match_torch(model, task):
    dense = DenseVariables(
        Settings(model=model, dim=DIM, layers=(6, 5), batch_norm=True), from_stored(task), [Signature(FEATURES)], "cpu"
    )
    width = FEATURES * sum(ARCHITECTURES[model].lookups(DIM).values())
    random = np.random.default_rng(0)
    activations, targets = random.normal(size=(BATCH, width)).astype(np.float32), np.arange(BATCH, dtype=np.float32) % 2

    def copy(group):
        return {name: torch.tensor(array) for name, array in dense.groups[group].items()}

    parameters = {name: tensor.requires_grad_() for name, tensor in copy("parameters").items()}
    statistics, inputs = copy("statistics"), torch.tensor(activations, requires_grad=True)
    logits = torch_logits(model, parameters, statistics, inputs, training=True) + parameters["bias"]
    if task == "binary":
        expected = functional.binary_cross_entropy_with_logits(logits, torch.tensor(targets), reduction="sum")
    else:
        expected = functional.mse_loss(logits, torch.tensor(targets), reduction="sum") / 2
    expected.backward()
    torch.optim.Adam(parameters.values(), lr=0.01).step()

    loss, (gradient,) = dense.step([activations], [[]], [targets], Pace(np.int64(1), np.float32(0.01), np.float32(0)))
    close = {"rtol": 1e-4, "atol": 1e-4}  # float32 sums in another order
    np.testing.assert_allclose(loss, expected.item(), **close)
    np.testing.assert_allclose(gradient, inputs.grad, **close)
    for name, tensor in parameters.items():
        telling = (tensor.grad.abs() > 1e-3).numpy()  # Adam's first step is the sign, even of rounding noise
        np.testing.assert_allclose(dense.groups["parameters"][name][telling], tensor.detach()[telling], **close)
    for name in (name for name in statistics if name.endswith("mean")):
        np.testing.assert_allclose(dense.groups["statistics"][name], statistics[name], **close)

    parameters = copy("parameters")
    logits = torch_logits(model, parameters, copy("statistics"), inputs.detach(), training=False) + parameters["bias"]
    np.testing.assert_allclose(dense.outputs(activations, []), logits, **close)


def test_dropout_keeps_the_mean_changes_each_step_and_is_off_in_prediction():
    def hidden(key):
        parameters = {"mlp0/kernel": np.ones((1, 100), np.float32)}
        return Network(Settings(layers=(100,), dropout=0.25), parameters, {}, key).mlp(np.ones((400, 1), np.float32))

    first, second = hidden(np.int64(1)), hidden(np.int64(2))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.015)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    assert (hidden(None) == 1).all()
