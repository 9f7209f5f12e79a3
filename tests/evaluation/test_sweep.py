import json

import jsonschema
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.manifold import trustworthiness
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import dimpipe
from dimpipe.base.step import Step
from dimpipe.engine import journal
from dimpipe.errors import JobError
from dimpipe.job import plan as planning
from dimpipe.job import run as running
from dimpipe.job.config.job import load_job
from dimpipe.job.config.reference import job_schema
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Shuffled
from dimpipe.learners.target import Target
from tests.processes import assert_inside_budget

X, Y = load_wine(return_X_y=True)
SIZES = {"pca.n_components": {"from": 1, "to": 8}}


def splits(rows, y=None):
    target = None if y is None else Target(y, np.unique(y))
    folds = Shuffled().folds(Labels("X", rows, target, None, 0))
    masks = ((folds.training(at), folds.testing(at)) for at in range(5))
    return [(np.flatnonzero(train), np.flatnonzero(test)) for train, test in masks]


def job(folder, **sections):
    return {"input": "example:wine", "output": str(folder / "out"), **sections}


def table(folder, **sections):
    result = dimpipe.run(job(folder, **sections), overwrite=True)
    return pd.read_csv(result.path / "evaluation.csv")


@pytest.fixture
def fits(monkeypatch):
    """The name of each step that is fitted."""
    names, fit = [], Step.fit_dataset

    def noting(step, *arguments):
        names.append(step.name)
        return fit(step, *arguments)

    monkeypatch.setattr(Step, "fit_dataset", noting)
    return names


def test_a_grid_has_the_scores_of_grid_search(tmp_path):
    sweep = SIZES | {"pca.whiten": [False, True], "evaluate.learner.knn.n_neighbors": [1, 4]}
    found = table(tmp_path, steps=["pca"], sweep=sweep, evaluate={"learner": "knn"})
    grid = {"n_components": range(1, 9), "whiten": [False, True]}
    grid = {f"pca__{key}": values for key, values in grid.items()}
    grid["kneighborsclassifier__n_neighbors"] = [1, 4]
    model = make_pipeline(PCA(), KNeighborsClassifier())
    search = GridSearchCV(model, grid, cv=splits(len(Y), Y)).fit(X, Y).cv_results_
    found = found.sort_values(["evaluate.learner.knn.n_neighbors", *list(sweep)[:2]])
    assert_allclose(found.score, search["mean_test_score"])
    assert_allclose(found.spread, search["std_test_score"] * np.sqrt(5 / 4), atol=1e-12)


def test_the_smallest_within_one_standard_error_is_refitted_on_all_rows(tmp_path):
    sections = {"input": "example:digits", "steps": ["pca"], "evaluate": {"learner": "lda"}}
    result = dimpipe.run(job(tmp_path, **sections, sweep={"pca.n_components": range(20, 50, 2)}))
    found = pd.read_csv(result.path / "evaluation.csv", index_col="pca.n_components")
    best = found.score.idxmax()
    size = found.index[found.score >= found.score[best] - found.standard_error[best]].min()
    assert size < best and found.index[found.chosen].tolist() == [size]
    expected = PCA(size).fit(load_digits().data).explained_variance_
    assert_allclose(dimpipe.load(result)[0].explained_variance_, expected)
    assert "tuning score" in str(result)


@pytest.mark.parametrize("learner", ["knn", "lda"])
@pytest.mark.parametrize(
    ("step", "parameters", "size"),
    [
        ("svd", {"whiten": True}, "n_components"),
        ("kernel_pca", {"n_landmarks": 60}, "n_components"),
        ("select_filter", {}, "n_features"),
        ("select_filter", {"criterion": "mrmr"}, "n_features"),
        ("select_wrapper", {"search": "rank"}, "n_features"),
        ("select_wrapper", {"include": ["ash"]}, "n_features"),
    ],
)
def test_nested_sizes_take_one_fit_and_score_as_separate_fits_do(
    tmp_path, fits, step, parameters, size, learner
):
    sizes, section = [2, 3, 6], {"learner": learner, "cv": 2}
    steps = ["standardize", {step: parameters}]
    found = table(tmp_path, steps=steps, sweep={f"{step}.{size}": sizes}, evaluate=section)
    assert fits.count(step) == 2 + 1
    for count, score in zip(sizes, found.score, strict=True):
        steps = ["standardize", {step: parameters | {size: count}}]
        assert table(tmp_path, steps=steps, evaluate=section).score[0] == pytest.approx(score)


