"""Filters score a column on the rows that have it, or count its gaps as a bin."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import chi2, f_classif, f_regression

import dimpipe
from dimpipe.errors import DataError
from dimpipe.selection.filter.step import FILTERS

RANDOM = np.random.default_rng(0)
CLASSES = RANDOM.integers(0, 3, 240)
NUMBERS = 5 + CLASSES + RANDOM.normal(size=240)
X = RANDOM.poisson(1 + np.outer(CLASSES, [0, 1, 0.3, 2, 0.5])).astype(float)
X[RANDOM.random(X.shape) < [0.3, 0.5, 0, 0.1, 0.2]] = np.nan
X[CLASSES == 2, 4] = np.nan
WEIGHTS = {"none": None, "whole": RANDOM.integers(1, 4, 240), "fractional": RANDOM.gamma(2, 1, 240)}


def fitted(criterion, x, y, weights=None, n_features=1):
    selector = dimpipe.FilterSelector(criterion, n_features=n_features)
    return selector.fit(x, y, sample_weight=weights)


def own_rows():
    return [(at, ~np.isnan(X[:, at])) for at in range(X.shape[1])]


@pytest.mark.parametrize(
    ("criterion", "y", "oracle"),
    [
        ("f_test", CLASSES, lambda x, y: f_classif(x, y)[0][0]),
        ("f_test", NUMBERS, lambda x, y: f_regression(x, y)[0][0]),
        ("chi2", CLASSES, lambda x, y: chi2(x, y)[0][0]),
        ("correlation", NUMBERS, lambda x, y: abs(np.corrcoef(x.T, y)[0, 1])),
        ("cosine", NUMBERS, lambda x, y: y @ x[:, 0] / np.linalg.norm(x) / np.linalg.norm(y)),
        ("variance", None, lambda x, y: x.var(ddof=1)),
    ],
)
def test_a_score_is_that_of_the_rows_with_a_value(criterion, y, oracle, small_blocks):
    expected = [oracle(X[rows, at, None], y if y is None else y[rows]) for at, rows in own_rows()]
    for x in (X, scipy.sparse.csr_array(X)):
        assert_allclose(fitted(criterion, x, y).scores_, expected, rtol=1e-9)


@pytest.mark.parametrize("y", [CLASSES, NUMBERS], ids=["classes", "numbers"])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=list(WEIGHTS))
def test_tests_and_markers_are_those_of_the_column_alone_on_its_rows(y, weights):
    whole, cosines = (fitted(name, X, y, weights) for name in ("f_test", "cosine"))
    for at, rows in own_rows():
        given = X[rows, at, None], y[rows], None if weights is None else weights[rows]
        alone = fitted("f_test", *given)
        assert_allclose(whole.scores_[at], alone.scores_[0], rtol=1e-8)
        assert_allclose(cosines.scores_[at], fitted("cosine", *given).scores_[0], rtol=1e-8)
        # The extremes of the target and of the weights are taken over all rows.
        exact = y is CLASSES and weights is not WEIGHTS["fractional"]
        found, expected = np.log([whole.pvalues_[at], alone.pvalues_[0]])
        assert_allclose(found, expected, rtol=1e-6 if exact else 0.1)
        if y is CLASSES:
            assert_allclose(whole.differences_[alone.classes_, at], alone.differences_[:, 0])
            assert np.isnan(whole.differences_[2, 4])


@pytest.mark.parametrize("classes", [True, False])
def test_pvalues_hold_for_skewed_noise_whose_gaps_follow_the_target(classes):
    random = np.random.default_rng(0)
    y = (random.random(400) < 0.15) * 1 if classes else random.lognormal(size=400)
    x, high = random.lognormal(0, 1.5, (400, 3000)), y > np.quantile(y, 0.7)
    x[random.random(x.shape) < np.where(high[:, None], 0.8, 1) * random.random(3000)] = np.nan
    pvalues = fitted("f_test", x, y).pvalues_
    assert 0.005 < np.mean(pvalues < 0.05) < 0.06 and np.sum(pvalues < 0.001) <= 9


@pytest.mark.parametrize("criterion", ["mutual_information", "consistency", "mrmr", "entropy"])
def test_a_gap_is_a_bin_like_any_other_value(criterion):
    x = np.minimum(X, 4) - 1
    coded = np.nan_to_num(x, nan=4) if criterion == "entropy" else np.nan_to_num(x, nan=-7)
    expected = fitted(criterion, coded, CLASSES, n_features=2)
    for rows in (x, scipy.sparse.csr_array(x)):
        found = fitted(criterion, rows, CLASSES, n_features=2)
        assert_allclose(found.tried_scores_, expected.tried_scores_, atol=1e-12)


def test_gaps_alone_can_inform_when_every_bin_is_taken():
    x = np.random.default_rng(0).normal(size=(240, 3))
    x[CLASSES == 0, 1] = np.nan
    share = np.mean(CLASSES == 0)
    entropy = -share * np.log(share) - (1 - share) * np.log1p(-share)
    assert_allclose(fitted("mutual_information", x, CLASSES).scores_[1], entropy, atol=0.06)


@pytest.mark.parametrize("name", [kind.name for kind in FILTERS if kind.name != "entropy"])
@pytest.mark.parametrize("y", [CLASSES, NUMBERS], ids=["classes", "numbers"])
def test_every_criterion_takes_empty_columns_and_categories_and_passes_gaps_on(name, y):
    frame = pd.DataFrame({"kind": pd.Categorical(np.resize(list("abcd"), 240)), "empty": np.nan})
    frame["two"] = np.append([1, 2], np.full(238, np.nan))
    frame["telling"] = np.where(np.arange(240) % 5, 4.0 * CLASSES + np.arange(240) % 2, np.nan)
    frame[["a", "b", "c"]] = np.random.default_rng(1).random((240, 3))
    only_classes = next(kind.only for kind in FILTERS if kind.name == name) == "classification"
    frame["y"] = CLASSES if only_classes else y
    selector = dimpipe.FilterSelector(name, n_features=1)
    selector.fit(dimpipe.read(frame, target="y", categorical="auto"))
    assert selector.selected_.tolist() == ["telling"] and np.isfinite(selector.scores_).all()
    assert_array_equal(selector.transform(frame)[:, 0], frame.telling)


def test_a_later_step_that_takes_no_gaps_still_refuses_them():
    steps = [dimpipe.FilterSelector(n_features=2), dimpipe.PCA(1)]
    with pytest.raises(DataError, match="NaN or missing"):
        dimpipe.Pipeline(steps).fit(X, CLASSES)
