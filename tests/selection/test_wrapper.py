import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs, make_classification
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import dimpipe
from dimpipe import WrapperSelector
from dimpipe.errors import BudgetError, DataError, JobError
from dimpipe.job.config.job import load_job
from dimpipe.result.model import load_model, save_model
from dimpipe.stats.columns import ColumnLoader

X, Y = make_classification(150, 7, n_informative=4, random_state=0)


@pytest.mark.parametrize("kind", [WrapperSelector, dimpipe.EmbeddedSelector])
def test_a_generator_of_splits_serves_as_their_list_does(kind):
    selector = kind(n_features=2, cv=StratifiedKFold(3).split(X, Y))
    expected = kind(n_features=2, cv=StratifiedKFold(3)).fit(X, Y).scores_
    for _ in range(2):
        np.testing.assert_array_equal(selector.fit(X, Y).scores_, expected)


def test_any_estimator_finds_scikit_learns_subset():
    y, cv = np.array(["no", "yes"])[Y], StratifiedKFold(3, shuffle=True, random_state=0)
    model = SVC(C=10, class_weight={"no": 2})
    theirs = SequentialFeatureSelector(model, n_features_to_select=3, cv=cv, scoring="roc_auc")
    ours = WrapperSelector(model, n_features=3, cv=cv, scoring="roc_auc").fit(X, y)
    assert_array_equal(ours.support_, theirs.fit(X, y).support_)


@pytest.mark.parametrize("learner", ["ridge", "qda", "knn", "logistic", SVC()], ids=str)
def test_one_thread_two_threads_and_two_workers_agree(learner, cluster, small_blocks):
    def fit():
        return WrapperSelector(learner, n_features=2, cv=3).fit(X, Y)

    with dimpipe.settings(threads=1):
        expected = fit()
    with dimpipe.settings(threads=2):
        threaded = fit()
    with cluster.as_current():
        clustered = fit()
    for found in (threaded, clustered):
        assert_array_equal(found.support_, expected.support_)
        assert_allclose(found.tried_scores_, expected.tried_scores_)


@pytest.mark.parametrize(("learner", "y", "passes"), [("ridge", X[:, 0] ** 3, 1), ("lda", Y, 5)])
def test_passes_do_not_grow_with_the_subsets(learner, y, passes):
    with dimpipe.settings() as session:
        WrapperSelector(learner, n_features=4).fit(X, y)
    assert len(session.passes) == passes


def test_columns_that_do_not_all_fit_are_loaded_as_needed(monkeypatch):
    expected = WrapperSelector("knn", n_features=3).fit(X, Y)
    monkeypatch.setattr(ColumnLoader, "_widest", lambda self, size: 4)
    with dimpipe.settings() as session:
        found = WrapperSelector("knn", n_features=3).fit(X, Y)
    assert len(session.passes) > 3
    assert_array_equal(found.tried_scores_, expected.tried_scores_)


def test_a_subset_that_cannot_fit_is_refused_with_the_remedy():
    x = np.broadcast_to(np.arange(50.0), (1_000_000, 50))
    with dimpipe.settings(memory="600MB") as session, pytest.raises(BudgetError, match="max_rows"):
        WrapperSelector(SVC(), n_features=40).fit(x, np.arange(len(x)) % 2)
    assert session.passes == []


def test_a_learner_that_fails_is_reported_with_its_subset():
    frame = pd.DataFrame(np.abs(X), columns=list("abcdefg")).assign(d=-1.0)
    with pytest.raises(DataError, match='failed on the columns "d": Negative values'):
        WrapperSelector(MultinomialNB(), n_features=2).fit(frame, Y)


def test_kmeans_needs_no_target():
    x = np.random.default_rng(0).standard_normal((200, 6))
    x[:, [1, 4]] = make_blobs(200, centers=[[0, 0], [9, 20], [20, 9]], random_state=0)[0]
    fitted = WrapperSelector({"kmeans": {"n_clusters": 3}}, n_features=2).fit(x)
    assert fitted.get_support(indices=True).tolist() == [1, 4]


def test_groups_keep_repeated_rows_from_flattering_the_score():
    random = np.random.default_rng(0)
    groups = np.arange(1000) // 5
    x, y = random.standard_normal((200, 3))[groups], random.integers(2, size=200)[groups]
    x += 1e-6 * random.standard_normal(x.shape)  # exact copies would share a fold by themselves
    learner = {"knn": {"n_neighbors": 1}}
    selector = WrapperSelector(learner, n_features=3, scoring="accuracy")
    assert selector.fit(x, y).search_score_ > 0.95
    for cv in (5, GroupKFold(5)):
        assert selector.set_params(cv=cv).fit(x, y, groups).search_score_ < 0.7


