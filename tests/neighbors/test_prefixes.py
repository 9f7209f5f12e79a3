import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsRegressor

from dimpipe.base.inputs import as_dataset
from dimpipe.learners.choices import Knn
from dimpipe.learners.folds import Folds
from dimpipe.learners.knn.scorer import score_prefixes
from dimpipe.learners.target import Target
from dimpipe.neighbors import PrefixSearch, prefixes
from dimpipe.neighbors.prefixes import BlockIndex
from dimpipe.stats.columns import StackedRows


@given(
    st.integers(5, 300),
    st.sets(st.integers(1, 12), min_size=1),
    st.integers(1, 5),
    st.sampled_from([2, 5, 1000]),
)
def test_both_searches_agree_with_a_stable_sort_however_many_ties(rows, sizes, count, levels):
    random, sizes = np.random.default_rng(rows), np.array(sorted(sizes))
    train, test = (random.integers(levels, size=(sizes[-1], n)) for n in (rows, 9))
    distances = np.cumsum((test.T[:, :, None] - train) ** 2, axis=1)[:, sizes - 1]
    expected = np.sort(np.argsort(distances, kind="stable")[..., :count])
    train, test = 0.1 * train, 0.1 * test  # so that ties hold only to rounding
    assert_array_equal(PrefixSearch(rows, 9, sizes, count).run(train, test, np.sort), expected)
    found = BlockIndex.of(train).search(test.T.copy(), sizes, count)
    assert_array_equal(np.sort(found), expected)


@pytest.mark.parametrize("few", [0, 10**9])
def test_growing_scores_are_those_of_scikit_learn_at_each_size(monkeypatch, few):
    monkeypatch.setattr(prefixes, "_MAX_NUMPY_DIFFERENCES", few)
    random = np.random.default_rng(0)
    x, order, sizes = random.standard_normal((900, 10)), random.permutation(10), range(10, 0, -1)
    y, learner = x[:, order[:3]].sum(axis=1), Knn(n_neighbors=3)
    rows, folds = StackedRows((as_dataset(x[:500]), as_dataset(x[500:]))), np.arange(900) >= 500
    problem = learner.problem(rows, Target(y), Folds.holding_out(folds), None, 0)
    expected = [
        KNeighborsRegressor(3).fit(part[:500], y[:500]).score(part[500:], y[500:])
        for part in (x[:, order[:size]] for size in sizes)
    ]
    assert_allclose(score_prefixes(problem, order, sizes, 3).values[:, 0], expected)
