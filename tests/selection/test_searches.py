from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

from dimpipe import FilterSelector, WrapperSelector
from dimpipe.errors import JobError
from dimpipe.selection.search.selector import SEARCHES
from dimpipe.selection.search.trials import SearchOver, Stopping, Trials

CV = KFold(3, shuffle=True, random_state=0)


def regression(columns=12, rows=150):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, columns)) @ (np.eye(columns) + random.random(columns) / 3)
    return x, x[:, [1, 4, 7]] @ [3, -2, 1] + random.standard_normal(rows)


def test_exhaustive_equals_brute_force_with_scikit_learn():
    x, y = regression()
    expected = {
        subset: np.mean(
            [
                Ridge().fit(x[a][:, subset], y[a]).score(x[b][:, subset], y[b])
                for a, b in CV.split(x)
            ]
        )
        for size in (2, 3)
        for subset in combinations(range(12), size)
    }
    plain = {"ridge": {"standardize": False}}
    found = WrapperSelector(plain, "exhaustive", {"from": 2, "to": 3}, CV).fit(x, y)
    assert list(map(tuple, found.subsets_)) == list(expected)
    assert_allclose(found.tried_scores_, list(expected.values()), atol=1e-10)
    assert tuple(found.get_support(indices=True)) == max(expected, key=expected.get)


def test_a_hopeless_exhaustive_search_is_refused_with_its_count():
    with pytest.raises(JobError, match="75,394,027,566 subsets"):
        WrapperSelector(search="exhaustive", n_features=10).fit(*regression(60))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_sequential_searches_find_scikit_learns_subset(direction):
    x, y = regression(9)
    theirs = SequentialFeatureSelector(Ridge(), n_features_to_select=5, direction=direction, cv=CV)
    ours = WrapperSelector("ridge", direction, 5, CV)
    assert_array_equal(ours.fit(x, y).support_, theirs.fit(x, y).support_)


def test_floating_escapes_a_first_choice_that_later_ones_make_needless():
    random = np.random.default_rng(0)
    x = random.standard_normal((500, 8))
    y = x[:, 1:4].sum(axis=1) + 0.1 * (x[:, 4] + random.standard_normal(500))
    x[:, 0] = y + 0.7 * x[:, 0]
    assert WrapperSelector("linear", "forward", 4).fit(x, y).support_[0]
    floating = WrapperSelector("linear", {"forward": {"floating": True}}, 4).fit(x, y)
    assert floating.get_support(indices=True).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("sizes", [(3, 3), (2, 6), (1, 7)])
@pytest.mark.parametrize("forced", [(), (2, 5)])
@pytest.mark.parametrize("kind", [*SEARCHES, "floating", "adaptive"])
def test_no_subset_is_scored_twice_or_lacks_a_forced_column(kind, forced, sizes):
    special = {"floating": SEARCHES[3](floating=True), "adaptive": SEARCHES[4](adaptive=True)}
    asked = []

    def criterion(subsets):
        asked.extend(subsets)
        return np.array([[np.sin(np.sum(np.square(subset)))] for subset in subsets])

    trials = Trials(criterion, 7, forced, Stopping(max(sizes[0], len(forced)), sizes[1], 200))
    (special.get(kind) or kind()).run(trials, np.random.default_rng(0))
    assert len(set(asked)) == len(asked) == len(trials)
    assert all(subset and set(forced) <= set(subset) for subset in asked)
    assert sizes[0] <= len(trials.winner(parsimonious=False).subset) <= sizes[1]


def test_a_budget_and_a_lack_of_gain_each_stop_a_search():
    trials = Trials(lambda subsets: np.ones((len(subsets), 1)), 9, (), Stopping(1, 9, 4))
    with pytest.raises(SearchOver):
        trials.score([column] for column in range(9))
    assert len(trials) == 4
    patient = WrapperSelector(n_features={"from": 1, "to": 12}, patience=2, tol=0.01)
    assert patient.fit(*regression()).sizes_.max() <= 6 and patient.stopped_by_ == "patience"
    with pytest.raises(JobError, match="ran out at 2 columns"):
        WrapperSelector(n_features=5, max_evaluations=20).fit(*regression())
    with pytest.warns(UserWarning, match="cut the backward search of 20 subsets short"):
        WrapperSelector(search="backward", max_evaluations=20).fit(*regression())


@pytest.mark.parametrize("search", ["forward", "backward", "exhaustive", "genetic"])
def test_auto_keeps_the_smallest_subset_within_one_standard_error(search):
    found = WrapperSelector(search=search).fit(*regression())
    best = found.best_scores_.argmax()
    enough = found.best_scores_ >= found.best_scores_[best] - found.best_errors_[best]
    assert found.n_features_ == found.sizes_[enough].min()
    assert found.get_support(indices=True).tolist() == [1, 4, 7]


def interacting(seed):
    """Four pairs among 60 columns. Each pair's large shared noise cancels only with both."""
    random = np.random.default_rng(seed)
    x, signals = random.standard_normal((400, 60)), random.standard_normal((400, 4))
    first, second = random.permutation(60)[:8].reshape(2, 4)
    x[:, second] *= 1.5
    x[:, first] = signals + x[:, second]
    return x, signals.sum(axis=1) + 0.5 * random.standard_normal(400)


def best_scores(search):
    options = {"search": search, "n_features": 8, "cv": 3, "max_evaluations": 1000}
    fits = (WrapperSelector(**options, random_state=at).fit(*interacting(at)) for at in range(10))
    return np.array([fit.search_score_ for fit in fits])


def test_each_guided_search_beats_random_at_the_same_budget():
    blind = best_scores("random")
    adaptive = {"random": {"adaptive": True}}
    for search in ["genetic", "ant_colony", "particle_swarm", "annealing", adaptive]:
        scores = best_scores(search)
        assert scores.mean() > blind.mean() + 0.05 and (scores > blind).sum() >= 8, search


def test_a_tie_goes_to_the_first_column():
    x, y = regression()
    x = np.column_stack([x, x[:, 1] * 3 + 1])
    for selector in (
        FilterSelector("f_test", n_features=1),
        WrapperSelector("linear", n_features=1),
    ):
        assert selector.fit(x, x[:, 1] + y / 99).get_support(indices=True).tolist() == [1]
