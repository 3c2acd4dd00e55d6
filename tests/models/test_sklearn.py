import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from timed_logs import make_log

import embedrock as er
from embedrock.sklearn import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG = make_log(1500)
X = LOG[["user", "item", "price"]]
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": "copies of a row change the batches, the held-out rows and which "
    "values are rare, while a weight changes only the loss"
}


@parametrize_with_checks([Classifier(model="lr"), Regressor(model="lr")], expected_failed_checks=lambda _: EXCEPTIONS)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_it_is_the_model_that_train_gives():
    y = LOG["click"].map({0: "no", 1: "yes"})
    found = Classifier(dim=4, epochs=2).fit(X.rename_axis("row"), y, sample_weight=LOG["w"]).predict_proba(X)[:, 1]
    model = er.train(LOG[[*X, "click", "w"]], weight="w", dim=4, epochs=2)
    np.testing.assert_array_equal(found, model.predict(X))


def test_it_continues_a_model_of_train(tmp_path):
    er.train(LOG[[*X, "click", "w"]], weight="w", model="lr", out=tmp_path)
    assert Classifier(init_model=tmp_path).fit(X[::-1], LOG["click"][::-1]).score(X, LOG["click"]) > 0.7


def test_pipelines_cross_validation_and_searches():
    columns = make_column_transformer((StandardScaler(), ["price"]), remainder="passthrough")
    pipeline = make_pipeline(columns, Classifier(model="lr"))
    assert cross_val_score(pipeline, X, LOG["click"], cv=2, scoring="roc_auc").min() > 0.7
    search = GridSearchCV(Regressor(layers=[8], epochs=5), {"ignore": [["item"], ["price"]]}, cv=2).fit(X, LOG["spend"])
    assert search.best_params_ == {"ignore": ["price"]}
    assert search.best_score_ > 0.7
