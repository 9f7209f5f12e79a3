"""Every fast path gives the scores of scikit-learn's plain refit."""

from itertools import combinations, product

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pydantic import TypeAdapter
from sklearn.cluster import KMeans
from sklearn.covariance import oas
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import get_scorer, silhouette_score
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dimpipe.base.inputs import as_dataset, with_labels
from dimpipe.learners import learner as learners
from dimpipe.learners.choices import AnyLearner
from dimpipe.learners.clusters import silhouettes
from dimpipe.learners.folds import Labels
from dimpipe.learners.knn.estimators import KnnClassifier, KnnRegressor
from dimpipe.learners.knn.scorer import KnnScorer
from dimpipe.learners.scoring.baseline import baseline
from dimpipe.learners.splitters import Ordered, Shuffled
from dimpipe.neighbors import subsets as subset_search
from dimpipe.stats.columns import StackedRows
from dimpipe.stats.lloyd import lloyd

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


def standardized(model):
    return make_pipeline(StandardScaler(), model)


class ShrunkLda(LinearDiscriminantAnalysis):
    """The textbook formulas, with scikit-learn's estimate of the shrinkage."""

    def fit(self, x, y):
        self.classes_, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        self.n_features_in_, origin = x.shape[1], x.mean(axis=0)
        means = np.array([x[y == label].mean(axis=0) for label in self.classes_])
        within = x - means[codes]
        amount = oas(within / within.std(axis=0))[1] if self.shrinkage == "auto" else self.shrinkage
        covariance = within.T @ within / len(x)
        covariance = (1 - amount) * covariance + amount * np.diag(covariance.diagonal())
        coef = np.linalg.solve(covariance, (means - origin).T).T
        intercept = np.log(counts) - (coef * (means + origin)).sum(axis=1) / 2
        two = len(counts) == 2
        self.coef_, self.intercept_ = (
            np.diff(one, axis=0) if two else one for one in (coef, intercept)
        )
        return self


def problem(classes, rows=150, columns=6):
    options = {"n_informative": 4, "n_redundant": 0, "random_state": 0, "weights": [0.3]}
    count = max(classes, 2)
    options["weights"] *= count - 1
    x, y = make_classification(rows, columns, n_classes=count, **options)
    y = y if classes else x[:, :6] @ np.arange(6) + 3 * y + 0.1
    return x * np.geomspace(0.1, 20, columns) + 50, y


def scorer_for(learner, x, y, scoring, splitter=None):
    learner, data = TypeAdapter(AnyLearner).validate_python(learner), with_labels(as_dataset(x), y)
    target = learner.target(data, scoring, "auto")
    folds = (splitter or Shuffled(n_splits=3)).folds(Labels.of(data, target, 0))
    return learner.scorer(learner.problem(StackedRows((data,)), target, folds, scoring, 0)), folds


def refitted(model, x, y, folds, subset, scoring):
    x, masks = x[:, subset], [(folds.training(at), folds.testing(at)) for at in range(len(folds))]
    return [get_scorer(scoring)(model.fit(x[a], y[a]), x[b], y[b]) for a, b in masks]


