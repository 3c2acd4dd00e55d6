"""The averaged recipe, and the flags that select the classic one."""

import numpy as np
import pytest

import embedrock as er
from embedrock.embedding.engine import engine_of
from embedrock.models.settings import Settings
from embedrock.optimizers.averaged import AveragedAdam
from embedrock.report.text import show_settings
from embedrock.training.learner import Learner
from embedrock.training.recipe import Recipe

SMALL = {"dim": 4, "layers": [8], "epochs": 2}


def parity(rows, values, noise=1):
    """No column says anything about the label on its own."""
    ids = np.random.default_rng(0).integers(values, size=(2 + noise, rows))
    return {"label": (ids[0] + ids[1]) % 2} | {f"c{i}": np.char.add("v", x.astype(str)) for i, x in enumerate(ids)}


@pytest.mark.parametrize(
    ("rows", "values", "options"),
    [
        (3000, 10, {}),
        (400, 10, {"model": "fm"}),
        (1500, 40, {"model": "fm"}),
        (1500, 40, {}),
        (3000, 10, {"label_counts": False}),
        (20_000, 200, {}),
    ],
)
def test_a_label_that_depends_only_on_an_interaction_is_learned(rows, values, options):
    results = er.train(parity(rows, values), **options).results
    assert results["valid"]["auc"] > 0.99
    assert results["warnings"] == []


def test_an_interaction_is_found_among_many_columns():
    assert er.train(parity(10_000, 50, noise=50), epochs=1).results["valid"]["auc"] > 0.95


@pytest.mark.parametrize("span", [2, 7, 100])
def test_the_lazy_average_is_that_of_every_step(span, device):
    optimizer = AveragedAdam(learning_rate=0.1, prior_factor=0.01, epsilon=0.03, span=span, warm_up=5)
    table = er.TableConfig("t", vocabulary_size=12, dim=3, optimizer=optimizer)
    engine, random = er.Embedding({"x": er.FeatureConfig(table)}, device=device), np.random.default_rng(0)
    average = 0
    for step in range(1, 31):
        engine.apply_gradients({"x": random.integers(11, size=2)}, random.standard_normal((2, 3), np.float32))
        weights = engine.retrieve("t")["parameters"]
        average += 2 / (min(step, span) + 1) * (weights - average)
    for sign, expected in (1, average), (-1, weights):
        engine_of(engine).state.change("shift", sign)
        np.testing.assert_allclose(engine.retrieve("t")["parameters"], expected, atol=1e-5)


def test_the_dense_layers_that_are_kept_are_the_average_of_every_step(log, monkeypatch):
    kernels = []

    def step(learner, *arguments, real=Learner.step):
        loss = real(learner, *arguments)
        kernels.append(learner.parts.dense.groups["parameters"]["mlp0/kernel"].copy())
        return loss

    monkeypatch.setattr(Learner, "step", step)
    model = er.train(log["train"], **SMALL | {"epochs": 1})
    expected = np.average(kernels, axis=0, weights=np.arange(1, len(kernels) + 1))
    np.testing.assert_allclose(model._parts.dense.groups["parameters"]["mlp0/kernel"], expected, atol=1e-6)


@pytest.mark.parametrize("given", [{"l2": 0.015}, {"optimizer": "Adam"}, {"table_rate": 0.002}, {"linear_rate": 0.4}])
def test_each_released_flag_selects_the_whole_classic_recipe(log, given):
    results, classic = (er.train(log["train"], **SMALL, **x).results for x in (given, {"recipe": "classic"}))
    assert results["settings"] == classic["settings"]
    assert results["history"] == classic["history"]


@pytest.mark.parametrize("options", [{}, {"label_counts": False}, {"l2": 0}])
def test_the_settings_of_a_model_train_it_again(log, options):
    results = er.train(log["train"], **SMALL, **options).results
    settings = {name: value for name, value in results["settings"].items() if name != "cross_layers"}
    assert er.train(log["train"], **settings).results["history"] == results["history"]
    assert ("--no-label-counts" in show_settings(results["settings"])) == ("label_counts" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "averaged", "label_counts": True, "l2": 0}, "recipe= has no effect beside l2="),
        ({"recipe": "averaged", "model": "lr"}, "recipe= has no effect beside model='lr'"),
        ({"label_counts": True, "optimizer": "SGD"}, "label_counts= has no effect on the classic"),
    ],
)
def test_a_released_flag_overrules_the_settings_of_an_averaged_model(log, options, message):
    with pytest.warns(UserWarning, match=message):
        settings = er.train(log["train"], epochs=1, **options).results["settings"]
    assert (settings["recipe"], settings["label_counts"]) == ("classic", False)


def test_a_large_file_gets_fewer_epochs():

    epochs = [Recipe.of(Settings(), rows, 10).settings.epochs for rows in (10, 10**5, 10**6, 10**7, 10**8)]
    assert epochs == [15, 15, 3, 1, 1]
