import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
import sklearn.decomposition
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.decomposition.factor_analysis import likelihood as factor_model
from dimpipe.decomposition.rotation import rotation_matrix

SIMPLE = np.kron(np.diag([1, 0.9, 0.8]), [[0.9], [0.8], [-0.7], [0.6]])
OBLIQUE = np.array([[1, 0.4, 0.2], [0.4, 1, -0.3], [0.2, -0.3, 1]])


def with_correlation(correlation, rows=500):
    """Rows whose correlation matrix is exactly this one, on columns of unlike scales."""
    random = np.random.default_rng(0)
    noise = random.standard_normal((rows, len(correlation)))
    white = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(rows - 1)
    return white @ np.linalg.cholesky(correlation).T * random.lognormal(size=len(correlation)) + 5


def implied(loadings, factor_correlation):
    correlation = loadings @ factor_correlation @ loadings.T
    np.fill_diagonal(correlation, 1)
    return correlation


def sampled(rows=400, columns=10, count=3, seed=0):
    random = np.random.default_rng(seed)
    common = random.standard_normal((rows, count)) @ random.standard_normal((count, columns))
    return common + random.standard_normal((rows, columns)) * random.uniform(1, 2, columns)


@pytest.mark.parametrize(
    ("rotation", "correlation"), [("varimax", np.eye(3)), ("oblimin", OBLIQUE)]
)
def test_a_simple_structure_is_recovered_exactly(rotation, correlation):
    x = with_correlation(implied(SIMPLE, correlation))
    fitted = dimpipe.FactorAnalysis(3, rotation=rotation).fit(x)
    assert_allclose(fitted.loadings_, SIMPLE, atol=1e-4)
    assert_allclose(fitted.factor_correlation_, correlation, atol=1e-4)
    assert_allclose(fitted.explained_variance_, np.sum(SIMPLE**2, axis=0), atol=1e-4)
    assert fitted.chi_square_ < 1e-5


def test_the_model_is_scikit_learns_run_to_convergence():
    x = sampled()
    peer = sklearn.decomposition.FactorAnalysis(3, tol=1e-10, max_iter=9999, svd_method="lapack")
    ours, peer = dimpipe.FactorAnalysis(3).fit(x), peer.fit(x)
    assert_allclose(ours.noise_variance_ * 399 / 400, peer.noise_variance_, rtol=1e-3)
    assert_allclose(ours.log_likelihood_, peer.loglike_[-1], rtol=1e-8)
    restored = peer.transform(x) @ peer.components_ + peer.mean_
    assert_allclose(ours.inverse_transform(ours.transform(x)), restored, atol=2e-3)


@pytest.mark.parametrize("rotation", ["none", "varimax", "promax", "oblimin"])
def test_a_rotation_keeps_the_fit_and_gives_regression_scores(rotation):
    x = sampled()
    fitted = dimpipe.FactorAnalysis(3, rotation=rotation).fit(x)
    structure, correlation = fitted.loadings_ @ fitted.factor_correlation_, np.corrcoef(x.T)
    common = structure @ fitted.loadings_.T
    assert_allclose(fitted.factor_correlation_.diagonal(), 1)
    assert_allclose(common.diagonal(), fitted.communalities_)
    assert_allclose(fitted.communalities_ + fitted.uniquenesses_, 1, atol=1e-5)
    assert_allclose(fitted.explained_variance_.sum(), fitted.communalities_.sum())
    scores = scipy.stats.zscore(x, ddof=1) @ np.linalg.solve(correlation, structure)
    assert_allclose(fitted.transform(x), scores, atol=1e-8)

    ratio = np.linalg.solve(common + np.diag(fitted.uniquenesses_), correlation)
    statistic = (399 - 25 / 6 - 2) * (np.trace(ratio) - np.linalg.slogdet(ratio)[1] - 10)
    assert_allclose(fitted.chi_square_, statistic)
    assert_allclose(fitted.p_value_, scipy.stats.chi2.sf(statistic, 18))


@given(st.integers(0, 999))
def test_varimax_maximises_the_normalised_criterion(seed):
    loadings = SIMPLE + 0.2 * np.random.default_rng(seed).standard_normal(SIMPLE.shape)
    unit = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)

    def criterion(turn):
        return -np.var((unit @ turn) ** 2, axis=0).sum()

    best = scipy.optimize.minimize(
        lambda angles: criterion(scipy.linalg.expm(np.cross(np.eye(3), angles))), np.zeros(3)
    )
    turn = rotation_matrix(loadings, "varimax")
    assert_allclose(turn.T @ turn, np.eye(3), atol=1e-12)
    assert criterion(turn) <= best.fun + 1e-12


def test_promax_is_the_regression_on_the_fourth_power_of_varimax():
    x = with_correlation(implied(SIMPLE, OBLIQUE))
    varimax = dimpipe.FactorAnalysis(3, rotation="varimax").fit(x).loadings_
    turn = np.linalg.solve(varimax.T @ varimax, varimax.T @ (varimax * np.abs(varimax) ** 3))
    expected = varimax @ turn * np.sqrt(np.linalg.inv(turn.T @ turn).diagonal())
    assert_allclose(dimpipe.FactorAnalysis(3, rotation="promax").fit(x).loadings_, expected)


