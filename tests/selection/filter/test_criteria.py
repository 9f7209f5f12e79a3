from itertools import combinations

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, mahalanobis
from sklearn import feature_selection
from sklearn.metrics import mutual_info_score
from sklearn.metrics.cluster import contingency_matrix, expected_mutual_information
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dimpipe
from dimpipe import FilterSelector
from dimpipe.errors import DataError, JobError
from dimpipe.selection.filter.step import FILTERS
from dimpipe.stats.sampling import draw_rows

pytestmark = pytest.mark.usefixtures("small_blocks")

RANDOM = np.random.default_rng(0)
Y = RANDOM.choice(3, 200, p=[0.5, 0.3, 0.2])
X = RANDOM.standard_normal((200, 6)) * (1 + Y[:, None] / 3) + np.outer(Y, [0, 1, 0.5, 0, 2, 0.2])
COUNTS = RANDOM.binomial(4, np.outer(Y + 1, [0.1, 0.3, 0.2, 0.05, 0.25, 0.15]))
NUMBERS = X[:, 1] - X[:, 3] + RANDOM.standard_normal(200)


def alone(criterion, x, y):
    return FilterSelector(criterion, n_features=2).fit(x, y)


def information(one, other):
    one, other = (np.unique(values, return_inverse=True)[1] for values in (one, other))
    by_chance = expected_mutual_information(contingency_matrix(one, other, sparse=True), len(one))
    return max(mutual_info_score(one, other) - by_chance, 0)


def uncertainty(one, other):
    apart = mutual_info_score(one, one) + mutual_info_score(other, other)
    return 1 if np.array_equal(one, other) else 2 * information(one, other) / apart


def shrunk(x, y):
    """Each class's covariance, and the pooled one."""
    sizes = np.bincount(y)
    spreads = [np.atleast_2d(np.cov(x[y == label].T)) for label in range(len(sizes))]
    pooled = np.average(spreads, axis=0, weights=sizes - 1)
    kurtosis, each = np.maximum(scipy.stats.kurtosis(x, fisher=False), 3), []
    for size, spread in zip(sizes, spreads, strict=True):
        share = 10 / (10 + 2 * (size - 1) / (kurtosis - 1))
        own, rest = np.diag(np.sqrt(1 - share)), np.diag(np.sqrt(share))
        each.append(own @ spread @ own + rest @ pooled @ rest)
    return each, pooled


def assert_subsets_score(criterion, x, y, oracle):
    fitted = FilterSelector(criterion, "backward", 1).fit(x, y)
    expected = [oracle(x[:, subset], y) for subset in fitted.subsets_]
    assert_allclose(fitted.tried_scores_, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("criterion", "x", "y", "oracle"),
    [
        ("f_test", X, Y, feature_selection.f_classif),
        ("f_test", X + 1e4, NUMBERS, feature_selection.f_regression),
        ("chi2", COUNTS, Y, feature_selection.chi2),
    ],
)
def test_statistics_and_false_discovery_control(criterion, x, y, oracle):
    fitted, (scores, _) = FilterSelector(criterion).fit(x, y), oracle(x, y)
    assert_allclose(fitted.scores_, scores, rtol=1e-5)
    assert_allclose(fitted.qvalues_, scipy.stats.false_discovery_control(fitted.pvalues_))
    assert_array_equal(fitted.support_, fitted.qvalues_ <= 0.05)
    assert fitted.support_[feature_selection.SelectFdr(oracle).fit(x, y).get_support()].all()


def test_p_values_are_withheld_under_groups():
    groups = np.arange(200) // 4
    with pytest.warns(UserWarning, match="withheld"):
        assert not hasattr(FilterSelector(n_features=2).fit(X, Y, groups), "pvalues_")
    with pytest.raises(JobError, match="not independent"):
        FilterSelector().fit(X, Y, groups)


