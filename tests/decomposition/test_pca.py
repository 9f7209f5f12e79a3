import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sklearn.decomposition
import sklearn.pipeline
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier

import dimpipe
from dimpipe import PCA, SVD, DimpipeError, Pipeline, Standardize
from tests.oracles import assert_spectrum, centred, matrices, squared_singular_values, with_spectrum

SOLVERS = ["auto", "covariance", "gram", "randomized", "tsqr"]
X = with_spectrum(200, 30) + 5
NEW = with_spectrum(40, 30, seed=1) + 4


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [12, 0.8])
def test_pca_matches_scikit_learn(solver, whiten, n_components, small_blocks):
    ours = PCA(n_components, whiten=whiten, solver=solver)
    theirs = sklearn.decomposition.PCA(n_components, whiten=whiten, svd_solver="full")
    assert_allclose(ours.fit_transform(X), theirs.fit_transform(X), atol=1e-9)
    for attribute in ("components_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), atol=1e-10)
    for attribute in ("singular_values_", "mean_", "noise_variance_", "n_components_"):
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute))
    scores = theirs.transform(NEW)
    assert_allclose(ours.transform(NEW), scores, atol=1e-9)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
def test_svd_matches_scikit_learn(solver):
    ours = SVD(12, solver=solver)
    theirs = sklearn.decomposition.TruncatedSVD(12, algorithm="arpack", random_state=0)
    scores = theirs.fit_transform(X)
    assert_allclose(ours.fit_transform(X), scores, atol=1e-8)
    assert_allclose(ours.singular_values_, theirs.singular_values_)
    assert_allclose(ours.explained_variance_, scores.var(axis=0, ddof=1))
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("mean", [5, 1e6])
def test_svd_keeps_just_enough_for_a_fraction_of_the_variance(solver, mean):
    x = with_spectrum(150, 120) + mean
    fitted = SVD(0.85, solver=solver).fit(x)
    reached = np.cumsum(fitted.explained_variance_ratio_)
    assert reached[-2] < 0.85 <= reached[-1]
    assert_allclose(fitted.explained_variance_, fitted.transform(x).var(axis=0, ddof=1), rtol=1e-4)


@pytest.mark.parametrize("kind", [PCA, SVD])
def test_reconstruction_error_is_the_squared_distance_from_the_round_trip(kind):
    fitted = kind(4, whiten=True).fit(X)
    for rows in (NEW, X):
        distances = ((rows - fitted.inverse_transform(fitted.transform(rows))) ** 2).sum(axis=1)
        assert_allclose(fitted.reconstruction_error(rows), distances)
    assert_allclose(fitted.reconstruction_error_, distances.mean())


@given(matrices(most_columns=40), st.sampled_from(SOLVERS), st.data())
def test_layout_threads_and_sparsity_do_not_change_the_variances(x, solver, draws):
    chunks = draws.draw(st.tuples(st.integers(5, 60), st.integers(5, 40)))
    lazy = da.from_array(x, chunks)
    forms = [lazy, lazy.map_blocks(scipy.sparse.csr_array), scipy.sparse.coo_array(x)]
    with dimpipe.settings(threads=draws.draw(st.integers(1, 3))):
        fitted = PCA(solver=solver).fit(draws.draw(st.sampled_from(forms)))
    exact = squared_singular_values(centred(x)) / (len(x) - 1)
    assert_spectrum(fitted.explained_variance_, exact, 1e-8)
    assert_allclose(fitted.components_ @ fitted.components_.T, np.eye(min(x.shape)), atol=1e-8)


def test_whitening_a_component_with_no_variance_gives_zeros():
    x = np.column_stack([X[:, :3], X[:, 0] + X[:, 1], np.full(200, 0.1)])
    assert_allclose(PCA(whiten=True).fit_transform(x).std(axis=0, ddof=1), [1, 1, 1, 0, 0])


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_float32_rows_with_a_huge_mean_are_projected_accurately(form):
    x = (X / X.std() + 1e6).astype(np.float32)
    fitted = PCA(5).fit(form(x))
    scores = fitted.transform(form(x))
    assert scores.dtype == np.float32
    assert_allclose(scores, centred(x) @ fitted.components_.T, atol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_tie_in_sign_goes_to_the_first_column(solver):
    pipeline = Pipeline([Standardize(), PCA(solver=solver)]).fit(X[:, :2])
    assert (pipeline[-1].components_[:, 0] > 0).all()


def test_works_inside_a_grid_search():
    x, y = load_digits(return_X_y=True)
    steps = sklearn.pipeline.make_pipeline(Standardize(), PCA(), KNeighborsClassifier())
    search = GridSearchCV(steps, {"pca__n_components": np.array([1, 20])}, cv=2).fit(x, y)
    assert search.best_params_ == {"pca__n_components": 20}


def test_too_many_components_names_the_most():
    with pytest.raises(DimpipeError, match=r"asked for 31 components.* at most 30"):
        PCA(31).fit(X)


@pytest.mark.parametrize("value", [0, 1.0, True, -3, 1.5, "many"])
def test_an_ambiguous_or_impossible_count_is_refused(value):
    with pytest.raises(DimpipeError, match=r"pca\.n_components should be a whole number"):
        PCA(value).fit(X)


def test_an_unsuitable_solver_that_was_asked_for_says_so():
    with pytest.warns(UserWarning, match="Use solver=.auto"):
        PCA(solver="covariance").fit(with_spectrum(100, 20, lambda i: 10 ** (-i / 3)))


def test_values_too_large_to_square_are_named():
    with pytest.raises(DimpipeError, match="column 2: the values are too large"):
        PCA(2).fit(X * np.where(np.arange(30) == 2, 1e200, 1))


@pytest.mark.parametrize("mean", [0, 5, 100, 1e5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_scores_keep_their_digits_whatever_the_mean(mean, dtype, tolerance):
    x = (np.random.default_rng(0).normal(size=(700, 9)) + mean).astype(dtype)
    pca = PCA(4).fit(x)
    expected = (x.astype(float) - pca.mean_) @ pca.components_.T
    assert np.abs(pca.transform(x) - expected).max() < tolerance
