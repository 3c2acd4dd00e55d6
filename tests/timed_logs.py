"""A generated log with times, users, weights and three labels."""

import contextlib
import itertools

import numpy as np
import pandas as pd
import pytest

import embedrock as er
from embedrock.training.learner import Learner

START = 1_700_000_000


def make_log(rows, seed=0, day=0, bias=0, items=range(40)):
    """A week of rows. A third of them lack the label `share`, which goes against `click`."""
    random = np.random.default_rng(seed)
    user, item, price = random.integers(30, size=rows), random.choice(items, rows), random.lognormal(size=rows)
    taste, appeal = np.sin(user), np.cos(item)

    def draw(logits):
        return (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)

    columns = {"when": np.sort(START + 86_400 * day + random.integers(604_800, size=rows)), "price": price}
    columns |= {"user": np.char.add("u", user.astype(str)), "item": np.char.add("i", item.astype(str))}
    columns |= {"w": random.uniform(0.1, 3, rows), "click": draw(bias + 1.5 * taste + appeal)}
    share = np.where(random.random(rows) < 1 / 3, np.nan, draw(-2 * taste))
    return pd.DataFrame(columns | {"spend": 10 + 5 * appeal + random.normal(size=rows), "share": share})


def train(log, **options):
    small = {} if options.get("model") in ("lr", "fm") else {"layers": [16], "dim": 4}
    return er.train(log, **{"ignore": ["w", "spend", "share"], **small, **options})


@contextlib.contextmanager
def interrupted(after, expected=KeyboardInterrupt, match=None):
    """Press Ctrl-C after so many steps."""
    steps, real = itertools.count(), Learner.step

    def step(*arguments):
        if next(steps) == after:
            raise KeyboardInterrupt
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(expected, match=match):  # noqa: PT012
        patch.setattr(Learner, "step", step)
        yield
