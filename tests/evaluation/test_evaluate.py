import json
from itertools import pairwise

import jsonschema
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dimpipe
from dimpipe import FilterSelector
from dimpipe.base.inputs import as_dataset
from dimpipe.engine.session import current
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.evaluation.scoring import SplitScorer
from dimpipe.job.config.job import load_job
from dimpipe.job.config.reference import job_schema
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import PerClass, Shuffled
from dimpipe.learners.target import Target
from dimpipe.registry import step_class
from dimpipe.storage.zarr.source import ZarrArray
from tests.oracles import store

X, Y = load_digits(return_X_y=True)
LABELS = Labels("X", len(Y), Target(Y, np.arange(10)), None, 0)
WRAPPER = {"select_wrapper": {"learner": "gaussian_nb", "n_features": 2, "scoring": "f1_macro"}}


def job(folder, steps, **sections):
    return {"input": "example:digits", "steps": steps, "output": str(folder / "out"), **sections}


def table(folder, steps, **sections):
    result = dimpipe.run(job(folder, steps, **sections), overwrite=True)
    return pd.read_csv(result.path / "evaluation.csv", index_col="candidate")


def scores(model, folds, x=X):
    masks = [(folds.training(at), folds.testing(at)) for at in range(len(folds))]
    return np.array([model.fit(x[a], Y[a]).score(x[b], Y[b]) for a, b in masks])


@pytest.mark.filterwarnings("ignore")
def test_every_step_is_refitted_in_each_fold(tmp_path):
    steps = [{"select_filter": {"n_features": 20}}, {"pca": {"n_components": 5}}]
    found, folds = table(tmp_path, steps, evaluate={"learner": "lda"}), Shuffled().folds(LABELS)
    expected = scores(make_pipeline(SelectKBest(k=20), PCA(5), LDA()), folds)
    assert_allclose(
        found.loc["steps", ["score", "spread"]].tolist(), [expected.mean(), expected.std(ddof=1)]
    )
    assert_allclose(found.score["all features"], scores(LDA(), folds).mean())
    assert found.n_features.tolist() == [5, 64] and found.total.tolist() == [1797, 1797]


def test_a_number_of_each_class_is_held_out(tmp_path):
    section = {"learner": {"knn": {"n_neighbors": 1}}, "test": {"per_class": 30}}
    found = table(tmp_path, [{"pca": {"n_components": 4}}], evaluate=section)
    model = make_pipeline(PCA(4), KNeighborsClassifier(1))
    [expected] = scores(model, PerClass(per_class=30).folds(LABELS))
    assert found.loc["steps", ["correct", "total"]].tolist() == [round(300 * expected), 300]


def test_a_wrapper_brings_its_own_evaluation_unless_it_is_turned_off(tmp_path):
    result = dimpipe.run(job(tmp_path, [WRAPPER]))
    assert "f1_macro of gaussian_nb on 5 folds" in str(result) and "optimistic" in str(result)
    resolved = result.manifest["job"]
    jsonschema.validate(resolved, job_schema())
    assert dimpipe.run(json.loads(json.dumps(resolved))).reused
    silent = dimpipe.run(job(tmp_path, [WRAPPER], evaluate=False), overwrite=True)
    assert not (silent.path / "evaluation.csv").exists()
    assert load_job(silent.manifest["job"]).evaluate is None
    assert load_job(job(tmp_path, ["pca"])).evaluate is None


def test_what_evaluate_leaves_unsaid_comes_from_the_wrapper(tmp_path):
    section = load_job(job(tmp_path, [WRAPPER], evaluate={"test": 0.3})).evaluate
    assert (section.learner.name, section.scoring) == ("gaussian_nb", "f1_macro")
    assert section.splitter(as_dataset(X), None).describe() == "a 30% holdout"
    usual = load_job(job(tmp_path, [WRAPPER])).evaluate
    assert usual.splitter(as_dataset(np.zeros((10_001, 1))), None).describe() == "a 20% holdout"


