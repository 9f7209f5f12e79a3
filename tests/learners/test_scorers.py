"""Every fast path gives the scores of scikit-learn's plain refit."""

from itertools import combinations

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pydantic import TypeAdapter
from sklearn.cluster import KMeans
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import get_scorer, silhouette_score
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from dimpipe.algorithms.table import Rows
from dimpipe.core.inputs import as_dataset
from dimpipe.core.step import with_target
from dimpipe.learners import learner as learners
from dimpipe.learners import neighbours
from dimpipe.learners.choices import AnyLearner
from dimpipe.learners.clusters import silhouette
from dimpipe.learners.folds import Labels, Ordered, Shuffled
from dimpipe.learners.neighbour_estimators import NeighbourClassifier, NeighbourRegressor
from dimpipe.numerics.lloyd import settled_centres

pytestmark = pytest.mark.usefixtures("small_blocks")

BATCHES = [
    [(0,), (3,)],
    [(0, 2, 4), (1, 2, 4), (2, 3, 4), (2, 4, 5)],
    list(combinations(range(5), 4))[1:],
    [(0, 1), (2, 5), (0, 1, 2, 3, 4, 5), (1, 3)],
]
CONVERGED = LogisticRegression(solver="newton-cg", tol=1e-10)
# scikit-learn 1.10 replaces C by its inverse.
CONVERGED.set_params(**({"alpha": 2} if hasattr(CONVERGED, "alpha") else {"C": 0.5}))


def problem(classes, rows=150, columns=6):
    options = {"n_informative": 4, "n_redundant": 0, "random_state": 0, "weights": [0.3]}
    count = max(classes, 2)
    options["weights"] *= count - 1
    x, y = make_classification(rows, columns, n_classes=count, **options)
    y = y if classes else x[:, :6] @ np.arange(6) + 3 * y + 0.1
    return x * np.geomspace(0.1, 20, columns) + 50, y


def scorer_for(learner, x, y, scoring, splitter=None):
    learner, data = TypeAdapter(AnyLearner).validate_python(learner), with_target(as_dataset(x), y)
    target = learner.target(data, scoring, "auto")
    folds = (splitter or Shuffled(n_splits=3)).folds(Labels.of(data, target, 0))
    return learner.scorer(learner.problem(Rows((data,)), target, folds, scoring, 0)), folds


def refitted(model, x, y, folds, subset, scoring):
    x, masks = x[:, subset], [(folds.training(at), folds.testing(at)) for at in range(len(folds))]
    return [get_scorer(scoring)(model.fit(x[a], y[a]), x[b], y[b]) for a, b in masks]


def assert_as_refitted(learner, model, x, y, scoring, batches=BATCHES, splitter=None):
    scorer, folds = scorer_for(learner, x, y, scoring, splitter)
    x = x.toarray() if scipy.sparse.issparse(x) else x
    for batch in batches:
        expected = [refitted(model, x, y, folds, subset, scoring) for subset in batch]
        assert_allclose(scorer.score(batch).values, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("learner", "model"),
    [
        ("lda", LinearDiscriminantAnalysis()),
        ("qda", QuadraticDiscriminantAnalysis()),
        ({"qda": {"reg_param": 0.3}}, QuadraticDiscriminantAnalysis(reg_param=0.3)),
        ("gaussian_nb", GaussianNB()),
        ({"ridge": {"alpha": 30}}, RidgeClassifier(30)),
        ("knn", KNeighborsClassifier()),
        ({"logistic": {"C": 0.5}}, CONVERGED),
    ],
)
def test_classifiers(learner, model, classes):
    assert_as_refitted(learner, model, *problem(classes), "balanced_accuracy")


@pytest.mark.parametrize(
    ("learner", "model", "scoring"),
    [
        ("linear", LinearRegression(), "r2"),
        ({"ridge": {"alpha": 30}}, Ridge(30), "neg_root_mean_squared_error"),
        ("ridge", Ridge(), "neg_mean_absolute_error"),
        ({"knn": {"n_neighbors": 20}}, KNeighborsRegressor(20), "neg_mean_squared_error"),
    ],
)
def test_regressors(learner, model, scoring):
    assert_as_refitted(learner, model, *problem(0), scoring)


@pytest.mark.parametrize(
    "scoring", ["accuracy", "f1_macro", "f1_weighted", "matthews_corrcoef", "roc_auc_ovr"]
)
def test_scorings_on_ordered_folds(scoring):
    x, y = problem(3)
    splitter = Ordered(n_splits=2, gap=3)
    assert_as_refitted("knn", KNeighborsClassifier(), x, y, scoring, BATCHES[:2], splitter)
    assert_as_refitted("gaussian_nb", GaussianNB(), x, y, scoring, BATCHES[:2], splitter)


def test_constant_and_repeated_columns_are_harmless():
    for learner, model, classes, scoring in [
        ("linear", LinearRegression(), 0, "r2"),
        ("lda", LinearDiscriminantAnalysis(), 2, "accuracy"),
    ]:
        x, y = problem(classes)
        x[:, 1], x[:, 4] = 0.5, 3 * x[:, 2]
        assert_as_refitted(learner, model, x, y, scoring, BATCHES[1:])


