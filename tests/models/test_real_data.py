"""The defaults on real click logs, which are not ours to ship. Set EMBEDROCK_DATA to the folder that holds them."""

import os
from pathlib import Path

import pytest

import embedrock as er


@pytest.mark.parametrize(
    ("name", "label", "auc"),
    [("criteo", None, 0.745), ("avazu", None, 0.715), ("frappe", None, 0.989), ("movielens", "liked", 0.808)],
)
def test_the_defaults_reach_a_good_auc(name, label, auc):
    if "EMBEDROCK_DATA" not in os.environ:
        pytest.skip("EMBEDROCK_DATA is not set")
    folder = Path(os.environ["EMBEDROCK_DATA"], name)
    train, valid, test = (list(folder.glob(f"{split}.*")) for split in ("train", "valid", "test"))
    assert er.train(train, valid=valid, test=test, label=label).results["test"]["auc"] >= auc
