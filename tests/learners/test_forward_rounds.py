"""The quick ways to score a forward round, and to score by the order of the rows."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from dimpipe import WrapperSelector
from dimpipe.learners.scoring.ranking import average_precision, roc_auc
from dimpipe.selection.filter.binning_loops import count_bins


def assert_tried_as_scikit_learn(fitted, model, x, y, every=1):
    subsets = np.split(fitted.tried_features_, np.cumsum(fitted.tried_sizes_)[:-1])[::every]
    options = {"cv": KFold(3), "scoring": fitted.scoring_}
    expected = [cross_val_score(model, x[:, one], y, **options).mean() for one in subsets]
    assert_allclose(fitted.tried_scores_[::every], expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("rows", [90, 900], ids=["wide", "tall"])
@pytest.mark.parametrize("alpha", [0, 30])
def test_a_round_over_many_columns_scores_as_scikit_learn(layout, rows, alpha):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 140)) * (random.random((rows, 140)) < 0.4)
    y = x[:, [3, 50, 139]] @ [2, -1, 1.5] + random.normal(size=rows)
    x[:, 0], x[:, 23], x[:, 46] = 7, x[:, 23] + 1e4, np.arange(rows) >= rows - 5
    learner = {"ridge": {"alpha": alpha, "standardize": False}}
    fitted = WrapperSelector(learner, n_features=4, cv=KFold(3), include=[9]).fit(layout(x), y)
    assert fitted.get_support(indices=True).tolist() == [3, 9, 50, 139]
    assert_tried_as_scikit_learn(fitted, Ridge(alpha) if alpha else LinearRegression(), x, y, 22)


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision"])
@pytest.mark.parametrize(
    ("learner", "model"),
    [
        ("lda", LinearDiscriminantAnalysis()),
        ("qda", QuadraticDiscriminantAnalysis()),
        ({"ridge": {"standardize": False}}, RidgeClassifier()),
        ("knn", KNeighborsClassifier()),
    ],
    ids=["lda", "qda", "ridge", "knn"],
)
def test_scores_by_order_are_scikit_learns(scoring, learner, model):
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 3))
    y = np.where(x[:, 0] + random.normal(size=150) > 0.8, 1, 2)
    fitted = WrapperSelector(learner, n_features=2, cv=KFold(3), scoring=scoring).fit(x, y)
    assert_tried_as_scikit_learn(fitted, model, x, y)


@given(st.integers(0, 99), st.sampled_from([0, 1, 9]), st.booleans())
def test_ties_and_weights_count_as_in_scikit_learn(seed, digits, weighted):
    random = np.random.default_rng(seed)
    true = np.append([0, 1], random.random(60) < 0.3).astype(int)
    values = (random.normal(size=62) + true / 2).round(digits)
    weights = random.random(62) if weighted else None
    area = roc_auc_score(true, values, sample_weight=weights)
    precision = average_precision_score(true, values, sample_weight=weights)
    assert roc_auc(values[None, None], true, weights) == pytest.approx([area])
    assert average_precision(values[None, None], true, 1, weights) == pytest.approx([precision])


def test_many_rows_of_many_columns_are_counted_as_numpy_does():
    random = np.random.default_rng(0)
    bins, labels = random.integers(0, 10, (1501, 130), np.uint8), random.integers(0, 2, 1501)
    bins[:, 0] = 9
    counts, expected = np.zeros((2, 3, 130, 10), np.int64)
    count_bins(bins, labels, counts)
    np.add.at(expected, (labels[:, None], np.arange(130), bins), 1)
    assert (counts == expected).all()
