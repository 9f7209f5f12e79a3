"""Folds, samples and scores of more rows than may be held, here with that limit lowered."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score

from dimpipe.base.inputs import as_dataset, with_labels
from dimpipe.errors import DataError
from dimpipe.learners.choices import Lda
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Holdout, Ordered, PerClass, Shuffled
from dimpipe.learners.target import Target, sample_mask
from dimpipe.stats.columns import StackedRows
from dimpipe.stats.duplicates import count_copies, find_duplicates
from dimpipe.storage.labels import StoredLabels

ROWS = 150_000
RANDOM = np.random.default_rng(0)
# The last class has 7 rows, far apart.
CODES = np.where(np.arange(ROWS) % 21_500 == 9, 2, RANDOM.random(ROWS) < 0.1).astype(np.int8)
TARGET = Target(StoredLabels.of(CODES), np.arange(3))


@pytest.fixture(autouse=True)
def _few_rows_are_long(monkeypatch):
    monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 20_000)


def parts(splitter, groups=None, seed=0, duplicates=None):
    part = splitter.folds(Labels("X", ROWS, TARGET, groups, seed, duplicates)).part
    assert isinstance(part, StoredLabels)
    return part[:]


def by_class(part):
    return np.array([np.bincount(part[one == CODES], minlength=part.max() + 1) for one in range(3)])


def test_folds_are_stratified_exactly_and_drawn_by_the_seed():
    part = parts(Shuffled())
    assert np.ptp(by_class(part), axis=1).max() <= 1 and np.ptp(np.bincount(part)) <= 1
    assert_array_equal(part, parts(Shuffled()))
    for other in (parts(Shuffled(), seed=1), np.roll(part, 1), np.roll(part, 5)):
        assert np.mean(part == other) == pytest.approx(0.2, abs=0.01)


def test_holdouts_and_samples_take_their_share_of_each_class():
    sizes = np.bincount(CODES)
    assert_array_equal(by_class(parts(Holdout()))[:, 1], np.rint(sizes / 5))
    assert by_class(parts(PerClass(per_class=6)))[:, 1].tolist() == [6, 6, 6]
    mask = sample_mask(ROWS, TARGET, 1000, 0, floor=150)[:]
    assert np.bincount(CODES[mask]).tolist() == [843, 150, 7]


@pytest.mark.parametrize("count", [5, 60_000])
@pytest.mark.parametrize("splitter", [Shuffled(), Holdout()])
def test_a_group_lies_in_one_fold_however_many_there_are(splitter, count):
    numbers = np.random.default_rng(1).permutation(ROWS) % count
    part = parts(splitter, StoredLabels.of(numbers))
    assert len(np.unique(numbers * 5 + part)) == count
    assert_allclose(np.bincount(part)[1:] / ROWS, 0.2, atol=0.01)


def test_folds_within_the_training_groups_are_drawn_anew():
    groups = StoredLabels(np.arange, ROWS)
    trained = groups[parts(Shuffled(), groups) > 0]
    inner = Shuffled().folds(Labels("X", len(trained), None, trained, 0)).part[:]
    assert_allclose(np.bincount(inner) / len(inner), 0.2, atol=0.01)


def test_ordered_folds_are_those_of_rows_in_memory(monkeypatch):
    groups = np.arange(ROWS) // 7
    found = [parts(Ordered(gap=3), one) for one in (None, StoredLabels.of(groups))]
    with pytest.raises(DataError, match="interleaved"):
        parts(Ordered(), StoredLabels.of(groups % 21_000))
    monkeypatch.undo()
    for part, one in zip(found, (None, groups), strict=True):
        assert_array_equal(part, Ordered(gap=3).folds(Labels("X", ROWS, None, one, 0)).part)


def test_copies_share_a_fold_and_rows_that_are_simply_common_do_not():
    x = np.random.default_rng(2).standard_normal((ROWS, 2))
    assert find_duplicates(as_dataset(x)) is None
    assert find_duplicates(as_dataset(np.sign(x))) is None
    x[100_000:120_000], x[120_000:] = x[:20_000], 0
    duplicates = find_duplicates(as_dataset(x))
    part = parts(Shuffled(), duplicates=duplicates)
    assert_array_equal(part[100_000:120_000], part[:20_000])
    assert_allclose(np.bincount(part[120_000:]), 6000, rtol=0.1)
    assert count_copies(duplicates) == pytest.approx(20_000, rel=0.1)


def test_groups_that_hold_copies_of_a_row_share_a_fold_unless_that_joins_them_all():
    groups, copies = np.arange(ROWS) // 3, np.arange(ROWS)
    copies[-9000:] = copies[:9000]
    part = parts(Shuffled(), StoredLabels.of(groups), duplicates=StoredLabels.of(copies))
    assert_array_equal(part[-9000:], part[:9000])
    assert_array_equal(part, part[::3].repeat(3))
    sites = StoredLabels.of(np.random.default_rng(0).integers(10, size=ROWS))
    part = parts(Shuffled(), sites, duplicates=StoredLabels.of(copies))
    assert_array_equal(part, parts(Shuffled(), sites))


@pytest.mark.parametrize(("classes", "signal"), [(2, 1e-3), (2, 3), (3, 1)])
def test_an_area_from_bins_is_that_of_all_the_rows(classes, signal):
    random = np.random.default_rng(3)
    y = random.choice(classes, ROWS, p=[1.02 - 0.02 * classes, *[0.02] * (classes - 1)])
    x = random.standard_normal((ROWS, 2)) + signal * np.eye(3, 2)[y]
    data = with_labels(as_dataset(x), y)
    target = Target.of(data, "lda")
    folds = Holdout(test_size=0.5).folds(Labels.of(data, target, 0))
    scoring = "roc_auc" if classes == 2 else "roc_auc_ovr"
    problem = Lda().problem(StackedRows((data,)), target, folds, scoring, 0)
    train, test = folds.training(0), folds.testing(0)
    proba = LinearDiscriminantAnalysis().fit(x[train], y[train]).predict_proba(x[test])
    expected = roc_auc_score(y[test], proba[:, 1] if classes == 2 else proba, multi_class="ovr")
    assert Lda().scorer(problem).score([(0, 1)]).values.item() == pytest.approx(expected, abs=2e-5)
