"""Filters on noise, and on columns that are far from Gaussian."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import f_classif

import dimpipe
from dimpipe import FilterSelector
from dimpipe.selection.filter import deviance
from dimpipe.selection.filter.higher_moments import HigherMoments

pytestmark = pytest.mark.filterwarnings("ignore:.*no column passes")

RARE = np.arange(600) < 18
COLUMNS = {
    "skewed": lambda random, shape: random.lognormal(size=shape),
    "sparse": lambda random, shape: random.poisson(0.01, shape),
    "overdispersed": lambda random, shape: random.negative_binomial(0.2, 0.05, shape),
}


def kept(*parameters, x, y):
    return FilterSelector(*parameters).fit(x, y).get_support(indices=True).tolist()


@pytest.mark.parametrize("kind", COLUMNS)
def test_four_values_have_a_columns_ends_and_five_moments(kind):
    column = COLUMNS[kind](np.random.default_rng(0), 5000).astype(float)
    values, shares = deviance.quadrature(HigherMoments.of_vector(column).standardized.ravel())
    standard = scipy.stats.zscore(column)
    assert_allclose(values[[0, 3]], [standard.min(), standard.max()])
    for power in range(6):
        assert_allclose(shares @ values**power, np.mean(standard**power), rtol=1e-6, atol=1e-8)


def test_a_binary_columns_p_value_is_near_fishers():
    x = np.zeros((600, 3))
    for column, (inside, outside) in enumerate([(2, 1), (4, 6), (12, 100)]):
        x[:inside, column] = x[-outside:, column] = 1
    tables = [scipy.stats.contingency.crosstab(column, RARE).count for column in x.T]
    exact = np.array([scipy.stats.fisher_exact(table).pvalue for table in tables])
    ratios = FilterSelector().fit(x, RARE).pvalues_ / exact
    assert (ratios > 0.7).all() and (ratios < 10).all()


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize(
    ("criterion", "y"),
    [("chi2", RARE), ("f_test", RARE), ("f_test", np.random.default_rng(1).lognormal(size=600))],
)
def test_shuffles_seldom_find_anything(criterion, y, kind):
    random = np.random.default_rng(0)
    x = COLUMNS[kind](random, (600, 500))
    fits = (FilterSelector(criterion).fit(x, random.permutation(y)) for _ in range(20))
    assert sum(fitted.n_significant_ > 0 for fitted in fits) <= 3


def test_gaussian_columns_keep_their_power():
    x, y = np.random.default_rng(0).normal(size=(200, 1000)), np.arange(200) % 2
    x[y == 1, :100] += 0.5
    usual = scipy.stats.false_discovery_control(f_classif(x, y)[1]) <= 0.05
    assert FilterSelector().fit(x, y).n_significant_ >= 0.95 * usual.sum() > 50


@pytest.mark.parametrize("criterion", ["f_test", "chi2", "correlation", "cosine"])
def test_chance_values_in_a_rare_class_do_not_outrank_a_marker(criterion):
    x = np.zeros((600, 3))
    x[:, 0], x[:, 2] = 5 + np.arange(600) % 2, np.arange(600) % 3 + RARE
    x[0, 1] = 100
    assert np.argmax(f_classif(x, RARE)[0]) == 1
    assert kept(criterion, None, 1, x=x, y=RARE) == [2]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("y", [RARE, RARE + np.linspace(0, 1, 600)])
def test_p_values_do_not_depend_on_chunks_sparsity_or_units(y):
    random = np.random.default_rng(0)
    x = np.hstack([make(random, (600, 3)) for make in COLUMNS.values()])
    x[RARE] += random.poisson(2, (18, 9))
    expected = FilterSelector().fit(x, y).pvalues_
    for other in (da.from_array(x, (37, 4)), scipy.sparse.csr_array(x), x * -1e-170, x + 1e6):
        assert_allclose(FilterSelector().fit(other, y).pvalues_, expected, rtol=1e-4)
    last = dimpipe.Pipeline([dimpipe.Standardize(), FilterSelector()]).fit(x, y)[-1]
    assert_allclose(last.pvalues_, expected, rtol=1e-6)


def test_consistency_is_balanced_and_less_its_mean_over_shuffles():
    def share(column, y):
        table = scipy.stats.contingency.crosstab(column, y).count
        return (table / table.sum(axis=0)).max(axis=1).sum() / 2

    random = np.random.default_rng(0)
    x = random.binomial([1, 3, 8], 0.2 + 0.4 * RARE[:, None])
    shuffles = [random.permutation(RARE) for _ in range(300)]
    by_chance = [np.mean([share(column, y) for y in shuffles]) for column in x.T]
    expected = 0.5 + np.array([share(column, RARE) for column in x.T]) - by_chance
    found = FilterSelector("consistency", n_features=1).fit(x, RARE).scores_
    assert_allclose(found, expected, atol=0.01)


def test_a_search_by_information_goes_on_when_cells_outnumber_rows():
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 14))
    y = x[:, 8:].sum(axis=1) > 0
    assert kept("mutual_information", "forward", 6, x=x, y=y) == list(range(8, 14))


@pytest.mark.parametrize("criterion", ["mutual_information", "consistency", "cfs"])
@pytest.mark.parametrize("kind", ["skewed", "sparse"])
@pytest.mark.parametrize("y", [RARE, np.arange(600) % 2])
def test_auto_keeps_little_of_noise(criterion, kind, y):
    x = COLUMNS[kind](np.random.default_rng(0), (600, 40))
    assert len(kept(criterion, "forward", x=x, y=y)) <= 5


@pytest.mark.parametrize("criterion", ["bhattacharyya", "chernoff"])
@pytest.mark.parametrize("search", ["rank", "forward"])
def test_nearly_empty_columns_are_not_far_apart_in_any_units(criterion, search):
    random, y = np.random.default_rng(0), np.arange(1000) % 2
    x = random.poisson(0.003, (1000, 50))
    x[:, -3:] = random.poisson(1 + y[:, None], (1000, 3))
    units = 10 ** random.uniform(-6, 6, 50)
    plain, scaled = (FilterSelector(criterion, search, 3).fit(one, y) for one in (x, x * units))
    assert_array_equal(plain.get_support(indices=True), [47, 48, 49])
    assert_allclose(scaled.scores_, plain.scores_, rtol=1e-6, atol=1e-12)
