import math
from dataclasses import dataclass

import numpy as np
import pytest
from engines import counting_rows, engine_of, ones

import embedrock as er
from embedrock import risc
from embedrock.optimizers import Optimizer, Slot


@dataclass(frozen=True, kw_only=True)
class SignMomentum(Optimizer):
    beta: float = 0.9

    def slots(self):
        return {"momenta": Slot(fill=0.0)}

    def update(self, row, gradient, step):
        momenta = self.beta * row.momenta + gradient
        return row.replace(parameters=row.parameters - step.learning_rate * risc.sign(momenta), momenta=momenta)


def test_a_rule_gets_the_shared_options(device):
    engine = engine_of(
        optimizer=SignMomentum(learning_rate=1, beta=np.float64(0.5), clipvalue=2, clip_weight_min=0.5), device=device
    )
    for gradient in (8, -0.5):
        engine.apply_gradients({"x": [1, 4]}, gradient * ones(2, 4))
    state = engine.retrieve("t")
    assert state["momenta"][:, 0].tolist() == [0, 0.5, 0, 0, 0.5, 0, 0, 0]
    assert state["parameters"][:, 0].tolist() == [1, 0.5, 3, 4, 3, 6, 7, 8]


def optimizer_with(rule, **slots):
    return type("Mine", (Optimizer,), {"slots": lambda self: slots, "update": lambda self, *args: rule(*args)})()


@pytest.mark.parametrize("dim", [1, 6, 64, 333])
def test_a_rule_may_reduce_the_row_more_than_once(dim, device):
    per_column = np.linspace(1, 2, dim, dtype=np.float32)

    def rule(row, gradient, step):
        centered = gradient - gradient.mean()
        peak = risc.maximum(row.peak, abs(centered).max(keepdims=True))
        moved = row.parameters - per_column * risc.tanh(centered / (peak + 1)) + row.parameters.min() / step.count
        return row.replace(parameters=moved, peak=peak, previous=row.parameters, cleared=0)

    slots = {"peak": Slot(width=1), "previous": Slot(), "cleared": Slot(fill=1), "kept": Slot(fill=7)}
    engine = engine_of(counting_rows(dim=dim), optimizer=optimizer_with(rule, **slots), device=device)
    gradient = np.random.default_rng(0).standard_normal(dim, np.float32)
    engine.apply_gradients({"x": [2]}, gradient[None])

    centered = gradient - gradient.mean()
    peak = abs(centered).max()
    expected = {
        "parameters": 6 - per_column * np.tanh(centered / (peak + 1)),
        "peak": peak,
        "previous": 3,
        "cleared": 0,
        "kept": 7,
    }
    for name, array in engine.retrieve("t").items():
        np.testing.assert_allclose(array[2], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (lambda row, g, step: row if g > 0 else row.replace(parameters=g), "er.risc.where"),
        (lambda row, g, step: row.replace(parameters=np.sqrt(g)), "er.risc, not NumPy"),
        (lambda row, g, step: row.replace(parameters=g * math.sqrt(step.count)), "er.risc"),
        (lambda row, g, step: row.replace(parameters=row.velocity), r"no slot 'velocity'.*slots\(\)"),
        (lambda row, g, step: row.replace(velocity=g), r"no slot 'velocity'.*slots\(\)"),
        (lambda row, g, step: row.replace(parameters=g.sum()), r"shape \[\], but must have shape \[4\]"),
        (lambda row, g, step: row.replace(single=g), r"must have shape \[1\].*er.risc.mean"),
        (lambda row, g, step: row.replace(parameters=g * ones(3)), "do not broadcast"),
        (lambda row, g, step: row.replace(parameters=(g * ones(2, 4)).sum(0)), "each is a row"),
        (lambda row, g, step: row.replace(parameters=risc.sort(g)), "cannot run inside a row update"),
        (lambda row, g, step: row.replace(parameters=g.astype("complex64").astype("float32")), "complex"),
        (lambda row, g, step: row.parameters - g, r"Return row.replace"),
        (lambda row, g, step: setattr(row, "parameters", g), r"return row.replace"),
    ],
)
def test_a_rule_that_cannot_be_traced_says_how_to_mend_it(rule, advice):
    with pytest.raises(er.InvalidArgumentError, match=f"Mine.update.*{advice}"):
        engine_of(optimizer=optimizer_with(rule, single=Slot(width=1)))


@pytest.mark.parametrize(
    "slots", [lambda: {"parameters": Slot()}, lambda: {"a b": Slot()}, lambda: {"m": 0.0}, lambda: {"m": Slot(width=2)}]
)
def test_unusable_slots_are_refused(slots):
    with pytest.raises(er.InvalidArgumentError, match="slot"):
        engine_of(optimizer=optimizer_with(lambda row, *_: row, **slots()))


def test_an_optimizer_without_a_rule_is_refused():
    with pytest.raises(er.InvalidArgumentError, match="define update"):
        engine_of(optimizer=Optimizer())


def test_slots_that_cannot_be_called_are_refused():
    with pytest.raises(er.InvalidArgumentError, match="must be a method"):
        engine_of(optimizer=type("Mine", (Optimizer,), {"slots": {"m": Slot()}})())


def test_a_rate_is_honoured_even_if_the_base_class_never_checked_it():
    unchecked = type("Mine", (er.optimizers.SGD,), {"__post_init__": lambda self: None})
    engine = engine_of(optimizer=unchecked(learning_rate=np.float32(0.5)))
    engine.apply_gradients({"x": [0]}, ones(1, 4))
    assert engine.retrieve("t")["parameters"][0, 0] == 0.5
