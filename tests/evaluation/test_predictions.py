"""Held-out predictions, and the standard errors that come from each test row's output."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.engine import journal
from dimpipe.evaluation.predictions import SplitPredictions
from dimpipe.evaluation.results import Evaluation
from dimpipe.learners.scoring.jackknife import Outputs
from dimpipe.storage import labels
from tests.evaluation.test_validation import exported, run, scores

RNG = np.random.default_rng(0)
CODES = RNG.choice(3, 1500, p=[0.5, 0.3, 0.2])
X = RNG.normal(size=(1500, 3)) + np.eye(3)[CODES] + [0, 100, 0]
CLASSES, NUMBERS = np.array(["ash", "elm", "oak"])[CODES], X @ [1, 2, 3] + RNG.normal(size=1500)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(id=[f"tree {at}" for at in range(1500)])
ALL = [{"select_filter": {"n_features": 3}}]
BAYES = {"estimator": {"class": "sklearn.naive_bayes.GaussianNB"}}


@pytest.mark.parametrize(
    ("learner", "scoring", "oracle"),
    [
        ("lda", "accuracy", LinearDiscriminantAnalysis(solver="lsqr")),
        ("gaussian_nb", "roc_auc_ovr", GaussianNB()),
        (
            {"logistic": {"standardize": False}},
            "neg_log_loss",
            LogisticRegression(solver="newton-cg", tol=1e-9),
        ),
        ("knn", "accuracy", KNeighborsClassifier()),
        ("knn", "neg_brier_score", KNeighborsClassifier()),
        (BAYES, "precision_macro", GaussianNB()),
        ("linear", "accuracy", RidgeClassifier(1e-9)),
        ("linear", "r2", LinearRegression()),
        ("linear", "neg_mean_absolute_error", LinearRegression()),
        ("knn", "r2", KNeighborsRegressor()),
    ],
)
def test_predictions_are_those_of_a_model_of_the_other_folds(tmp_path, learner, scoring, oracle):
    y = NUMBERS if "Regress" in repr(oracle) and "Logistic" not in repr(oracle) else CLASSES
    frame = FRAME.assign(y=y)[:300]
    rows = exported(
        run(tmp_path, frame, ALL, learner=learner, scoring=scoring, cv=2), "predictions"
    )
    assert sorted(rows.row) == list(range(300))
    assert rows.id.tolist() == frame.id[rows.row].tolist()
    for _, fold in rows.groupby("fold"):
        train, test = np.setdiff1d(range(300), fold.row), X[fold.row]
        expected = oracle.fit(X[train], y[train]).predict(test)
        if y is NUMBERS:
            assert_allclose(fold[["target", "prediction"]].T, [y[fold.row], expected])
            continue
        assert (fold.target == y[fold.row]).all() and (fold.prediction == expected).all()
        if hasattr(oracle, "predict_proba"):
            found = fold[["probability_ash", "probability_elm", "probability_oak"]]
            assert_allclose(found, oracle.predict_proba(test), atol=1e-4)
        else:  # scikit-learn fits -1 and 1
            found = 2 * fold.filter(like="decision_") - 1
            assert_allclose(found, oracle.decision_function(test), atol=1e-6)


def test_predictions_follow_rows_through_filters_weights_and_blocks(tmp_path, small_blocks):
    frame = FRAME.assign(y=CLASSES, w=np.resize([0, 0.5, 2.5], 1500), part=np.arange(1500) % 7)
    source = {"weights": "w", "where": {"part": {"not": 3}}, "exclude": ["part"]}
    steps = [{"filter_rows": {"max_sum": 102}}, *ALL]
    result = run(tmp_path, frame, steps, source, scoring="neg_log_loss", cv=2)
    rows = exported(result, "predictions")
    left = frame[(frame.w > 0) & (frame.part != 3) & (X.sum(axis=1) <= 102)]
    assert sorted(rows.id) == sorted(left.id)
    for found, given in {"id": "id", "target": "y", "weight": "w"}.items():
        assert rows[found].tolist() == frame[given][rows.row].tolist()
    losses = [
        metrics.log_loss(fold.target, fold.filter(like="probability"), sample_weight=fold.weight)
        for _, fold in rows.groupby("fold")
    ]
    assert_allclose(scores(result).score["steps"], -np.mean(losses))
    assert xarray.open_zarr(result.path / "evaluation.zarr").outputs.shape == (len(left), 3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_default_learners_of_wide_data_predict_what_they_score(tmp_path, sparse, task):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.2, (60, 600)).astype(float)
    y = x[:, :50].sum(axis=1) + rng.normal(size=60)
    np.save(tmp_path / "y.npy", y if task == "regression" else (y > np.median(y)).astype(int))
    if sparse:
        scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(x))
    else:
        np.savez(tmp_path / "x.npz", x=x)
    source = {"path": str(tmp_path / "x.npz"), "target": {"path": str(tmp_path / "y.npy")}}
    job = {"input": source, "steps": ["log1p"], "output": tmp_path / "out"}
    result = dimpipe.run(job | {"evaluate": {"test": 0.4}})
    rows, found = exported(result, "predictions"), scores(result).loc["steps"]
    score = metrics.r2_score if task == "regression" else metrics.accuracy_score
    assert_allclose(found.score, score(rows.target, rows.prediction))
    assert found.standard_error > 0


@pytest.mark.parametrize("case", ["folds", "lazy", "separate"])
def test_predictions_carry_the_keep_columns_in_their_own_types(tmp_path, monkeypatch, case):
    if case == "lazy":
        monkeypatch.setattr(labels, "MOST_HELD", 16)
    at = np.arange(90)
    kept = pd.DataFrame(
        {
            "opened": pd.date_range("2024-01-01", periods=90, tz="Asia/Tokyo"),
            "visits": pd.Series(at + 2**60, dtype="Int64").mask(at % 4 == 1),
            "note": pd.Series([f"note {one}" for one in at]).mask(at % 5 == 1),
            "fold": at / 2,
        }
    )
    frame = FRAME[:90].assign(y=CLASSES[:90], w=at % 3, **kept)
    frame.to_parquet(tmp_path / "in.parquet")
    section = {"cv": 2, "repeats": 2}
    if case == "separate":
        frame = frame[:40:-1].reset_index(drop=True).assign(a=0.5)
        frame.to_parquet(tmp_path / "test.parquet")
        section = {"test": str(tmp_path / "test.parquet")}
    source = {"path": str(tmp_path / "in.parquet"), "target": "y", "weights": "w"}
    job = {"input": source | {"keep": list(kept)}, "steps": ALL, "evaluate": section}
    result = dimpipe.run(job | {"output": tmp_path / "out"})
    dimpipe.export(result, tmp_path / "rows.parquet", "predictions")
    rows = pd.read_parquet(tmp_path / "rows.parquet", dtype_backend="numpy_nullable")
    expected = frame.iloc[rows.row].reset_index(drop=True)
    assert rows.id.tolist() == expected.id.tolist() and set(rows.fold) <= {0, 1}
    assert str(rows.opened.dt.tz) == "Asia/Tokyo" and (rows.opened == expected.opened).all()
    assert rows.visits.equals(expected.visits)
    assert rows.note.fillna("").tolist() == expected.note.fillna("").tolist()
    assert rows.filter(like="fold").iloc[:, 1].tolist() == expected.fold.tolist()


def test_workers_write_the_predictions(tmp_path, cluster, small_blocks):
    frame = FRAME.assign(y=CLASSES)
    with cluster.as_current():
        shared = exported(run(tmp_path, frame, ALL, test=0.5), "predictions")
    pd.testing.assert_frame_equal(
        shared, exported(run(tmp_path, frame, ALL, test=0.5), "predictions")
    )


def test_a_resumed_run_finds_the_predictions_of_the_work_that_it_skips(tmp_path, monkeypatch):
    FRAME.assign(y=CLASSES).to_csv(tmp_path / "in.csv", index=False)
    source = {"path": str(tmp_path / "in.csv"), "target": "y"}
    job = {"input": source, "steps": ALL, "evaluate": {"cv": 2}, "output": tmp_path / "out"}
    expected = exported(dimpipe.run(job | {"output": tmp_path / "whole"}), "predictions")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(journal, "_WORTHWHILE_RATE", np.inf)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluation, "write", interrupt)
        dimpipe.run(job)
    monkeypatch.setattr(SplitPredictions, "write_outputs", interrupt)
    pd.testing.assert_frame_equal(exported(dimpipe.run(job), "predictions"), expected)


@pytest.mark.parametrize(
    ("learner", "scoring"), [("ridge", "r2"), ("lda", "f1_macro"), ("knn", "r2")]
)
def test_each_size_of_a_sweep_has_its_own_error_and_the_plan_its_passes(tmp_path, learner, scoring):
    frame = FRAME.assign(y=NUMBERS if scoring == "r2" else CLASSES)
    section = {"learner": learner, "scoring": scoring, "test": 0.5}
    swept = run(tmp_path, frame, ALL, sweep={"select_filter.n_features": [1, 2, 3]}, **section)
    errors = scores(swept).standard_error.tolist()
    for size, error in enumerate(errors[:2], 1):
        alone = run(tmp_path, frame, [{"select_filter": {"n_features": size}}], **section)
        assert_allclose(scores(alone).standard_error["steps"], error)
    for result in (swept, alone):
        assert dimpipe.plan(result.manifest["job"]).passes == result.manifest["passes"]


def test_blocks_of_an_earlier_run_may_overlap_the_new_ones(tmp_path):
    stored, values = SplitPredictions(tmp_path, 0), np.arange(10.0)
    stored.write_labels(as_dataset(np.eye(10)), values)
    for start, stop in [(0, 7), (0, 3), (3, 5), (6, 10)]:
        stored.write_outputs(False, start, Outputs(values[start:stop]))
    assert stored.columns()["prediction"][1:].tolist() == values[1:].tolist()


def bootstrap(rows, score, units):
    rng, members = np.random.default_rng(1), list(rows.groupby(units).indices.values())
    draws = (rng.integers(len(members), size=len(members)) for _ in range(150))
    picks = (np.concatenate([members[at] for at in draw]) for draw in draws)
    return np.std([score(*(rows.iloc[pick, at] for at in (0, 1))) for pick in picks])


@pytest.mark.parametrize(
    ("learner", "scoring", "column", "score"),
    [
        ("linear", "r2", "prediction", metrics.r2_score),
        ("knn", "neg_mean_absolute_error", "prediction", metrics.mean_absolute_error),
        ("lda", "balanced_accuracy", "prediction", metrics.balanced_accuracy_score),
        ("logistic", "neg_brier_score", "probability_1", metrics.brier_score_loss),
        ("lda", "average_precision", "probability_1", metrics.average_precision_score),
    ],
)
def test_a_holdouts_standard_error_is_the_bootstraps(tmp_path, learner, scoring, column, score):
    y = NUMBERS if scoring in ("r2", "neg_mean_absolute_error") else (CODES == 2).astype(int)
    result = run(tmp_path, FRAME.assign(y=y), ALL, learner=learner, scoring=scoring, test=0.5)
    rows = exported(result, "predictions")
    expected = bootstrap(rows[["target", column]], score, rows.row)
    assert_allclose(scores(result).standard_error, expected, rtol=0.3)


@pytest.mark.parametrize(
    ("scoring", "score"),
    [("r2", metrics.r2_score), ("neg_mean_absolute_error", metrics.mean_absolute_error)],
)
def test_whole_weights_count_as_repeated_rows_in_the_error(tmp_path, scoring, score):
    frame = FRAME.assign(y=NUMBERS, w=4 + np.arange(1500) % 8)
    result = run(tmp_path, frame, ALL, {"weights": "w"}, learner="ridge", scoring=scoring, test=0.3)
    rows = exported(result, "predictions")
    rows = rows.loc[rows.index.repeat(rows.weight), ["target", "prediction"]]
    expected = bootstrap(rows, score, np.arange(len(rows)))
    assert_allclose(scores(result).standard_error, expected, rtol=0.3)


@pytest.mark.parametrize("ordered", [False, True])
def test_rows_of_a_group_or_a_spell_do_not_count_as_independent(tmp_path, ordered):
    site = np.arange(1500) // 10
    frame = FRAME.assign(y=CLASSES).iloc[10 * site].drop(columns="id").assign(site=site)
    frame["a"] += np.random.default_rng(0).normal(0, 0.01, 1500)
    if ordered:
        frame = frame.drop(columns="site").assign(day=pd.date_range("2020-01-01", periods=1500))
    result = run(tmp_path, frame, ALL, {} if ordered else {"groups": "site"}, test=0.5)
    found = scores(result).loc["steps"]
    assert_allclose(found.standard_error, (found.score * (1 - found.score) / 75) ** 0.5, rtol=0.35)


@pytest.mark.parametrize(
    "section",
    [
        {"scoring": "trustworthiness"},
        {"scoring": "neg_reconstruction_error"},
        {"learner": "kmeans"},
    ],
)
def test_scores_with_no_target_have_an_error_near_their_spread_over_holdouts(tmp_path, section):
    np.save(tmp_path / "x.npy", X)
    job = {"input": str(tmp_path / "x.npy"), "steps": [{"pca": {"n_components": 2}}]}
    found = [
        scores(dimpipe.run(job | {"evaluate": section | extra, "output": tmp_path / name}))
        for name, extra in {"one": {"test": 0.1}, "ten": {"cv": 10}}.items()
    ]
    assert 0.5 < found[0].standard_error["steps"] / found[1].spread["steps"] < 2
