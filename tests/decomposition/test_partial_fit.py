"""`partial_fit` gives what one fit on all the rows does."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.errors import DataError, JobError

RANDOM = np.random.default_rng(0)
X = RANDOM.exponential(size=(90, 6)) @ RANDOM.normal(size=(6, 6)) + np.arange(90)[:, None] / 30
WEIGHTS = {
    "none": np.ones(90),
    "whole": RANDOM.integers(0, 4, 90).clip(np.arange(90) < 8),
    "fractional": RANDOM.random(90) * np.arange(1, 91),
    "mixed": np.where(np.arange(90) < 80, 2, 0.3),
}


@settings(max_examples=15)
@given(st.sets(st.integers(8, 89), min_size=1, max_size=3), st.sampled_from(list(WEIGHTS)))
def test_any_batches_give_the_moments_of_all_rows(cuts, kind):
    steps, weights = [dimpipe.Standardize(), dimpipe.Covariance(), dimpipe.PCA(3)], WEIGHTS[kind]
    for rows in np.split(np.arange(90), sorted(cuts)):
        for step in steps if weights[rows].any() else ():
            step.partial_fit(X[rows] + 1e4, sample_weight=None if kind == "none" else weights[rows])
    count = weights.sum() if kind == "whole" else 90
    expected = np.cov(X.T, aweights=weights, ddof=0) * count / (count - 1)
    assert_allclose(steps[0].mean_, np.average(X, 0, weights) + 1e4, rtol=1e-13)
    assert_allclose(steps[0].var_, expected.diagonal(), rtol=1e-9)
    assert_allclose(steps[1].covariance_, expected, atol=1e-9)
    assert_allclose(steps[2].explained_variance_, np.linalg.eigvalsh(expected)[:2:-1], rtol=1e-9)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_components": 0.9}, {"whiten": True}, {"n_components": 3, "rotation": "promax"}],
)
def test_pca_grows_from_fewer_rows_than_columns(options):
    pca, whole = dimpipe.PCA(**options).fit(X[:4]), dimpipe.PCA(**options).fit(X)
    pca.partial_fit(X[4:5]).partial_fit(scipy.sparse.csr_array(X[5:]))
    assert_allclose(pca.transform(X), whole.transform(X), atol=1e-7)
    assert_allclose(pca.explained_variance_error_, whole.explained_variance_error_)


def test_moments_are_saved_up_to_2000_columns_whatever_the_shape():
    x = np.random.default_rng(0).normal(size=(12, 2001))
    assert dimpipe.PCA(2).fit(x[:, :2000]).scatter_.shape == (2000, 2000)
    with pytest.raises(JobError, match=r"moments were not saved.*save_moments=True"):
        dimpipe.PCA(2).fit(x).partial_fit(x)


def test_a_refused_batch_changes_nothing():
    pca = dimpipe.PCA(2).fit(X[:50])
    with pytest.raises(DataError):
        pca.partial_fit(np.full((3, 6), np.nan))
    assert_allclose(pca.partial_fit(X[50:]).components_, dimpipe.PCA(2).fit(X).components_)


def test_what_needs_the_old_rows_is_refused():
    with pytest.raises(JobError, match="shuffles the rows"):
        dimpipe.PCA("auto").partial_fit(X)
    graded = X * [1e9, 1, 1, 1, 1, 1]
    with pytest.raises(DataError, match="unlike units"):
        dimpipe.PCA(whiten=True).fit(graded[:50]).partial_fit(graded[50:])
