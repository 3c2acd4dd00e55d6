"""Small tables in which the column `x` decides the label, for the tests of how values are read."""

import warnings

import numpy as np

import embedrock as er

ROWS = 2000
random = np.random.default_rng(0)
PICKS = random.integers(40, size=ROWS)
LABELS = (PICKS % 2 == 1) ^ (random.random(ROWS) < 0.05)
NOISE = random.choice(list("abcdefgh"), ROWS)


def table(values, name="x"):
    """A dict of columns, in which each row has one of 40 `values`."""
    return {"label": LABELS.astype(int), name: [values[pick] for pick in PICKS], "noise": NOISE}


def quietly(function, *arguments, **options):
    """The result of a call, and the warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return function(*arguments, **options), [str(each.message) for each in caught]


def train(data, **options):
    return quietly(er.train, data, **{"model": "lr", "epochs": 3} | options)[0]


def column(model, name="x"):
    return next(each for each in model.results["columns"] if each["name"] == name)


def warned_of(messages, *words):
    return any(all(word in message for word in words) for message in messages)