@pytest.mark.filterwarnings("ignore")
def test_steps_after_a_nested_one_see_only_its_leading_columns(tmp_path, fits):
    sweep = {"select_filter.n_features": [4, 9], "pca.n_components": [1, 3]}
    steps = ["select_filter", "pca"]
    found = table(tmp_path, steps=steps, sweep=sweep, evaluate={"learner": "lda"})
    assert (fits.count("select_filter"), fits.count("pca")) == (5 + 1, 2 * 5 + 1)
    for kept, count, score in found[[*sweep, "score"]].itertuples(index=False):
        model = make_pipeline(SelectKBest(k=kept), PCA(count), LinearDiscriminantAnalysis())
        assert score == pytest.approx(cross_val_score(model, X, Y, cv=splits(len(Y), Y)).mean())


def test_compared_lists_share_their_folds_and_leading_steps(tmp_path, fits):
    first = ["standardize", {"pca": {"n_components": 6}}]
    lists = {
        "six": first,
        "ica": [*first, "ica"],
        "=best": [*first, "select_filter"],
        "all": first[:1],
    }
    sweep, section = {"select_filter.n_features": [1, 2]}, {"learner": "lda"}
    found = table(tmp_path, compare=lists, sweep=sweep, evaluate=section)
    assert found.candidate.tolist() == ["six", "ica", "'=best", "'=best", "all"]
    assert found.n_features.tolist() == [6, 6, 1, 2, 13]
    assert found["select_filter.n_features"].isna().tolist() == [True, True, False, False, True]
    assert (fits.count("standardize"), fits.count("select_filter")) in ((6, 5), (6, 6))
    whole = cross_val_score(LinearDiscriminantAnalysis(), X, Y, cv=splits(len(Y), Y)).mean()
    # Discriminants do not change when their columns are mixed.
    assert_allclose(found.score[[1, 4]], [found.score[0], whole])
    assert (found.passes > 0).all() and (found.seconds > 0).all()


def test_threads_workers_and_stored_rows_give_the_same_scores(tmp_path, cluster, small_blocks):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    stored = {"path": str(tmp_path / "x.npy"), "target": {"path": str(tmp_path / "y.npy")}}
    sections = {"steps": ["standardize", "pca", "svd"], "evaluate": {"learner": "knn", "cv": 2}}
    sections["sweep"] = {"pca.n_components": [3, 5], "svd.n_components": [1, 2]}
    with dimpipe.settings(threads=1):
        expected = table(tmp_path, **sections).score
    with dimpipe.settings(threads=2):
        assert_allclose(table(tmp_path, **sections).score, expected)
        assert_allclose(table(tmp_path, **sections, input=stored).score, expected)
    with cluster.as_current():
        assert_allclose(table(tmp_path, **sections).score, expected)
        assert_allclose(table(tmp_path, **sections, input=stored).score, expected)


def test_with_no_target_held_out_rows_are_rebuilt_and_their_neighbours_compared(tmp_path):
    np.save(tmp_path / "x.npy", X)
    sections = {"input": str(tmp_path / "x.npy"), "steps": ["standardize", "pca"]}
    found = table(tmp_path, **sections, sweep={"pca.n_components": [2, 5]})
    for row in found.itertuples():
        measures = []
        for train, test in splits(len(X)):
            rows = (X - X[train].mean(axis=0)) / X[train].std(axis=0, ddof=1)
            pca = PCA(row.n_features).fit(rows[train])
            scores = pca.transform(rows[test])
            error = ((pca.inverse_transform(scores) - rows[test]) ** 2).sum(axis=1).mean()
            measures.append([trustworthiness(rows[test], scores), error])
        assert_allclose([row.trustworthiness, row.reconstruction_error], np.mean(measures, axis=0))
    sections["steps"] = ["standardize", {"pca": {"n_components": 5}}]
    alone = table(tmp_path, **sections, evaluate={"scoring": "neg_reconstruction_error"})
    assert_allclose(alone.score, [-found.reconstruction_error[1]])


def test_a_step_with_no_inverse_has_only_its_trustworthiness(tmp_path):
    steps, section = [{"kernel_pca": {"n_components": 2}}], {"scoring": "trustworthiness"}
    found = table(tmp_path, steps=steps, evaluate=section)
    assert 0.9 < found.trustworthiness[0] <= 1 and found.reconstruction_error.isna().all()


def test_a_test_input_is_opened_once(tmp_path, monkeypatch):
    for name in ("rows.csv", "test.csv"):
        pd.DataFrame(X).assign(y=Y).add_prefix("c").to_csv(tmp_path / name, index=False)
    opened, open_input = [], planning.open_input
    monkeypatch.setattr(
        planning, "open_input", lambda *a, **more: opened.append(a) or open_input(*a, **more)
    )
    source = {"path": str(tmp_path / "rows.csv"), "target": "cy"}
    section = {"test": str(tmp_path / "test.csv")}
    found = table(tmp_path, input=source, steps=["pca"], sweep=SIZES, evaluate=section)
    assert [a[0].path for a in opened] == [source["path"], section["test"]]
    assert (found.total == len(Y)).all()


