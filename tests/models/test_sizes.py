"""A model that is too large is refused from the sum of its layers."""

import pytest

import embedrock as er
from embedrock import machine


@pytest.fixture(autouse=True)
def _with_a_gigabyte(monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [5000] * 4}, "layers=.* 75,080,000 weights"),  # each would fit
        ({"layers": [1] * 1001}, "layers=.* has 1,001"),
        ({"model": "dcnv2", "cross_layers": 10**6}, "cross_layers=.* has 1,000,002"),
    ],
)
def test_it_is_refused_before_a_file_is_read(options, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.train("absent.csv", **options)


def test_every_column_counts(log):
    with pytest.raises(er.InvalidArgumentError, match=r"cross_layers=.*bytes"):
        er.train(log["train"], model="dcnv2", dim=1000, cross_layers=10)


def test_layers_that_the_model_lacks_do_not_count(log):
    with pytest.warns(UserWarning, match="no effect"):
        er.train(log["train"], model="lr", epochs=1, cross_layers=10**6, layers=[10**9] * 2)