def test_more_columns_than_rows():
    batches = [*BATCHES[:2], [tuple(range(70)), tuple(range(5, 35))]]
    assert_as_refitted("ridge", Ridge(), *problem(0, 60, 80), "r2", batches)
    assert_as_refitted("knn", KNeighborsClassifier(), *problem(2, 60, 80), "accuracy", batches)
    model = LinearDiscriminantAnalysis()
    assert_as_refitted("lda", model, *problem(2, 60, 80), "accuracy", batches)


def test_a_class_that_a_fold_never_trains_on():
    x, y = problem(2)
    y[7] = 5
    for learner, model in [("lda", LinearDiscriminantAnalysis()), ("ridge", RidgeClassifier())]:
        assert_as_refitted(learner, model, x, y, "accuracy", BATCHES[1:2])
    assert_as_refitted({"logistic": {"C": 0.5}}, CONVERGED, x, y, "accuracy", BATCHES[1:2])


def test_running_distances_break_ties_as_the_plain_search_does():
    x, y = problem(3, 700)
    x = (np.random.default_rng(0).integers(0, 3, x.shape) - 0.3) / 0.7
    assert_as_refitted("knn", NeighbourClassifier(5), x, y, "accuracy")


@pytest.mark.parametrize("levels", [3, 30, 10**6])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_shortlists_and_trees_find_the_neighbours_of_the_plain_search(levels, unit, monkeypatch):
    random = np.random.default_rng(0)
    x = random.integers(levels, size=(400, 12)) / 7 * unit * np.geomspace(1, 4, 12)
    y, model = random.standard_normal(400), NeighbourRegressor(5)
    forward = [[(*first, last) for last in range(3, 12)] for first in [(), (0,), (0, 1, 2)]]
    monkeypatch.setattr(neighbours.NeighbourScorer, "tasks_per_thread", 1)
    monkeypatch.setattr(neighbours, "_ROWS_FOR_A_TREE", 50)
    assert_as_refitted("knn", model, x, y, "r2", [*forward, [(1, 2)]])


def sparse_problem(classes):
    """Wider than its moments are worth, with one full column far from zero."""
    x, y = problem(classes, columns=80)
    x -= 50
    x[np.random.default_rng(0).random(x.shape) < 0.7] = 0
    x[:, 2] += 1e7
    return scipy.sparse.csr_array(x), y


@pytest.mark.parametrize(
    ("learner", "model", "classes"),
    [
        ("ridge", Ridge(), 0),
        ("ridge", RidgeClassifier(), 3),
        ("lda", LinearDiscriminantAnalysis(), 3),
        ("qda", QuadraticDiscriminantAnalysis(), 2),
    ],
)
def test_sparse_rows_score_as_if_filled_in(learner, model, classes, monkeypatch):
    monkeypatch.setattr(learners, "_MOST_FILLED_COLUMNS", 10)
    batches = [*BATCHES[1:], [tuple(range(40))]][: 3 + (learner != "qda")]
    scoring = "accuracy" if classes else "r2"
    assert_as_refitted(learner, model, *sparse_problem(classes), scoring, batches)


def test_an_estimator_is_given_wide_sparse_rows_as_they_are(monkeypatch):
    monkeypatch.setattr(learners, "_MOST_FILLED_COLUMNS", 10)
    (x, y), kinds, fit = sparse_problem(2), set(), MultinomialNB.fit
    monkeypatch.setattr(MultinomialNB, "fit", lambda *a: kinds.add(type(a[1])) or fit(*a))
    model, batches = MultinomialNB(), [[tuple(range(3, 40))]]
    assert_as_refitted(model, model, abs(x), y, "accuracy", batches)
    assert scipy.sparse.csr_array in kinds


def test_clusters_and_their_silhouette_are_scikit_learns():
    x = np.random.default_rng(0).standard_normal((700, 3))
    theirs = KMeans(5, init=x[:5], tol=0).fit(x)
    assert_allclose(settled_centres(x.T.copy(), x[:5].copy()), theirs.cluster_centers_)
    labels = np.append(theirs.labels_[:-1], 9)
    assert_allclose(silhouette(x, labels), silhouette_score(x, labels))


@pytest.mark.parametrize(("classes", "columns"), [(2, 110), (12, 12)])
def test_many_weights_and_many_classes(classes, columns):
    random = np.random.default_rng(0)
    x = random.standard_normal((500, columns)) + random.standard_normal((500, 1))
    y = (x @ random.standard_normal((columns, classes)) + np.linspace(0, 2, classes)).argmax(axis=1)
    x *= np.geomspace(0.1, 10, columns)
    batches = [
        [tuple(range(columns))],
        [(*range(columns - 3), last) for last in (columns - 2, columns - 1)],
    ]
    assert_as_refitted({"logistic": {"C": 0.5}}, CONVERGED, x, y, "accuracy", batches)
    assert_as_refitted("lda", LinearDiscriminantAnalysis(), x, y, "f1_macro", batches)
