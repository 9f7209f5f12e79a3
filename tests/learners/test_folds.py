from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

from dimpipe.base.inputs import as_dataset, with_labels
from dimpipe.errors import DataError, JobError
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Given, Holdout, Latest, Ordered, PerClass, Shuffled
from dimpipe.learners.target import Target

RANDOM = np.random.default_rng(0)


def target_of(y):
    return Target.of(with_labels(as_dataset(np.zeros((len(y), 1))), y), "knn")


def labels(y, groups=None, seed=0):
    return Labels("X", len(y), target_of(y), groups, seed)


def splits(folds):
    masks = [(folds.training(at), folds.testing(at)) for at in range(len(folds))]
    return [[np.flatnonzero(mask).tolist() for mask in pair] for pair in masks]


@given(st.lists(st.integers(1, 30), min_size=3, max_size=6), st.integers(2, 3), st.integers(0, 9))
def test_folds_share_each_class_evenly(sizes, count, seed):
    y = np.repeat(np.arange(len(sizes)), sizes)
    part = Shuffled(n_splits=count).folds(labels(y, seed=seed)).part
    table = np.bincount(y * count + part, minlength=len(sizes) * count).reshape(-1, count)
    assert np.ptp(table, axis=1).max() <= 1 and np.ptp(table.sum(axis=0)) <= 1


def test_the_seed_shuffles_the_rows():
    parts = [Shuffled().folds(labels(np.arange(50) / 7, seed=seed)).part for seed in (0, 0, 1)]
    assert_array_equal(parts[0], parts[1])
    assert (parts[0] != parts[2]).any()


def test_holdouts_take_their_share_of_each_class():
    y = np.repeat(["a", "b", "c"], [50, 30, 20])
    for splitter, counts in [(Holdout(), [10, 6, 4]), (PerClass(per_class=3), [3, 3, 3])]:
        tested = splitter.folds(labels(y)).testing(0)
        assert np.unique(y[tested], return_counts=True)[1].tolist() == counts
    with pytest.raises(DataError, match='class "c" has only 20 rows'):
        PerClass(per_class=20).folds(labels(y))


@pytest.mark.parametrize("splitter", [Shuffled(), Holdout(), PerClass(per_class=2), Ordered()])
def test_a_group_is_never_on_both_sides(splitter):
    groups = np.sort(np.random.default_rng(0).integers(30, size=300))
    for train, test in splits(splitter.folds(labels(groups % 2, groups.astype(str)))):
        assert not set(groups[train]) & set(groups[test])
        assert set(groups[test] % 2) == {0, 1}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Ordered(n_splits=4), TimeSeriesSplit(4)),
        (Ordered(n_splits=3, gap=5), TimeSeriesSplit(3, gap=5)),
        (
            Latest(test_size=0.2, gap=2),
            SimpleNamespace(split=lambda y: [(range(80), range(82, 103))]),
        ),
        (Given(splitter=ShuffleSplit(4, train_size=0.5, random_state=0)), None),
    ],
)
def test_splits_equal_scikit_learns(ours, theirs):
    y = np.arange(103) / 7
    expected = [[sorted(side) for side in pair] for pair in (theirs or ours.splitter).split(y)]
    assert splits(ours.folds(labels(y))) == expected


def test_a_split_that_tests_a_training_row_is_refused():
    with pytest.raises(JobError, match="no row twice"):
        Given(splitter=[([0, 1, 2], [2, 3])]).folds(labels(np.arange(4)))


def test_a_split_of_rows_that_do_not_exist_is_refused():
    with pytest.raises(JobError, match="row numbers under 4"):
        Given(splitter=[([0, 1, 2], [3, 4])]).folds(labels(np.arange(4)))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.arange(400) % 20, 20),
        (np.arange(18, 90).repeat(30), 0),
        (RANDOM.normal(40, 20, 5000).clip(0, 90).astype(int), 0),
        (RANDOM.poisson(4, 3000), 0),
        (RANDOM.negative_binomial(2, 0.2, 50_000).clip(0, 40), 0),
        (np.repeat(np.arange(20), RANDOM.integers(5, 400, 20)), 20),
        (np.repeat(np.arange(20), np.arange(200, 0, -10)), 20),
        (np.repeat(np.arange(1, 6), [10, 20, 80, 200, 120]), 5),
        (np.arange(0, 500, 5).repeat(30), 0),
        (np.array(["a", "b"] * 9, object), 2),
        (np.array([1.0, 2.0] * 9), 2),
        (np.arange(400) ** 2 % 1009, 0),
        (np.arange(15) ** 2, 0),
        (np.array([0.5, 1.5] * 9), 0),
    ],
)
def test_codes_and_text_are_classes_but_ages_counts_and_prices_are_not(y, classes):
    assert target_of(y).n_classes == classes


@pytest.mark.parametrize("y", [[1, np.nan, 2], ["a", None, "b"], ["a", "", "b"]])
def test_a_missing_target_is_refused_with_its_row(y):
    with pytest.raises(DataError, match='row 1: "target" has no value'):
        target_of(y)
