"""Values whose squares underflow give the right answer, or are refused."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.preprocessing import normalize

import dimpipe
from dimpipe import PCA, SVD, DimpipeError, Pipeline, Standardize, Weight

X = np.random.default_rng(0).exponential(size=(64, 6))
ONE = np.arange(6) == 2
BY_SPREAD = {
    "standardize": Standardize,
    "standardize, then pca": lambda: Pipeline([Standardize(), PCA()]),
    "covariance": dimpipe.Covariance,
    "factor_analysis": dimpipe.FactorAnalysis,
    "whiten": lambda: PCA(whiten=True),
    "ica": dimpipe.ICA,
}
BY_SIZE = {
    "pca": PCA,
    "gram": lambda: PCA(solver="gram"),
    "randomized": lambda: PCA(2, solver="randomized"),
    "svd": SVD,
    "nmf": dimpipe.NMF,
}
every_form = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])


@every_form
@pytest.mark.parametrize("size", [1e-158, 1e-170, 1e-310])
@pytest.mark.parametrize("step", BY_SPREAD | BY_SIZE)
def test_tiny_data_is_refused(step, size, form):
    with pytest.raises(DimpipeError, match="too small to square"):
        (BY_SPREAD | BY_SIZE)[step]().fit(form(X * size))


@every_form
@pytest.mark.parametrize("values", [X[:, 2], np.repeat([1, -1, 1, -1], 16), np.arange(64) == 50])
@pytest.mark.parametrize("step", BY_SPREAD)
def test_one_tiny_column_is_named_if_its_spread_matters(step, values, form):
    with pytest.raises(DimpipeError, match="column 2: the values are too small"):
        BY_SPREAD[step]().fit(form(np.where(ONE, 1e-170 * values[:, None], X)))


@every_form
@pytest.mark.parametrize("step", BY_SIZE)
def test_one_tiny_column_counts_for_nothing_if_its_size_matters(step, form):
    found = BY_SIZE[step]().fit_transform(form(X * np.where(ONE, 1e-170, 1)))
    assert_allclose(found, BY_SIZE[step]().fit_transform(X * ~ONE), atol=1e-6)


@pytest.mark.parametrize(
    ("stored", "weight"), [(1, 1e-170), (1e-170, 1e170), (1e-170, 1e100), (1e-100, 1e-100)]
)
def test_a_weight_does_not_hide_it(stored, weight):
    with pytest.raises(DimpipeError, match="column 2: the values are too small"):
        Pipeline([Weight({"2": weight}), Standardize()]).fit(X * np.where(ONE, stored, 1))


def test_a_correlation_of_tiny_values_is_right():
    fitted = dimpipe.FilterSelector("correlation", n_features=1).fit(
        X * np.where(ONE, 1e-170, 1), X[:, 2]
    )
    np.testing.assert_allclose(fitted.scores_, np.abs(np.corrcoef(X.T)[2]))


@every_form
@pytest.mark.parametrize(("size", "dtype"), [(1e-135, "f8"), (1e-25, "f4"), (1e-36, "f4")])
def test_small_values_are_standardized_exactly(size, dtype, form):
    x = (X * np.where(ONE, size, 1)).astype(dtype)
    expected = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1)
    assert_allclose(Standardize().fit_transform(form(x)), expected, atol=1e-5)
    scores = Pipeline([Standardize(), PCA(3)]).fit_transform(form(x))
    assert_allclose(scores, PCA(3).fit_transform(expected), atol=1e-4)


@every_form
@pytest.mark.parametrize("norm", ["l2", "l1", "max"])
def test_tiny_rows_are_normalized(norm, form):
    sizes = np.resize([1, 0, 1e-141, 1e-160, 1e-170, 1e-300], (64, 1))
    found = scipy.sparse.csr_array(dimpipe.Normalize(norm).fit_transform(form(X * sizes)))
    assert_allclose(found.toarray(), normalize(X * (sizes > 0), norm))
