"""The examples run, and learn."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def lines(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, torch's threads wait for each other at every small op
    yield lines
    torch.set_num_threads(threads)


def test_the_dlrm_lowers_its_loss(run):
    first, *_, last = (float(line.split()[-1]) for line in run("dlrm.py", "--steps", 100))
    assert last < first - 0.05


def test_two_towers_beat_the_most_popular_films(run, tmp_path):
    """Each user likes films of one of ten genres, which popularity cannot know."""
    users, choices = np.repeat(np.arange(300), 12), np.random.default_rng(0).integers(30, size=3600)
    rows = "".join(f"{user},{user % 10 * 30 + choice},4.5\n" for user, choice in zip(users, choices, strict=True))
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating\n" + rows)
    popular, _, corrected = (float(line.split()[0]) for line in run("two_tower.py", tmp_path / "ratings.csv")[1:])
    assert corrected > 3 * popular