def test_dependence():
    assert_allclose(alone("variance", X, None).scores_, X.var(axis=0, ddof=1))
    correlations = np.abs(np.corrcoef(X.T, NUMBERS)[-1, :-1])
    assert_allclose(alone("correlation", X, NUMBERS).scores_, correlations)
    two = np.abs(np.corrcoef(X.T, Y > 0)[-1, :-1])
    assert_allclose(alone("correlation", X, Y > 0).scores_, two)
    assert_allclose(
        alone("cosine", X, NUMBERS).scores_, abs(1 - cdist(X.T, [NUMBERS], "cosine")[:, 0])
    )
    to_classes = abs(1 - cdist(X.T, np.eye(3)[Y].T, "cosine"))
    assert_allclose(alone("cosine", X, Y).scores_, to_classes.max(axis=1))


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("limits", [{"max_depth": 3}, {"min_samples_leaf": 60}])
@pytest.mark.parametrize("kind", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_a_tree_that_meets_no_ties_is_scikit_learns(kind, limits, layout):
    random = np.random.default_rng(1)
    x = random.standard_normal((1500, 6)).round(2) * (random.random((1500, 6)) < 0.6)
    y = x @ [1, -1, 0.5, 0.5, 0.3, 0] + random.standard_normal(1500)
    y = np.digitize(y, [-1, 0, 1]) if kind is DecisionTreeClassifier else y + 1e3
    expected = kind(**limits).fit(x, y).feature_importances_
    assert_allclose(alone({"tree": limits}, layout(x), y).scores_, expected, rtol=1e-6)


def test_a_tree_grows_until_its_leaves_are_pure_and_favours_no_copy_of_a_column():
    # Gini's index falls from a half to a quarter at the first cut, and to nothing at the second.
    x = np.array([[0, 0], [0, 0], [0, 0], [1, 0], [1, 1], [0, 1]])
    assert_allclose(sorted(alone("tree", x, np.array([0, 0, 0, 1, 1, 1])).scores_), [0.5, 0.5])
    assert alone("tree", np.tile(X[:, [0]], 3), Y).scores_.min() > 0.15


@pytest.mark.parametrize("y", [NUMBERS, NUMBERS.round() / 3], ids=["distinct", "repeated"])
def test_a_regression_tree_breaks_ties_alike_in_dense_and_sparse_rows(y):
    x = np.where(np.abs(X) > 0.7, X, 0)
    assert_allclose(
        alone("tree", scipy.sparse.csr_array(x), y).scores_, alone("tree", x, y).scores_
    )


def test_distances_between_classes():
    def over_pairs(distance):
        def oracle(x, y):
            sizes, means = np.bincount(y), [x[y == label].mean(axis=0) for label in range(3)]
            spreads, pooled = shrunk(x, y)
            pairs = [(0, 1), (0, 2), (1, 2)]
            each = [distance(means[a] - means[b], spreads[a], spreads[b], pooled) for a, b in pairs]
            return np.average(each, weights=[sizes[a] * sizes[b] for a, b in pairs])

        return oracle

    def bhattacharyya(gap, first, second, pooled):
        mean, det = (first + second) / 2, np.linalg.det
        logs = np.log(det(mean) / np.sqrt(det(first) * det(second)))
        return gap @ np.linalg.inv(mean) @ gap / 8 + logs / 2

    for name, distance in {
        "euclidean": lambda gap, *_: np.linalg.norm(gap),
        "mahalanobis": lambda gap, *spreads: mahalanobis(gap, 0 * gap, np.linalg.inv(spreads[2])),
        "bhattacharyya": bhattacharyya,
    }.items():
        assert_subsets_score(name, X, Y, over_pairs(distance))
        singles = [over_pairs(distance)(X[:, [column]], Y) for column in range(6)]
        assert_allclose(alone(name, X, Y).scores_, singles, rtol=1e-6)


def test_chernoff_equals_its_integral():
    grid, column = np.linspace(-30, 30, 20001), X[:, 4]
    sides = column[Y == 0], column[Y > 0]
    deviations = np.sqrt(shrunk(column[:, None], np.minimum(Y, 1))[0]).ravel()
    p, q = (scipy.stats.norm(sides[at].mean(), deviations[at]).pdf(grid) for at in (0, 1))
    found = alone({"chernoff": {"s": 0.2}}, X, Y > 0).scores_[4]
    assert_allclose(found, -np.log(np.trapezoid(p**0.2 * q**0.8, grid)), rtol=1e-6)


def cells(x):
    return np.unique(x, axis=0, return_inverse=True)[1].ravel()


def test_information_of_subsets_and_of_columns():
    # With this many rows to a cell, no coarser bins are tried.
    x, y = np.tile(COUNTS[:, :4] // 2, (20, 1)), np.tile(Y, 20)
    left = scipy.stats.entropy(np.bincount(Y))
    for name, oracle in {
        "entropy": lambda x, y: scipy.stats.entropy(np.bincount(cells(x))),
        "mutual_information": lambda x, y: information(cells(x), y),
        "conditional_entropy": lambda x, y: left - information(cells(x), y),
    }.items():
        assert_subsets_score(name, x, y, oracle)
        singles = [oracle(COUNTS[:, [column]], Y) for column in range(6)]
        assert_allclose(alone(name, COUNTS, Y).scores_, singles)
    gain, remaining = (alone(name, X, Y) for name in ("mutual_information", "conditional_entropy"))
    assert_array_equal(gain.support_, remaining.support_)


def test_continuous_values_fall_in_bins_of_equal_counts():
    def deciles(values):
        return np.argsort(np.argsort(values)) // 20

    expected = [information(deciles(column), deciles(NUMBERS)) for column in X.T]
    assert_allclose(alone("mutual_information", X, NUMBERS).scores_, expected)


def test_mrmr_follows_the_published_greedy_rule():
    x, chosen = np.column_stack([COUNTS, COUNTS[:, 1]]), []

    def gain(column):
        overlaps = [information(x[:, column], x[:, other]) for other in chosen]
        return information(x[:, column], Y) - np.mean(overlaps or [0])

    for size in range(1, 5):
        chosen.append(max((column for column in range(7) if column not in chosen), key=gain))
        found = FilterSelector("mrmr", n_features=size).fit(x, Y)
        assert found.get_support(indices=True).tolist() == sorted(chosen)


@pytest.mark.parametrize(
    ("x", "y", "measure"),
    [
        (COUNTS, Y, uncertainty),
        (X, NUMBERS, lambda one, other: abs(np.corrcoef(one, other)[0, 1])),
    ],
)
def test_cfs_is_halls_merit(x, y, measure):
    def merit(x, y):
        overlap = sum(measure(one, other) for one in x.T for other in x.T)
        return sum(measure(column, y) for column in x.T) / np.sqrt(overlap)

    assert_subsets_score("cfs", x, y, merit)


def test_relief_follows_the_papers_loops():
    x = X / np.ptp(X, axis=0)
    order = np.argsort(cdist(x, x), axis=1)[:, 1:]
    weights, shares = np.zeros(6), np.bincount(Y) / 200
    for row, near in enumerate(order):
        for label in range(3):
            gap = np.abs(x[near[Y[near] == label][:10]] - x[row]).mean(axis=0) / 200
            weights += -gap if label == Y[row] else gap * shares[label] / (1 - shares[Y[row]])
    assert_allclose(alone("relief", X, Y).scores_, weights)

    gaps = np.abs(x[order[:, :10]] - x[:, None]).reshape(-1, 6)
    unlike = np.abs(NUMBERS[order[:, :10]] - NUMBERS[:, None]).ravel() / np.ptp(NUMBERS)
    expected = np.average(gaps, 0, unlike) - np.average(gaps, 0, 1 - unlike)
    assert_allclose(alone("relief", X, NUMBERS).scores_, expected)


@pytest.mark.parametrize("name", [kind.name for kind in FILTERS])
def test_constant_columns_score_nothing_and_infinite_values_are_refused(name):
    x = np.column_stack([np.full(200, 0.1), COUNTS])
    fitted = alone(name, x, Y)
    assert np.isfinite(fitted.scores_).all() and (name == "cosine" or not fitted.support_[0])
    x[7, 2] = np.inf
    with pytest.raises(DataError, match="row 7, column 2"):
        alone(name, x, Y)


@given(st.sampled_from([kind.name for kind in FILTERS]), st.integers(20, 200), st.integers(1, 2))
def test_chunking_threads_and_sparsity_change_no_score(name, rows, threads):
    x = np.maximum(X, 0)
    expected = alone(name, x, Y).scores_
    with dimpipe.settings(threads=threads):
        for other in (da.from_array(x, (rows, 4)), scipy.sparse.csr_array(x)):
            assert_allclose(alone(name, other, Y).scores_, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (("variance", "forward", 2), 'Use "search: rank", or one of "euclidean"'),
        (("mrmr", "rank", 2), 'Use one of "exhaustive", "forward"'),
        (("relief",), "Give n_features a number"),
    ],
)
def test_a_senseless_pairing_is_refused_with_those_that_work(parameters, message):
    with pytest.raises(JobError, match=message):
        FilterSelector(*parameters).checked()


def test_a_sample_is_drawn_from_all_the_rows_and_reported():
    x = np.column_stack([np.arange(200) > 150, X[:, 0] / 9])
    with pytest.warns(UserWarning, match="a sample of 40 of the 200 rows"):
        assert FilterSelector("variance", n_features=1, max_rows=40).fit(x).support_[0]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_common_value_does_not_hide_those_on_either_side(sign):
    x = np.zeros((400, 2))
    x[:40, 0] = sign * np.linspace(-1, 1, 40)
    y = sign * x[:, 0] < 0
    expected = information(np.sign(x[:, 0]), y)
    assert_allclose(alone("mutual_information", x, y).scores_, [expected, 0])


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1, 1.7e9), (1e40, 0)])
def test_a_trees_importances_do_not_depend_on_units(unit, origin):
    assert_allclose(alone("tree", X * unit + origin, Y).scores_, alone("tree", X, Y).scores_)


