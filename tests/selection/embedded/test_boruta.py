"""Boruta's test, on planted and null data."""

import warnings

import numpy as np
import pytest
from scipy.io import loadmat
from scipy.stats import binom, false_discovery_control
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import dimpipe
from dimpipe.selection.embedded.boruta import BorutaRecord

MADELON = [28, 48, 64, 105, 128, 153, 241, 281, 318, 336, 338, 378, 433, 442, 451, 453, 455]
MADELON += [472, 475, 493]


def boruta(learner, n_features="auto", **parameters):
    return dimpipe.EmbeddedSelector(learner, n_features, method="boruta", **parameters)


def planted():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 10))
    x[:, 5], x[:, 9] = x[:, 0] + 0.1 * random.normal(size=400), 1
    return x, 2 * x[:, 0] + 2 * np.abs(x[:, 3]) + 0.3 * random.normal(size=400)


@pytest.mark.parametrize("importance", ["own", "permutation"])
def test_it_confirms_all_relevant_columns_and_near_copies_too(importance):
    forest = RandomForestRegressor(8, max_depth=5, max_features=0.5)
    fitted = boruta(forest, importance=importance).fit(*planted())
    assert np.flatnonzero(fitted.decisions_ == 1).tolist() == [0, 3, 5]
    assert fitted.get_support(indices=True).tolist() == [0, 3, 5]
    assert fitted.trials_[9] == 4  # a constant is not carried through eight trials
    assert "3 confirmed" in fitted.findings()[-1]


def test_a_size_takes_the_best_and_an_included_column_stays():
    fitted = boruta("ridge", 2, include=[9]).fit(*planted())
    assert fitted.get_support(indices=True).tolist() == [0, 9]


def test_decisions_are_binomial_tests_under_both_corrections():
    hits, zeros = np.arange(21), np.zeros(21, int)
    record = BorutaRecord(zeros.copy(), hits, zeros, zeros, zeros)
    record.decide(np.arange(21), 20, 0.05)
    confirmed, rejected = (
        (false_discovery_control(tail) <= 0.05) & (tail <= 0.05 / 20)
        for tail in (binom.sf(hits - 1, 20, 0.5), binom.cdf(hits, 20, 0.5))
    )
    assert confirmed.any() and record.decisions.tolist() == (1 * confirmed - rejected).tolist()


def test_noise_is_seldom_confirmed_and_a_notice_says_so():
    confirmed = []
    for seed in range(12):
        random = np.random.default_rng(seed)
        x, y = random.lognormal(size=(200, 40)), random.normal(size=200)
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            fitted = boruta(DecisionTreeRegressor(max_depth=4)).fit(x, y)
        confirmed.append(np.count_nonzero(fitted.decisions_ == 1))
        assert bool(notices) == (confirmed[-1] == 0)
    assert np.mean(confirmed) <= 0.5


def test_it_finds_madelons_relevant_columns(reference_data):
    madelon = loadmat(reference_data / "madelon.mat")
    fitted = boruta(RandomForestClassifier(max_depth=5)).fit(madelon["X"], madelon["Y"])
    found = np.isin(fitted.get_support(indices=True), MADELON)
    assert found.sum() >= 19 and (~found).sum() <= 2
