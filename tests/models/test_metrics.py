import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from embedrock.models import metrics
from embedrock.models.tasks import Binary, Regression

tied = st.sampled_from([0.0, 0.25, 0.5, 1.0])


@given(st.lists(st.tuples(st.booleans(), tied | st.floats(0, 1)), max_size=60), tied, tied)
def test_metrics_agree_with_scikit_learn_ties_included(pairs, first, second):
    labels, predictions = map(np.array, zip((False, first), (True, second), *pairs, strict=True))
    ours = Binary().measure(metrics.Scored(labels.astype(np.float32), predictions))
    assert ours["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(labels, predictions), abs=1e-12)
    assert ours["logloss"] == pytest.approx(sklearn.metrics.log_loss(labels, predictions), abs=1e-12)
    theirs = sklearn.metrics.root_mean_squared_error(labels, predictions)
    assert metrics.rmse(metrics.Scored(labels.astype(np.float32), predictions)) == pytest.approx(theirs, abs=1e-12)


@given(
    st.lists(
        st.tuples(st.integers(0, 3), tied, st.sampled_from([0.5, 1, 3]), st.sampled_from([0, 1, 2, np.nan])),
        max_size=90,
    )
)
def test_metrics_within_groups_agree_with_scikit_learn(rows):
    gains, predictions, weights, groups = np.array([(0, 0.5, 1, 0), (3, 0.5, 2, 0), *rows]).T
    for labels, task in (gains, Regression()), ((gains > 1) * 1.0, Binary()):
        ours = task.measure(metrics.Scored(labels, predictions, weights, groups))
        own = [
            (labels[x], predictions[x], weights[x]) for x in (groups == g for g in range(3)) if len({*labels[x]}) > 1
        ]
        ndcgs = [sklearn.metrics.ndcg_score([y], [p], k=10) for y, p, _ in own]
        assert ours["ndcg"] == pytest.approx(np.average(ndcgs, weights=[w.mean() for *_, w in own]))
    aucs = [sklearn.metrics.roc_auc_score(y, p, sample_weight=w) for y, p, w in own]
    assert ours["gauc"] == pytest.approx(np.average(aucs, weights=[w.sum() for *_, w in own]))


@pytest.mark.parametrize("groups", [[0, 1], [np.nan] * 2])
def test_they_are_undefined_if_no_group_has_both_classes(groups):
    found = Binary().measure(metrics.Scored(np.array([0.0, 1]), np.array([0.2, 0.7]), None, np.array(groups, float)))
    assert (found["gauc"], found["ndcg"]) == (None, None)


def test_with_one_class_auc_is_undefined_and_the_loss_decides():
    worse, better = (Binary().measure(metrics.Scored(np.ones(3), np.full(3, chance))) for chance in (0.2, 0.9))
    assert worse["auc"] is None
    assert Binary().merits(better) > Binary().merits(worse)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-1, 0.3), (2, 8)])
def test_calibration_finds_the_map_that_generated_the_labels(offset, scale):
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, 200_000)
    labels = (random.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(np.float32)
    fitted = Binary().calibrated(metrics.Scored(labels, (logits - offset) / scale))
    assert (fitted.offset, fitted.scale) == pytest.approx((offset, scale), rel=0.03, abs=0.03)


def test_calibration_never_reverses_the_order():
    assert Binary().calibrated(metrics.Scored(np.arange(100) % 2, np.arange(100) % 2 * -5.0)).scale > 0
