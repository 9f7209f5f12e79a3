"""Rows that are sorted by a date get ordered folds, unless the job says otherwise."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.learners.by_date import ByDate, default_splitter
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Holdout, Shuffled
from dimpipe.learners.target import Target
from tests.bands import set_band

DAYS = np.datetime64("2020-01-01") + np.arange(300)
FIVE = Shuffled()


def splits(dates, y=None, usual=FIVE, **labels):
    """Each fold's training and test rows, or None if they are shuffled."""
    data = as_dataset(np.zeros((len(dates), 1)))
    data = replace(data, source_obs=Annotations({"day": Annotation(dates)}), target=y, **labels)
    target = None if y is None else Target.of(data, "knn")
    if not isinstance(splitter := default_splitter(usual, data, target), ByDate):
        return None
    folds = splitter.folds(Labels.of(data, target, 0))
    sides = folds.training, folds.testing
    return [[np.flatnonzero(side(at)).tolist() for side in sides] for at in range(len(folds))]


def test_distinct_dates_give_scikit_learns_time_series_split():
    expected = [[side.tolist() for side in pair] for pair in TimeSeriesSplit().split(DAYS[:257])]
    assert splits(DAYS[:257]) == expected


@given(st.integers(0, 99), st.integers(3, 300), st.booleans(), st.sampled_from([FIVE, Holdout()]))
def test_every_test_date_is_later_than_every_training_date(seed, days, falling, usual):
    random = np.random.default_rng(seed)
    dates = np.sort(random.choice(DAYS[:days], 400))[:: -1 if falling else 1].copy()
    dates[random.random(400) < 0.05] = np.datetime64("NaT")
    with pytest.MonkeyPatch.context() as patch:
        set_band(patch, 7)
        found = splits(dates, usual=usual)
    for train, test in found:
        assert np.nanmax(dates[train]) < np.nanmin(dates[test])
    assert sum(map(len, found[-1])) == 400


@pytest.mark.parametrize(
    ("dates", "labels"),
    [
        (np.tile(DAYS[:100], 3), {}),
        (DAYS[:1].repeat(300), {}),
        (DAYS[:2].repeat([299, 1]), {}),
        (np.where(np.arange(300) % 100, np.datetime64("NaT"), DAYS), {}),
        (DAYS, {"groups": np.arange(300) % 10}),
        (DAYS, {"y": np.repeat(["b", "c", "a"], 100)}),
        (DAYS, {"y": np.linspace(5, 0, 300)}),
    ],
    ids=["unsorted", "one date", "one late row", "few dates", "groups", "by class", "by number"],
)
def test_other_rows_are_shuffled(dates, labels):
    assert splits(dates, **labels) is None


def test_no_fold_trains_on_one_class():
    y = np.isin(np.arange(300), [120, 170, 220, 270])
    assert_array_equal([len(train) for train, _ in splits(DAYS, y)], [150, 200, 250])


@pytest.fixture(params=[1, -1], ids=["rising", "falling"])
def walks(tmp_path, request):
    """A job on random walks, of which the target is one more."""
    values = np.random.default_rng(0).normal(size=(300, 13)).cumsum(axis=0)
    table = pd.DataFrame(values, columns=[*"abcdefghijkl", "y"]).assign(day=DAYS.astype(str))
    table[:: request.param].to_csv(tmp_path / "walks.csv", index=False)
    return {"input": {"path": tmp_path / "walks.csv", "target": "y"}, "output": tmp_path / "out"}


@pytest.mark.parametrize("evaluate", [{}, {"test": 0.3}, {"cv": 5}], ids=str)
def test_random_walks_show_skill_only_if_shuffling_is_asked_for(walks, evaluate):
    result = dimpipe.run(walks | {"steps": [{"pca": {"n_components": 8}}], "evaluate": evaluate})
    score, shuffled = result.manifest["evaluation"]["rows"][0]["score"], "cv" in evaluate
    assert score > 0.5 if shuffled else score < 0
    assert ('sorted by "day"' in " ".join(result.manifest["evaluation"]["findings"])) != shuffled


@pytest.mark.parametrize("kind", [dimpipe.WrapperSelector, dimpipe.EmbeddedSelector])
@pytest.mark.filterwarnings("ignore")
def test_a_selectors_own_folds_follow_the_dates(walks, kind):
    data = dimpipe.read(**walks["input"])
    ordered, shuffled = kind().fit(data), kind(cv=5).fit(data)
    assert ordered.n_features_ < shuffled.n_features_
    assert 'sorted by "day"' in " ".join(ordered.findings())
    assert "sorted by" not in " ".join(shuffled.findings())
