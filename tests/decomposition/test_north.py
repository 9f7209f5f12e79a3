"""The sampling errors of PCA's variances."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import xarray
from numpy.testing import assert_allclose

import dimpipe


def red_noise(rows, spreads, persistence, seed=0):
    shocks = np.random.default_rng(seed).normal(size=(rows, len(spreads)))
    return scipy.signal.lfilter([1], [1, -persistence], shocks, axis=0) * spreads


def timed(x, order=slice(None)):
    times = pd.date_range("2000", periods=len(x))[order]
    return xarray.DataArray(x, {"time": times}, ("time", "place"), name="heat")


def test_rows_with_no_order_in_time_are_independent():
    x = red_noise(200, [3, 2, 1], 0.8)
    for rows in (x, timed(x, np.random.default_rng(0).permutation(200))):
        pca = dimpipe.PCA().fit(rows)
        assert_allclose(pca.explained_variance_error_, pca.explained_variance_ * np.sqrt(2 / 200))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_time_series_counts_for_fewer_rows(solver, small_blocks):
    x = red_noise(300, [5, 3, 2, 1], 0.8)
    pca = dimpipe.PCA(2, solver=solver).fit(timed(x))
    scores = pca.transform(x)
    r = np.sum(scores[1:] * scores[:-1], axis=0) / np.sum(scores**2, axis=0)
    rows = 300 * (1 - r**2) / (1 + r**2)
    assert_allclose(pca.explained_variance_error_, pca.explained_variance_ * np.sqrt(2 / rows))


def test_the_error_is_the_spread_over_repeated_series():
    series = [red_noise(1000, [4, 1], 0.8, seed) for seed in range(300)]
    spread = np.std([np.linalg.eigvalsh(np.cov(x.T))[-1] for x in series])
    errors = [dimpipe.PCA(1).fit(timed(x)).explained_variance_error_ for x in series[:8]]
    assert np.mean(errors) == pytest.approx(spread, rel=0.15)


def test_ties_are_named_and_the_errors_drawn():
    noise = red_noise(400, np.ones(7), 0)
    x = np.linalg.qr(noise - noise.mean(axis=0))[0] * [9, 5, 4.95, 3, 1, 0.99, 0.98]
    pca = dimpipe.PCA().fit(x)
    assert pca.findings()[-1].endswith("North's rule: pca1 and pca2, pca4 to pca6")
    assert_allclose(pca.figures()[0].error, pca.explained_variance_ratio_ * np.sqrt(2 / 400))
    assert not any("North" in line for line in dimpipe.PCA(2).fit(x).findings())


def test_ties_far_down_the_spectrum_are_only_counted():
    noise = red_noise(400, np.ones(16), 0)
    x = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.repeat(0.5 ** np.arange(8), 2)
    assert dimpipe.PCA().fit(x).findings()[-1].endswith("pca8 and pca9, and 3 later groups")