def test_a_learner_that_fails_on_all_features_costs_only_the_comparison(tmp_path):
    steps = [{"pca": {"n_components": 5}}]
    learner = {
        "estimator": {"class": "sklearn.discriminant_analysis.QuadraticDiscriminantAnalysis"}
    }
    result = dimpipe.run(job(tmp_path, steps, evaluate={"learner": learner}))
    assert len(result.manifest["evaluation"]["rows"]) == 1
    assert "no score on all features" in result.manifest["notices"][0]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"cv": 3, "test": 0.2}, "not both"),
        ({"test": 20}, "less than 1"),
        ({"test": {"per_clas": 3}}, 'Did you mean "per_class"'),
        ({"test": 0.99}, "training rows alone.*asked for 30 components"),
    ],
)
def test_a_faulty_section_is_refused_before_any_pass(tmp_path, section, message):
    with dimpipe.settings() as session, pytest.raises(JobError, match=message):
        dimpipe.run(job(tmp_path, [{"pca": {"n_components": 30}}], evaluate=section))
    assert session.passes == []


@pytest.mark.filterwarnings("ignore")
def test_a_separate_input_inherits_options_and_is_matched_by_name(tmp_path):
    frame = pd.DataFrame(X).add_prefix("p").assign(digit=[f"d{label}" for label in Y])
    frame[:1000].to_csv(tmp_path / "train.csv", index=False)
    frame[1000:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    sections = {
        "input": {"path": str(tmp_path / "train.csv"), "target": "digit"},
        "evaluate": {"test": str(tmp_path / "test.csv"), "learner": "lda"},
    }
    steps = [{"select_filter": {"n_features": 20}}]
    models = make_pipeline(SelectKBest(k=20), LDA()), LDA()
    expected = [model.fit(X[:1000], Y[:1000]).score(X[1000:], Y[1000:]) for model in models]
    assert_allclose(table(tmp_path, steps, **sections).score, expected)

    frame[1000:].assign(digit=Y[1000:]).to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(JobError, match="its input has changed"):
        dimpipe.run(job(tmp_path, steps, **sections))
    with pytest.raises(DataError, match="none of those of training"):
        table(tmp_path, steps, **sections)


def test_test_rows_in_the_same_file_never_take_the_training_labels(tmp_path):
    np.savez(tmp_path / "all.npz", a=X[:800], ya=Y[:800], b=X[800:1600], yb=Y[800:1600])
    source = {"path": str(tmp_path / "all.npz"), "array": "a", "target": "ya"}
    with pytest.raises(JobError, match='need a "target" of their own'):
        table(tmp_path, ["pca"], input=source, evaluate={"test": {"array": "b"}})
    plain = {"ridge": {"standardize": False}}
    section = {"test": {"array": "b", "target": "yb"}, "learner": plain}
    found = table(tmp_path, ["pca"], input=source, evaluate=section)
    expected = RidgeClassifier().fit(X[:800], Y[:800]).score(X[800:1600], Y[800:1600])
    assert_allclose(found.score, expected)


def test_all_features_means_after_the_steps_that_prepare_them(tmp_path):
    gaps = np.where(np.random.default_rng(0).random(X.shape) < 0.05, np.nan, X)
    np.savez(tmp_path / "x.npz", x=gaps, y=Y)
    source = {"path": str(tmp_path / "x.npz"), "array": "x", "target": "y"}
    steps = ["impute", "standardize", {"pca": {"n_components": 3}}]
    found = table(tmp_path, steps, input=source, evaluate={"learner": {"knn": {"n_neighbors": 1}}})
    model = make_pipeline(SimpleImputer(), StandardScaler(), KNeighborsClassifier(1))
    assert_allclose(
        found.score["all features"], scores(model, Shuffled().folds(LABELS), gaps).mean()
    )


def test_classes_stay_classes_when_each_trains_on_one_row(tmp_path):
    y = np.arange(60) % 30
    np.savez(tmp_path / "x.npz", x=X[y] + X[100:160] / 4, y=y)
    step = FilterSelector(n_features=5).settled_for(dimpipe.read(tmp_path / "x.npz", target="y"))
    assert step.fit(X[:30], y[:30]).n_classes_ == 30


@pytest.mark.parametrize("step", ["select_wrapper", "select_embedded"])
@pytest.mark.parametrize(("section", "start"), [({}, 1797 - 2 * 599), ({"test": 0.25}, 1348)])
def test_rows_that_a_step_takes_in_order_are_never_shuffled(tmp_path, step, section, start):
    steps = [{step: {"n_features": 2, "cv": {"ordered": {"n_splits": 2}}}}]
    plain = {"ridge": {"standardize": False}}
    result = dimpipe.run(job(tmp_path, steps, evaluate=section | {"learner": plain}))
    whole = result.manifest["evaluation"]["rows"][1]
    cuts = [start, 1797] if section else [start, start + 599, 1797]
    right = (
        RidgeClassifier().fit(X[:a], Y[:a]).predict(X[a:b]) == Y[a:b] for a, b in pairwise(cuts)
    )
    assert whole["correct"] == sum(map(np.sum, right))
    assert dimpipe.run(result.manifest["job"]).reused


@pytest.mark.parametrize(
    ("section", "task"),
    [(True, "regression"), ({"learner": "knn"}, "regression"), ({"learner": "lda"}, "auto")],
)
def test_the_target_is_read_as_a_selection_was_told_to(tmp_path, section, task):
    steps = [{"select_filter": {"task": "regression"}}]
    assert load_job(job(tmp_path, steps, evaluate=section)).evaluate.task == task
    assert load_job(job(tmp_path, steps)).evaluate is None


@pytest.mark.parametrize("source", ["rows/*.csv", "rows", "rows/test.csv"])
def test_test_rows_that_the_input_also_reads_are_refused(tmp_path, source):
    (tmp_path / "rows").mkdir()
    for name in ("train", "test"):
        pd.DataFrame(X[:50]).add_prefix("p").assign(y=Y[:50]).to_csv(
            tmp_path / f"rows/{name}.csv", index=False
        )
    sections = {"input": {"path": str(tmp_path / source), "target": "y"}}
    test = {"path": str(tmp_path / "rows/test.csv"), "target": "y"}
    with pytest.raises(JobError, match="would not be held out"):
        table(tmp_path, ["pca"], **sections, evaluate={"test": test})


def test_what_half_the_memory_cannot_hold_is_scored_with_all_of_it(tmp_path, monkeypatch):
    steps, score = [{"pca": {"n_components": 5}}], SplitScorer.score
    expected = table(tmp_path, steps, evaluate=True).score

    def cramped(scorer, split, sizes):
        if current().threads == 1 and split.train.shape[1] == 64:
            raise BudgetError("too large", 0)
        return score(scorer, split, sizes)

    monkeypatch.setattr(SplitScorer, "score", cramped)
    with dimpipe.settings(threads=2):
        assert_allclose(table(tmp_path, steps, evaluate=True).score, expected)


def test_leave_one_out_does_not_pass_accuracy_off_as_balanced(tmp_path):
    with pytest.raises(DataError, match="balanced_accuracy is undefined"):
        table(tmp_path, ["pca"], evaluate={"cv": 1797, "scoring": "balanced_accuracy"})


def test_small_stored_rows_are_decoded_once_for_all_the_folds(tmp_path, monkeypatch):
    x = np.tile(X, 5)  # large enough to be worth keeping
    store(tmp_path / "x.zarr", x, (100, x.shape[1]))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", Y)
    stored, plain = (
        {"path": str(tmp_path / name), "target": {"path": str(tmp_path / "y.npy")}}
        for name in ("x.zarr", "x.npy")
    )
    cells, read = [], ZarrArray.read

    def counting(array, region, workspace):
        values = read(array, region, workspace)
        cells.append(values.size)
        return values

    monkeypatch.setattr(ZarrArray, "read", counting)
    steps = [{"pca": {"n_components": 5}}]
    dimpipe.run(job(tmp_path, steps, input=stored))
    for_last_fit = sum(cells)
    cells.clear()
    # Ordered folds and a named task need no prescan, which would read the rows too.
    section = {"cv": {"ordered": {"n_splits": 3}}, "task": "classification"}
    found = table(tmp_path, steps, input=stored, evaluate=section)
    assert sum(cells) - for_last_fit == x.size
    assert_allclose(found.score, table(tmp_path, steps, input=plain, evaluate=section).score)


@pytest.mark.parametrize("section", [False, {"task": "classification"}])
def test_the_last_fit_follows_the_plan_of_the_job(tmp_path, monkeypatch, section):
    heights, plan = [], step_class("pca").plan

    def counting(step, data):
        heights.append(data.shape[0])
        return plan(step, data)

    monkeypatch.setattr(step_class("pca"), "plan", counting)
    dimpipe.run(job(tmp_path, ["standardize", {"pca": {"n_components": 5}}], evaluate=section))
    assert heights.count(len(X)) == 1