@pytest.mark.parametrize("lists", [{"steps": ["pca"]}, {"compare": {"a": ["pca"], "b": ["svd"]}}])
def test_the_recorded_job_is_valid_and_is_the_same_work(tmp_path, lists):
    sweep = {"pca.n_components": ["2", "0.999"], "evaluate.learner": ["lda", "knn"]}
    resolved = dimpipe.run(job(tmp_path, **lists, sweep=sweep)).manifest["job"]
    assert resolved["sweep"]["pca.n_components"] == [2, 0.999]
    jsonschema.validate(resolved, job_schema())
    assert dimpipe.run(json.loads(json.dumps(resolved))).reused


def test_set_reaches_into_a_sweep_and_into_compared_lists(tmp_path):
    written = job(tmp_path, compare={"a": ["pca"], "b": ["standardize", "pca"]}, sweep=SIZES)

    def sizes(overrides):
        return [one.steps[-1].n_components for one in load_job(written, overrides).candidates]

    assert_array_equal(sizes({"sweep.pca.n_components.to": 2}), [1, 2, 1, 2])
    assert_array_equal(sizes({"sweep.pca.n_components": [5, 5]}), [5, 5])
    assert_array_equal(sizes({"pca.n_components": 3}), [3, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {pca.n_component: [1]}", 'line 4: .*Did you mean "n_components"'),
        ("sweep: {pac.n_components: [1]}", 'line 4: .*no step or section "pac"'),
        ("sweep:\n  pca.n_components:\n  - 1\n  - few", "line 7: pca.n_components should be"),
        ("sweep: {pca.n_components: 3}", "line 4: sweep over a list"),
        ("sweep: {pca.n_components: []}", "line 4: sweep over a list"),
        ("sweep: {pca.n_components: {from: 1, too: 3}}", 'line 4: .*Did you mean "to"'),
        ("sweep: {pca.n_components: {from: 1, to: 999999999999}}", "at most 10,000 settings"),
        (
            "sweep: {pca.n_components: {from: 1, to: 999}, pca.random_state: {from: 1, to: 99}}",
            "at most 10,000 settings",
        ),
        ("sweep: {seed: [1, 2]}", 'line 4: "seed" cannot be swept'),
        ("sweep: {pca.n_components: [1, 14]}", "for pca.n_components = 14.*at most 13"),
        ("sweep: {pca.whiten: [yes, no]}\nevaluate: false", "line 5: .*Leave it on"),
        ("sweep: {evaluate.learner: [lda, kmeans]}", "cannot be compared"),
        ("compare: {a: [pca]}", "line 4: .*not both"),
        ("evaluate: {learner: knn, scoring: trustworthiness}", "needs no learner"),
        (
            "- kernel_pca\nevaluate: {scoring: neg_reconstruction_error}",
            "kernel_pca has no inverse",
        ),
    ],
)
def test_a_faulty_job_is_refused_before_any_pass(tmp_path, text, message):
    head = "input: example:wine\noutput: out\n"
    head += "steps:\n" if text.startswith("-") else "steps: [pca]\n"
    (tmp_path / "job.yaml").write_text(head + text)
    with dimpipe.settings() as session, pytest.raises(JobError, match=message):
        dimpipe.run(tmp_path / "job.yaml")
    assert session.passes == []


@pytest.mark.parametrize("section", [{"learner": "knn"}, {"scoring": "trustworthiness"}])
def test_a_sweep_and_its_report_stay_inside_the_budget(tmp_path, section):
    rows = np.random.default_rng(0).standard_normal((60_000, 400), np.float32)
    rows *= 0.7 ** np.minimum(np.arange(400), 12)
    np.save(tmp_path / "x.npy", rows)
    np.save(tmp_path / "y.npy", rows[:, 0] > rows[:, 1])
    job = {"input": {"path": "x.npy", "target": {"path": "y.npy"}}, "steps": ["pca"]}
    job |= {"sweep": SIZES, "evaluate": section | {"test": 0.05}, "memory": "700MB"}
    assert len(assert_inside_budget(tmp_path, job)["evaluation"]["rows"]) == 8


def test_a_sweep_that_was_cut_off_takes_its_scores_from_the_journal(tmp_path, monkeypatch, fits):
    monkeypatch.setattr(journal, "_WORTHWHILE_RATE", np.inf)
    written = job(tmp_path, steps=["pca"], sweep=SIZES, evaluate={"learner": "lda", "cv": 4})

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with dimpipe.settings(threads=2):
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(running, "save_model", interrupt)
            dimpipe.run(written)
        fits.clear()
        resumed = pd.read_csv(dimpipe.run(written).path / "evaluation.csv")
    assert fits == ["pca"]
    assert_array_equal(resumed.score, table(tmp_path, **written).score)