@pytest.mark.parametrize(("criterion", "y"), [("mrmr", Y), ("cfs", Y), ("cfs", NUMBERS)])
def test_a_constant_column_is_not_chosen_for_overlapping_nothing(criterion, y):
    x = np.column_stack([np.zeros(200), X, np.full(200, 0.1)])
    assert not FilterSelector(criterion, n_features=6).fit(x, y).support_[[0, -1]].any()


@pytest.mark.parametrize("criterion", ["mutual_information", "mrmr", "entropy"])
def test_sparse_values_of_either_sign_are_binned_as_dense_ones_are(criterion):
    x = np.where(np.abs(X) > 1, X, 0)
    dense, sparse = (
        FilterSelector(criterion, "genetic", 3, max_evaluations=15).fit(one, Y)
        for one in (x, scipy.sparse.csr_array(x))
    )
    assert_allclose(sparse.tried_scores_, dense.tried_scores_)


@pytest.mark.parametrize("value", [-1, 1])
def test_a_rare_value_that_the_edges_missed_is_still_set_apart(value):
    missed = np.setdiff1d(np.arange(5100), draw_rows(5100, 5000, seed=0))[0]
    x, y = np.zeros((5100, 2)), np.arange(5100) == missed
    x[y, 1] = value
    fitted = alone("mutual_information", x, y)
    assert fitted.n_samples_binned_ == 5000
    assert_allclose(fitted.scores_, [0, information(y, y)])


def test_mrmr_of_any_subset_is_its_relevance_less_its_mean_overlap():
    def merit(x):
        overlap = sum(information(*pair) for pair in combinations(x.T, 2))
        return sum(information(column, Y) for column in x.T) - overlap / 2

    fitted = FilterSelector("mrmr", "exhaustive", 3).fit(COUNTS, Y)
    assert_allclose(fitted.tried_scores_, [merit(COUNTS[:, one]) for one in fitted.subsets_])


def test_chi2_does_not_overflow():
    expected = 1e200 * alone("chi2", COUNTS, Y).scores_
    assert_allclose(alone("chi2", 1e200 * COUNTS, Y).scores_, expected)