def test_a_grid_search_reaches_into_a_choice():
    pipeline = make_pipeline(WrapperSelector("knn", n_features=2, cv=2), KNeighborsClassifier())
    grid = {
        "wrapperselector__learner__n_neighbors": [3],
        "wrapperselector__search__floating": [True],
    }
    best = GridSearchCV(pipeline, grid, cv=2).fit(X, Y).best_estimator_[0]
    assert best.checked().learner.n_neighbors == 3 and best.checked().search.floating
    assert best.set_params(learner__knn__n_neighbors=7).checked().learner.n_neighbors == 7
    assert WrapperSelector(SVC()).set_params(learner__C=4).learner.C == 4


def job_with(tmp_path, step):
    (tmp_path / "job.yaml").write_text(f"input: example:digits\noutput: out\nsteps:\n- {step}\n")
    return tmp_path / "job.yaml"


def test_an_estimators_parameters_are_typed_by_their_spelling(tmp_path):
    params = "{C: 10, tol: 1e-3, shrinking: false, kernel: no, gamma: '1', class_weight: {0: 2}}"
    step = (
        f"select_wrapper: {{learner: {{estimator: {{class: sklearn.svm.SVC, params: {params}}}}}}}"
    )
    [step] = load_job(job_with(tmp_path, step)).steps
    expected = {"C": 10, "tol": 0.001, "shrinking": False, "kernel": "no", "gamma": "1"}
    assert step.learner.params == expected | {"class_weight": {0: 2}}


@pytest.mark.parametrize("path", ["pathlib.Path", "os.getcwd", "dimpipe.__main__.main", "no.Such"])
def test_only_an_estimator_class_is_ever_instantiated(path):
    with pytest.raises(
        JobError, match=r"not an estimator class|should be a module|cannot be found"
    ):
        WrapperSelector({"estimator": {"class": path}}).fit(X, Y)


def test_loading_and_applying_a_model_never_imports_its_estimator(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text("from sklearn.svm import SVC as Model\n")
    monkeypatch.syspath_prepend(tmp_path)
    fitted = WrapperSelector({"estimator": {"class": "own_model.Model"}}, n_features=1).fit(X, Y)
    save_model(dimpipe.Pipeline([fitted]), tmp_path / "model.zarr")
    del sys.modules["own_model"]
    [loaded] = load_model(tmp_path / "model.zarr")
    assert_array_equal(loaded.transform(X), fitted.transform(X))
    assert loaded.findings() and repr(loaded) and "own_model" not in sys.modules


def test_a_model_fitted_with_objects_saves_and_loads(tmp_path):
    fitted = WrapperSelector(SVC(C=3), n_features=1, cv=StratifiedKFold(2)).fit(X, Y)
    save_model(dimpipe.Pipeline([fitted]), tmp_path / "model.zarr")
    [loaded] = load_model(tmp_path / "model.zarr")
    assert loaded.checked().learner.params["C"] == 3 and loaded.findings() == fitted.findings()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("{learner: knm}", 'line 4: there is no learner "knm". Did you mean "knn"?'),
        ("{learner: {knn: {neighbors: 3}}}", 'Did you mean "n_neighbors"?'),
        ("{learner: {knn: {n_neighbors: 2.5}}}", "knn.n_neighbors should be a whole number"),
        ("{n_features: {from: 9, to: 2}}", "a range cannot run from 9 to 2"),
        ("{learner: lda, scoring: r2}", '"lda" is for classification, but "scoring: r2"'),
        ("{scoring: acuracy}", 'Did you mean "accuracy"?'),
        ("{cv: 1}", "greater than or equal to 2"),
    ],
)
def test_a_mistake_in_a_choice_is_put_in_words(tmp_path, parameters, message):
    with pytest.raises(JobError) as raised:
        load_job(job_with(tmp_path, f"select_wrapper: {parameters}"))
    assert message in str(raised.value)


def test_set_reaches_into_a_choice(tmp_path):
    overrides = {"select_wrapper.learner.knn.n_neighbors": 9, "select_wrapper.cv.ordered.gap": 2}
    job = load_job(job_with(tmp_path, "select_wrapper: {learner: knn}"), overrides)
    assert job.evaluate.learner.n_neighbors == 9 and job.evaluate.cv.gap == 2


def test_a_scoring_of_the_class_one_needs_such_a_class():
    with pytest.raises(JobError, match='Use "f1_macro"'):
        WrapperSelector(scoring="f1").fit(X, np.array(["no", "yes"])[Y])


@pytest.mark.parametrize(
    ("learner", "scoring", "y"),
    [
        ("ridge", None, X[:, 5]),
        ("ridge", "explained_variance", X[:, 5]),
        ("lda", "matthews_corrcoef", Y),
        ("lda", "balanced_accuracy", Y),
        ("kmeans", None, None),
    ],
)
def test_a_score_that_one_row_cannot_have_is_refused_for_leave_one_out(learner, scoring, y):
    with pytest.raises(DataError, match="is undefined"):
        WrapperSelector(learner, n_features=1, cv=len(X), scoring=scoring).fit(X, y)