def assert_as_refitted(learner, model, x, y, scoring, batches=BATCHES, splitter=None, rtol=1e-7):
    scorer, folds = scorer_for(learner, x, y, scoring, splitter)
    x = x.toarray() if scipy.sparse.issparse(x) else x
    for batch in batches:
        expected = [refitted(model, x, y, folds, subset, scoring) for subset in batch]
        assert_allclose(scorer.score(batch).values, expected, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize(
    ("classes", "scoring"),
    [
        *product([2, 3], ["balanced_accuracy", "neg_log_loss", "neg_brier_score"]),
        (2, "roc_auc"),
        (2, "average_precision"),
        (3, "roc_auc_ovr"),
        (3, "recall_macro"),
    ],
)
@pytest.mark.parametrize(
    ("learner", "model"),
    [
        ({"lda": {"shrinkage": "auto"}}, ShrunkLda(shrinkage="auto")),
        ({"lda": {"shrinkage": 0.4}}, ShrunkLda(shrinkage=0.4)),
        ("lda", LinearDiscriminantAnalysis()),
        ("qda", QuadraticDiscriminantAnalysis()),
        ({"qda": {"reg_param": 0.3}}, QuadraticDiscriminantAnalysis(reg_param=0.3)),
        ("gaussian_nb", GaussianNB()),
        ("knn", KNeighborsClassifier()),
        ({"logistic": {"C": 0.5}}, standardized(CONVERGED)),
        ({"logistic": {"C": 0.5, "standardize": False}}, CONVERGED),
        (GaussianNB(), GaussianNB()),
    ],
)
def test_classifiers(learner, model, classes, scoring):
    iterated = "logistic" in str(learner) and scoring.startswith("neg_")
    assert_as_refitted(learner, model, *problem(classes), scoring, rtol=1e-4 if iterated else 1e-7)


@pytest.mark.parametrize(("classes", "scoring"), [(3, "balanced_accuracy"), (2, "roc_auc")])
def test_ridge_on_classes(classes, scoring):
    model = RidgeClassifier(30)
    assert_as_refitted({"ridge": {"alpha": 30}}, standardized(model), *problem(classes), scoring)
    plain = {"ridge": {"alpha": 30, "standardize": False}}
    assert_as_refitted(plain, model, *problem(classes), scoring)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("sparse", [False, True])
def test_ridge_is_ranked_on_its_squared_error_on_indicators(classes, sparse, monkeypatch):
    monkeypatch.setattr(learners, "_MOST_FILLED_COLUMNS", 10)
    x, y = sparse_problem(classes) if sparse else problem(classes, 60, 80)
    scorer, folds = scorer_for("ridge", x, y, None)
    x, indicators = x.toarray() if sparse else x, np.eye(classes)[y]
    for batch in [*BATCHES, [tuple(range(70))]]:
        expected = [
            refitted(standardized(Ridge()), x, indicators, folds, subset, "neg_mean_squared_error")
            for subset in batch
        ]
        assert_allclose(scorer.score(batch).values, expected, rtol=1e-5)


@pytest.mark.parametrize("learner", ["lda", LinearDiscriminantAnalysis()])
def test_overconfident_probabilities_are_tempered_and_sound_ones_are_not(learner):
    random = np.random.default_rng(0)
    y = np.arange(3000) < 90
    x = np.c_[random.random(3000) < 0.05 + 0.45 * y, random.normal(size=(3000, 2)) + y[:, None]]
    scorer, folds = scorer_for(learner, x, y, None)
    expected = np.zeros((3, 8, len(folds)))
    for column, power, split in np.ndindex(expected.shape):
        train, test = folds.training(split), folds.testing(split)
        model = LinearDiscriminantAnalysis().fit(x[train, column, None], y[train])
        prior = np.log(y[train].mean() / (1 - y[train].mean()))
        odds = prior + (model.decision_function(x[test, column, None]) - prior) / 2**power
        proba = 1 / (1 + np.exp(np.where(y[test], -odds, odds)))
        least = 0.01 * np.where(y[test], y[train].mean(), 1 - y[train].mean()) * (power > 0)
        expected[column, power, split] = np.log(np.maximum(proba, least)).mean()
    best = expected[0].mean(axis=1).argmax()
    assert expected[0, 0].mean() < baseline(scorer.problem) < expected[0, best].mean()
    assert_allclose(scorer.score([(0,), (1,), (2,)]).values, expected[[0, 1, 2], [best, 0, 0]])
    assert_allclose(scorer.score([(0,)]).values, expected[[0], [best]])


@pytest.mark.parametrize(
    ("classes", "scoring"),
    [
        *product([0], ["r2", "neg_root_mean_squared_error", "neg_median_absolute_error"]),
        *product([2, 3], ["accuracy", "f1_macro", "neg_log_loss", "neg_brier_score"]),
        (2, "roc_auc"),
        (2, "average_precision"),
    ],
)
def test_the_baseline_is_the_score_of_a_dummy(classes, scoring):
    x, y = problem(classes)
    scorer, folds = scorer_for("knn", x, y, scoring, Ordered(n_splits=3))
    dummy = DummyClassifier() if classes else DummyRegressor()
    assert_allclose(baseline(scorer.problem), np.mean(refitted(dummy, x, y, folds, [0], scoring)))


@pytest.mark.parametrize("learner", ["lda", {"lda": {"shrinkage": "auto"}}, "qda", "gaussian_nb"])
@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc"])
def test_a_column_constant_in_each_class_is_perfect_and_a_constant_one_is_chance(learner, scoring):
    y = np.arange(60) % 2
    x = np.c_[0.1 + 1e-3 * y, np.full(60, 0.7), np.random.default_rng(0).normal(size=(60, 60))]
    scorer, _ = scorer_for(learner, x, y, scoring)
    subsets = [(0,), (1,), (0, 1, 2), tuple(range(62))]
    assert_allclose(scorer.score(subsets).values.mean(axis=1), [1, 0.5, 1, 1])


@pytest.mark.parametrize(
    ("learner", "model", "scoring"),
    [
        ("linear", LinearRegression(), "r2"),
        ({"ridge": {"alpha": 30}}, standardized(Ridge(30)), "neg_root_mean_squared_error"),
        ({"ridge": {"alpha": 30, "standardize": False}}, Ridge(30), "r2"),
        ("ridge", standardized(Ridge()), "neg_mean_absolute_error"),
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
    assert_as_refitted("ridge", standardized(Ridge()), *problem(0, 60, 80), "r2", batches)
    assert_as_refitted("knn", KNeighborsClassifier(), *problem(2, 60, 80), "accuracy", batches)
    model = LinearDiscriminantAnalysis()
    assert_as_refitted("lda", model, *problem(2, 60, 80), "accuracy", batches)
    shrunk, model = {"lda": {"shrinkage": "auto"}}, ShrunkLda(shrinkage="auto")
    assert_as_refitted(shrunk, model, *problem(3, 60, 80), "neg_log_loss", batches)


def test_a_class_that_a_fold_never_trains_on():
    x, y = problem(2)
    y[7] = 5
    for learner, model in [
        ("lda", LinearDiscriminantAnalysis()),
        ("ridge", standardized(RidgeClassifier())),
    ]:
        assert_as_refitted(learner, model, x, y, "accuracy", BATCHES[1:2])
    assert_as_refitted(
        {"logistic": {"C": 0.5}}, standardized(CONVERGED), x, y, "accuracy", BATCHES[1:2]
    )


def test_running_distances_break_ties_as_the_plain_search_does():
    x, y = problem(3, 700)
    x = (np.random.default_rng(0).integers(0, 3, x.shape) - 0.3) / 0.7
    assert_as_refitted("knn", KnnClassifier(5), x, y, "accuracy")


@pytest.mark.parametrize("levels", [3, 30, 10**6])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_shortlists_and_trees_find_the_neighbours_of_the_plain_search(levels, unit, monkeypatch):
    random = np.random.default_rng(0)
    x = random.integers(levels, size=(400, 12)) / 7 * unit * np.geomspace(1, 4, 12)
    y, model = random.standard_normal(400), KnnRegressor(5)
    forward = [[(*first, last) for last in range(3, 12)] for first in [(), (0,), (0, 1, 2)]]
    monkeypatch.setattr(KnnScorer, "tasks_per_thread", 1)
    monkeypatch.setattr(subset_search, "_TREE_ROWS", 50)
    assert_as_refitted("knn", model, x, y, "r2", [*forward, [(1, 2)]])
    classes, model = np.digitize(y, [-1, 0]), KnnClassifier(5)
    assert_as_refitted("knn", model, x, classes, "neg_brier_score", [*forward, [(1, 2)]])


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
        ("ridge", standardized(Ridge()), 0),
        ({"ridge": {"standardize": False}}, Ridge(), 0),
        ("ridge", standardized(RidgeClassifier()), 3),
        ({"lda": {"shrinkage": "auto"}}, ShrunkLda(shrinkage="auto"), 3),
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
    assert_allclose(lloyd(x.T.copy(), x[:5].copy()), theirs.cluster_centers_)
    labels = np.append(theirs.labels_[:-1], 9)
    assert_allclose(silhouettes(x, labels).mean(), silhouette_score(x, labels))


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
    assert_as_refitted({"logistic": {"C": 0.5}}, standardized(CONVERGED), x, y, "accuracy", batches)
    assert_as_refitted("lda", LinearDiscriminantAnalysis(), x, y, "f1_macro", batches)
