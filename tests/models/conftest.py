import numpy as np
import pytest
from click_logs import make_rows, write
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """Paths by split."""
    folder = tmp_path_factory.mktemp("log")
    sizes = {"train": 1500, "valid": 400, "test": 400}
    return {
        name: write(folder / f"{name}.csv", make_rows(size, seed)) for seed, (name, size) in enumerate(sizes.items())
    }


@pytest.fixture(scope="session")
def peer_auc():
    """The test AUC of scikit-learn's logistic regression, given the very terms that generate the labels."""

    def terms(rows):
        x = [[int(row["user_id"]) % 2, np.log(float(row["price"] or 20)), "a" in row["tags"]] for row in rows]
        return x, [int(row["label"]) for row in rows]

    model, (x, y) = LogisticRegression().fit(*terms(make_rows(1500))), terms(make_rows(400, seed=2))
    return roc_auc_score(y, model.decision_function(x))