def test_the_lasso_refuses_values_too_small_to_square():
    with pytest.raises(DataError, match="too small to square"):
        dimpipe.EmbeddedSelector("lasso", 1).fit(X * 1e-160, Y)


def test_leave_one_out_works_with_the_remedy():
    selector = WrapperSelector(n_features=1, cv=len(X), scoring="neg_mean_squared_error")
    assert selector.fit(X, X[:, 6] + Y / 10).get_support(indices=True).tolist() == [6]


@pytest.mark.parametrize(("y", "words"), [(Y, "for 2 classes"), (X[:, 0], "for a numeric target")])
def test_the_summary_says_how_the_target_was_read(y, words):
    assert words in WrapperSelector(n_features=1).fit(X, y).findings()[-1]


@pytest.mark.parametrize("named", [True, False])
def test_a_column_can_be_forced_through_two_selections(named):
    x = pd.DataFrame(X).add_prefix("x") if named else X
    last = WrapperSelector(n_features=2, include=["x6"])
    first = dimpipe.FilterSelector(n_features=3, include=["x6"])
    assert "x6" in dimpipe.Pipeline([first, last]).fit(x, Y)[-1].selected_
    with pytest.raises(DataError, match="earlier selection must include it too"):
        dimpipe.Pipeline([dimpipe.FilterSelector(n_features=3), last]).fit(x, Y)


def test_a_search_in_which_all_subsets_tie_is_refused():
    rare = np.arange(len(X)) % 20 == 0
    with pytest.raises(DataError, match=r"cannot choose.*same score"):
        WrapperSelector("ridge", n_features=2, scoring="accuracy").fit(X, rare)


@pytest.mark.parametrize("learner", ["auto", "ridge", "logistic", "qda", "gaussian_nb"])
def test_scores_do_not_depend_on_units(learner):
    plain, mixed = (
        WrapperSelector(learner, n_features=3).fit(x, Y) for x in (X, X * np.logspace(-12, 9, 7))
    )
    assert_allclose(mixed.tried_scores_, plain.tried_scores_, rtol=1e-2)
    assert_array_equal(mixed.support_, plain.support_)


@pytest.mark.parametrize("classes", [True, False])
def test_knn_does_not_prefer_tied_noise_to_a_weak_signal(classes):
    random = np.random.default_rng(0)
    y = random.integers(2, size=3000)
    x = np.c_[random.integers(2, size=(3000, 100)), random.normal(0.5 * y)]
    fitted = WrapperSelector("knn", n_features=1).fit(x, y if classes else y + random.random(3000))
    assert fitted.get_support(indices=True).tolist() == [100]


@pytest.mark.parametrize(
    ("kind", "learner"),
    [
        (WrapperSelector, "knn"),
        (WrapperSelector, "logistic"),
        (dimpipe.EmbeddedSelector, "logistic"),
        (dimpipe.EmbeddedSelector, "kernel_ridge"),
    ],
)
def test_values_too_large_to_square_are_refused(kind, learner):
    with pytest.raises(DataError, match="too large to square"):
        kind(learner, n_features=2).fit(X * 1e200, Y)


@pytest.mark.filterwarnings("always")
def test_the_command_shows_an_estimators_warning_once(command, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "input: example:wine\noutput: out\nevaluate: false\nsteps:\n- select_wrapper:\n"
        "    n_features: 1\n"
        "    learner: {estimator: {class: sklearn.svm.SVC, params: {max_iter: 1}}}"
    )
    printed = command("run", "job.yaml")
    assert printed.status == 0 and printed.err.count("Solver terminated early") == 1


@pytest.mark.parametrize("classes", [True, False])
@pytest.mark.parametrize("grouped", [True, False], ids=["groups", "copies"])
def test_auto_keeps_little_noise_when_rows_are_not_independent(classes, grouped):
    random, subject = np.random.default_rng(0), np.repeat(np.arange(40), 15)
    x = random.normal(size=(40, 200))[subject] + 0.3 * grouped * random.normal(size=(600, 200))
    y = subject % 2 if classes else random.normal(size=40)[subject]
    assert WrapperSelector().fit(x, y, subject if grouped else None).n_features_ <= 5


def test_an_estimator_with_no_probabilities_finds_the_column_of_a_rare_class():
    y = np.repeat([0, 1, 2], [245, 245, 10])
    x = np.random.default_rng(0).normal(size=(500, 8))
    x[:, 2] += 2 * (y == 1)
    x[:, 5] += 2 * (y == 2)
    fitted = WrapperSelector(SVC(decision_function_shape="ovo"), n_features=2).fit(x, y)
    assert (fitted.scoring_, fitted.get_support(indices=True).tolist()) == ("roc_auc_ovr", [2, 5])