def test_lanczos_iteration_agrees_with_lapack(monkeypatch):
    x = sampled(600, 320, 4)
    quick = dimpipe.FactorAnalysis(5).fit(x)
    monkeypatch.setattr(factor_model, "_LANCZOS_SIZE", 999)
    assert_allclose(quick.loadings_, dimpipe.FactorAnalysis(5).fit(x).loadings_, atol=1e-5)


def test_a_heywood_case_is_bounded_and_named():
    loadings = np.array([[1.05], [0.7], [0.6], [0.5]])
    frame = pd.DataFrame(with_correlation(implied(loadings, np.eye(1))), columns=list("abcd"))
    with pytest.warns(
        UserWarning, match=r'Heywood case: the uniqueness is held at 0.005 for "a"\.'
    ):
        fitted = dimpipe.FactorAnalysis(1).fit(frame)
    assert fitted.converged_ and fitted.uniquenesses_[0] == 0.005


@pytest.mark.parametrize(
    ("columns", "count", "remedy"),
    [(9, 6, "Lower n_components to 5"), (6, 4, "to 3"), (2, 1, "at least 3 columns")],
)
def test_too_many_factors_are_refused_before_reading(columns, count, remedy):
    with dimpipe.settings() as session, pytest.raises(dimpipe.DimpipeError, match=remedy):
        dimpipe.FactorAnalysis(count).fit(sampled(columns=columns))
    assert session.passes == []


def test_constant_columns_take_no_part():
    x = sampled()
    padded = np.insert(x, 2, 0.1, axis=1)
    with pytest.warns(UserWarning, match='constant columns take no part in the model: "x2"'):
        fitted = dimpipe.FactorAnalysis(3, rotation="varimax").fit(padded)
    expected = dimpipe.FactorAnalysis(3, rotation="varimax").fit(x)
    assert_allclose(fitted.transform(padded), expected.transform(x), atol=1e-8)
    assert_allclose(fitted.chi_square_, expected.chi_square_)


def test_more_columns_than_rows_give_a_model_but_no_test():
    fitted = dimpipe.FactorAnalysis(2).fit(sampled(rows=30, columns=60))
    assert fitted.converged_ and np.isnan(fitted.chi_square_)
    assert fitted.findings()[1].startswith("no test of fit")


@pytest.mark.parametrize("rotation", ["varimax", "promax", "oblimin"])
def test_factors_that_the_data_lacks_do_no_harm(rotation):
    x = with_correlation(implied(SIMPLE[:8, :1], np.eye(1)))
    fitted = dimpipe.FactorAnalysis(3, rotation=rotation).fit(x)
    assert fitted.chi_square_ < 1e-4 and np.isfinite(fitted.transform(x)).all()


def test_by_default_correlated_factors_are_each_counted():
    x = with_correlation(implied(SIMPLE, OBLIQUE))
    assert dimpipe.FactorAnalysis().fit(x).n_components_ == 3


def test_it_shares_one_pass_with_standardize():
    with dimpipe.settings() as session:
        dimpipe.Pipeline([dimpipe.Standardize(), dimpipe.FactorAnalysis(3)]).fit(sampled())
    assert session.passes == ["covariance"]


def test_reaching_the_limit_is_reported_with_the_gradient():
    with pytest.warns(UserWarning, match=r"after 2 iterations .* gradient is \d.*Raise max_iter"):
        dimpipe.FactorAnalysis(3, max_iter=2).fit(sampled())


def test_a_large_model_prints_a_short_table():
    lines = dimpipe.FactorAnalysis(12, rotation="varimax").fit(sampled(500, 90, 12)).findings()
    assert len(lines) < 50 and "of 90 columns and 10 of 12 factors" in lines[-1]


@pytest.mark.filterwarnings("ignore:a Heywood case", "ignore:constant columns")
@pytest.mark.parametrize(("count", "lanczos_size"), [(None, 999), (3, 999), (3, 10)])
def test_wide_rows_give_the_model_that_their_covariance_does(count, lanczos_size, monkeypatch):
    monkeypatch.setattr(factor_model, "_LANCZOS_SIZE", lanczos_size)
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 3)) @ random.normal(size=(3, 100))
    x += random.normal(1e6, 0.5, x.shape)
    x[:, 7] = 0.1
    wide = dimpipe.FactorAnalysis(count).fit(x)
    monkeypatch.setattr("dimpipe.decomposition.correlations._WIDE", 999)
    square = dimpipe.FactorAnalysis(count).fit(x)
    assert_allclose(wide.loadings_, square.loadings_, atol=1e-4)
    assert_allclose(wide.transform(x), square.transform(x), atol=1e-4)
    assert wide.log_likelihood_ == pytest.approx(square.log_likelihood_)


def test_varimax_of_many_factors_ends_where_no_turn_gains():
    loadings = np.random.default_rng(0).standard_normal((90, 15))
    matrix = rotation_matrix(loadings, "varimax")
    rows = (loadings / np.linalg.norm(loadings, axis=1, keepdims=True)) @ matrix
    slopes = rows.T @ (rows**3 - rows * np.mean(rows**2, axis=0))
    assert_allclose(matrix.T @ matrix, np.eye(15), atol=1e-10)
    assert_allclose(slopes, slopes.T, atol=1e-7)
