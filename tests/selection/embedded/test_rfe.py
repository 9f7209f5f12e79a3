"""Recursive feature elimination, and the importances and fits that Boruta shares with it."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.ensemble import (
    AdaBoostRegressor,
    HistGradientBoostingClassifier,
    RandomForestRegressor,
)
from sklearn.feature_selection import RFE, RFECV
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.tree import DecisionTreeRegressor

import dimpipe
from dimpipe.engine.journal import Journal
from dimpipe.engine.session import using
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.selection.embedded.estimator_fits import EstimatorFits

RANDOM = np.random.default_rng(0)
X = scale(RANDOM.normal(size=(300, 12)) + RANDOM.normal(size=(300, 1)))
Y = X[:, [1, 4, 7]] @ [3, -2, 1.5] + RANDOM.normal(size=300)
ONE_AT_A_TIME = {"rfe": {"step": 0.01}}


def rfe(learner, n_features="auto", **parameters):
    return dimpipe.EmbeddedSelector(learner, n_features, **{"method": "rfe"} | parameters)


def kept(selector):
    return selector.get_support(indices=True).tolist()


@pytest.mark.parametrize("model", [Ridge(), DecisionTreeRegressor(random_state=0)])
def test_it_keeps_what_scikit_learn_does(model):
    fitted = rfe(model, 5, method=ONE_AT_A_TIME).fit(X, Y)
    assert_array_equal(fitted.support_, RFE(model, n_features_to_select=5).fit(X, Y).support_)


def test_each_fold_eliminates_by_its_own_training_rows_as_in_rfecv():
    y = RANDOM.normal(size=300)
    tree = DecisionTreeRegressor(random_state=0)
    fitted = rfe(tree, {"from": 3, "to": 12}, method=ONE_AT_A_TIME, cv=KFold(3)).fit(X, y)
    expected = RFECV(tree, min_features_to_select=3, cv=KFold(3)).fit(X, y)
    assert_allclose(fitted.best_scores_, expected.cv_results_["mean_test_score"])
    assert_array_equal(fitted.support_, expected.support_)


@pytest.mark.parametrize("learner", ["ridge", LinearRegression(), KNeighborsRegressor()])
def test_auto_finds_the_planted_size(learner):
    fitted = rfe(learner).fit(X, Y)
    assert kept(fitted) == [1, 4, 7]
    assert (fitted.importance_ == "permutation") == isinstance(learner, KNeighborsRegressor)


def test_units_do_not_matter_to_a_linear_model_and_included_columns_stay():
    x = X * 10.0 ** np.arange(-6, 6)[::-1]
    assert kept(rfe("ridge", 4, include=[9]).fit(x, Y)) == [1, 4, 7, 9]
    assert kept(rfe("logistic", 2).fit(x, Y > 0)) == [1, 4]
    assert kept(rfe(LinearRegression(), 3).fit(X * 10.0 ** (np.arange(12) % 3), Y)) == [1, 4, 7]


def test_permutation_costs_a_linear_model_twice_each_squared_weight():
    x = np.random.default_rng(1).normal(size=(18_000, 3))
    options = {"importance": "permutation", "scoring": "neg_mean_squared_error"}
    fitted = rfe(LinearRegression(), 3, **options).fit(x, x @ [3, 2, 1])
    assert_allclose(fitted.scores_, [18, 8, 2], rtol=0.05)


def test_a_category_is_one_column_and_its_many_levels_do_not_fool_permutation():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"flag": random.integers(0, 2, 600)})
    for name, count in {"junk": 40, "kind": 3}.items():
        frame[name] = pd.Categorical(random.integers(0, count, 600).astype(str))
    frame["y"] = 0.6 * frame.flag + 1.5 * (frame.kind == "1") + random.normal(size=600)
    data = dimpipe.read(frame, target="y", categorical="auto")
    forest = RandomForestRegressor(10, min_samples_leaf=3)
    assert rfe(forest, 2).fit(data).selected_.tolist() == ["flag", "kind"]
    assert "junk" in rfe(forest, 2, importance="own").fit(data).selected_


def test_a_column_that_only_names_the_group_is_dropped():
    random = np.random.default_rng(0)
    groups = np.arange(600) // 15
    x = np.column_stack([random.normal(size=40)[groups], random.normal(size=600)])
    y = x[:, 1] + 1.5 * random.normal(size=40)[groups]
    assert kept(rfe(RandomForestRegressor(10), 1).fit(x, y)) == [0]
    assert kept(rfe(RandomForestRegressor(10), 1).fit(x, y, groups=groups)) == [1]


@pytest.mark.parametrize("importance", ["own", "permutation"])
def test_weights_decide_whose_column_is_kept(importance):
    first = np.arange(300) < 100
    y, selector = np.where(first, X[:, 0], X[:, 1]), rfe("ridge", 1, importance=importance)
    assert kept(selector.fit(X, y)) == [1]
    assert kept(selector.fit(X, y, sample_weight=np.where(first, 20.5, 1))) == [0]


@pytest.mark.parametrize(
    "model",
    [HistGradientBoostingClassifier(max_iter=5), make_pipeline(SimpleImputer(), Ridge())],
)
def test_gaps_reach_the_estimator_and_the_output(model):
    x = X[:, :5].copy()
    x[::7, 1] = np.nan
    assert_array_equal(rfe(model, 1).fit_transform(x, (Y > 0) * 1), x[:, [1]])


def test_a_clusterer_needs_no_target():
    x = X[:, :5].copy()
    x[::2, 3] += 20
    assert kept(rfe(KMeans(2), 1).fit(x)) == [3]


@pytest.mark.parametrize("importance", ["own", "permutation"])
def test_wide_sparse_rows_give_the_answer_of_dense_ones(importance):
    x = scipy.sparse.random_array((150, 510), density=0.1, format="csr", rng=0)
    y, method = x[:, [3, 400]] @ np.array([5, 3]), {"rfe": {"step": 0.9}}
    selector = rfe(DecisionTreeRegressor(max_depth=3), 2, method=method, importance=importance)
    assert kept(selector.fit(x, y)) == kept(selector.fit(x.toarray(), y)) == [3, 400]


def test_a_sweep_fits_once_and_gives_what_each_size_would(tmp_path, monkeypatch):
    y = np.random.default_rng(2).normal(size=300)
    np.savez(tmp_path / "x.npz", x=X, y=y)
    tree, fits, fit = DecisionTreeRegressor(max_depth=5), [], EstimatorFits.fit
    monkeypatch.setattr(EstimatorFits, "fit", lambda *all: fits.append(1) or fit(*all))

    def scores(sizes):
        job = {
            "input": {"path": tmp_path / "x.npz", "array": "x", "target": "y"},
            "steps": [{"select_embedded": {"learner": tree}}],
            "sweep": {"select_embedded.n_features": sizes},
            "evaluate": {"test": 0.3},
            "output": tmp_path / "out",
        }
        rows = dimpipe.run(job, overwrite=True).manifest["evaluation"]["rows"]
        return [row["score"] for row in rows]

    together, count = scores([2, 5, 8]), len(fits)
    assert together == [scores([size])[0] for size in (2, 5, 8)]
    assert count <= 2 * 7  # from 12 columns to 2, in the evaluation and for the result


@pytest.mark.parametrize("method", ["rfe", "boruta"])
def test_threads_and_workers_change_nothing(method, cluster):
    selector = rfe(RandomForestRegressor(3, max_depth=3), method=method)
    with dimpipe.settings(threads=1):
        expected = selector.fit(X, Y).scores_
    with dimpipe.settings(threads=3):
        assert_array_equal(selector.fit(X, Y).scores_, expected)
    with cluster.as_current():
        assert_array_equal(selector.fit(X, Y).scores_, expected)


@pytest.mark.parametrize("method", ["rfe", "boruta"])
def test_a_second_run_takes_its_fits_from_the_journal(method, tmp_path, monkeypatch):
    selector = rfe(DecisionTreeRegressor(max_depth=3), method=method)
    with using(journal=(journal := Journal(tmp_path))):
        expected = selector.fit(X, Y).scores_
    journal.flush()
    monkeypatch.setattr(EstimatorFits, "fit", None)
    with using(journal=Journal(tmp_path)):
        assert_array_equal(selector.fit(X, Y).scores_, expected)


def test_a_forest_that_cannot_fit_is_refused_before_it_grows():
    x = np.random.default_rng(0).normal(size=(50_000, 2))
    with dimpipe.settings(memory="1GB"), pytest.raises(BudgetError, match="max_rows"):
        rfe(RandomForestRegressor(1000), 1).fit(x, x[:, 0])


@pytest.mark.parametrize(
    ("learner", "parameters", "error", "message"),
    [
        ("lasso", {}, JobError, "rfe cannot refit lasso"),
        (Ridge(), {"method": "penalty"}, JobError, "no penalty path"),
        ("ridge", {"method": None, "importance": "own"}, JobError, "is for rfe and boruta"),
        (KNeighborsRegressor(), {"importance": "own"}, JobError, "no feature_importances_"),
        (AdaBoostRegressor(KNeighborsRegressor(), n_estimators=2), {}, DataError, "no importances"),
        (DecisionTreeRegressor(max_depth=-1), {}, DataError, "failed on the columns.*max_depth"),
    ],
)
def test_mistakes_are_explained(learner, parameters, error, message):
    with pytest.raises(error, match=message):
        rfe(learner, 2, **parameters).fit(X, Y)
