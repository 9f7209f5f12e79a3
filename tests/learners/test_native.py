"""Estimators get gaps and categories as they are, and a clusterer needs no target."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import silhouette_score
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dimpipe
from dimpipe.errors import DataError, JobError

FOLDS = KFold(2)


def table(rows=400):
    random = np.random.default_rng(0)
    level, x = random.integers(0, 12, rows), random.normal(size=(rows, 2))
    gap = random.random(rows) < 0.3
    y = np.cos(2.0 * level) + 2 * gap + 0.1 * random.normal(size=rows)
    x[gap, 0] = np.nan
    kind = pd.Categorical([f"k{one:02}" for one in level])
    return pd.DataFrame({"gappy": x[:, 0], "kind": kind, "noise": x[:, 1]}), y


def boosting(library):
    if library == "sklearn":
        return HistGradientBoostingRegressor(max_iter=5, max_depth=2, learning_rate=0.5)
    return pytest.importorskip("lightgbm").LGBMRegressor(
        n_estimators=5, num_leaves=4, min_data_per_group=5, learning_rate=0.5, n_jobs=1, verbose=-1
    )


@pytest.mark.parametrize("library", ["sklearn", "lightgbm"])
def test_boosting_scores_as_it_does_on_the_frame_itself(library):
    (frame, y), model = table(), boosting(library)
    data = dimpipe.read(frame.assign(y=y), target="y", categorical="auto")
    selector = dimpipe.WrapperSelector(model, n_features=2, cv=FOLDS).fit(data)
    assert selector.selected_.tolist() == ["gappy", "kind"]
    expected = cross_val_score(model, frame[["gappy", "kind"]], y, cv=FOLDS).mean()
    assert_allclose(selector.search_score_, expected, rtol=1e-6)


def test_an_evaluation_gives_boosting_the_gaps_and_categories(tmp_path):
    (frame, y), model = table(), boosting("sklearn")
    frame.assign(y=y)[:300].to_parquet(tmp_path / "train.parquet")
    frame.assign(y=y)[300:].to_parquet(tmp_path / "test.parquet")
    job = {
        "input": {"path": tmp_path / "train.parquet", "target": "y", "categorical": "auto"},
        "steps": [{"select_wrapper": {"learner": model, "n_features": 2, "cv": 2}}],
        "evaluate": {"test": str(tmp_path / "test.parquet")},
        "output": tmp_path / "out",
    }
    [kept, _] = dimpipe.run(job).manifest["evaluation"]["rows"]
    x = frame[["gappy", "kind"]]
    assert_allclose(kept["score"], model.fit(x[:300], y[:300]).score(x[300:], y[300:]), rtol=1e-6)


def test_a_pipeline_that_imputes_gets_gaps_and_they_pass_to_the_output():
    frame, y = table()
    x = frame[["noise", "gappy"]].to_numpy()
    model = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True), Ridge())
    selector = dimpipe.WrapperSelector(model, n_features=1, cv=FOLDS)
    assert_array_equal(selector.fit_transform(x, y), x[:, 1:])
    assert_allclose(selector.search_score_, cross_val_score(model, x[:, 1:], y, cv=FOLDS).mean())


def test_a_pipeline_that_does_not_impute_is_told_where_the_gap_is():
    frame, y = table()
    selector = dimpipe.WrapperSelector(make_pipeline(StandardScaler(), Ridge()), n_features=1)
    with pytest.raises(DataError, match=r'column "gappy": the value is NaN or missing'):
        selector.fit(frame[["noise", "gappy"]], y)


def test_a_clusterer_is_scored_by_its_silhouette_unless_a_scoring_compares_it_with_a_target():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(120, 3)), random.integers(0, 2, 120)
    x[:, 1] += 20 * random.integers(0, 2, 120)
    x[:, 2] += 5 * y
    model = KMeans(2, random_state=0)
    selector = dimpipe.WrapperSelector(model, n_features=1, cv=FOLDS).fit(x)
    expected = [
        silhouette_score(x[test, 1:2], model.fit(x[train, 1:2]).predict(x[test, 1:2]))
        for train, test in FOLDS.split(x)
    ]
    assert_allclose(selector.search_score_, np.mean(expected))
    selector.set_params(scoring="adjusted_rand_score").fit(x, y)
    assert selector.get_support(indices=True).tolist() == [2]
    with pytest.raises(JobError, match="cannot be scored by silhouette"):
        selector.set_params(learner=Ridge(), scoring="silhouette").fit(x, y)
