"""Weighted learners and scorings agree with scikit-learn's, and with repeated rows."""

from inspect import signature

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.errors import JobError
from dimpipe.learners.folds import Folds
from dimpipe.learners.scoring.baseline import baseline, evidence
from dimpipe.learners.scoring.metrics import WITHOUT_WEIGHTS
from dimpipe.learners.target import Target
from dimpipe.stats.columns import StackedRows

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN_RIDGE = {"ridge": {"alpha": 9, "standardize": False}}
PLAIN_LOGISTIC = {"logistic": {"standardize": False}}
OF_CLASSES = ["accuracy", "f1_macro", "matthews_corrcoef", "neg_log_loss", "neg_brier_score"]
OF_TWO_CLASSES = ["roc_auc", "average_precision"]
OF_NUMBERS = ["r2", "neg_root_mean_squared_error", "neg_mean_absolute_error"]


def rows_and_target(classes, shape=(150, 4), density=1.0):
    random = np.random.default_rng(0)
    x = random.normal(size=shape) * (random.random(shape) < density)
    signal = x[:, ::2].sum(axis=1) + random.normal(size=shape[0])
    return x, signal.argsort().argsort() * classes // shape[0] if classes else signal


def scored(learner, scoring, x, y, fold, weights, subsets):
    """Each subset's score on each of three folds, and the problem."""
    data = as_dataset(x).labelled("target", y).labelled("weights", weights)
    target = Target.of(data, "test", "regression" if y.dtype.kind == "f" else "classification")
    folds = Folds(fold, ~np.eye(3, dtype=bool), np.eye(3, dtype=bool))
    learner = dimpipe.WrapperSelector(learner=learner).checked().learner
    problem = learner.problem(StackedRows((data,)), target, folds, scoring, 0)
    return learner.scorer(problem).score(subsets).values, problem


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("learner", "oracle", "classes", "scoring"),
    [
        *(("gaussian_nb", GaussianNB(), 2, one) for one in OF_CLASSES + OF_TWO_CLASSES),
        ("gaussian_nb", GaussianNB(), 3, "roc_auc_ovr"),
        *((GaussianNB(), GaussianNB(), 2, one) for one in OF_CLASSES + OF_TWO_CLASSES),
        *((PLAIN_RIDGE, Ridge(9), 0, one) for one in OF_NUMBERS),
        (Ridge(9), Ridge(9), 0, "r2"),
        *((PLAIN_LOGISTIC, LogisticRegression(tol=1e-9), n, "neg_log_loss") for n in (2, 3)),
    ],
    ids=str,
)
def test_scores_are_scikit_learns_under_sample_weight(learner, oracle, classes, scoring):
    (x, y), fold, subsets = rows_and_target(classes), np.arange(150) % 3, [(0, 1), (0, 2)]
    # The last class weighs less than one row in all.
    weights = np.random.default_rng(1).lognormal(size=150) * np.where(y == classes - 1, 0.004, 1)
    found, _ = scored(learner, scoring, x, y, fold, weights, subsets)
    weights /= weights.mean()
    for (member, split), score in np.ndenumerate(found):
        own, test = x[:, subsets[member]], fold == split
        oracle.fit(own[~test], y[~test], sample_weight=weights[~test])
        expected = get_scorer(scoring)(oracle, own[test], y[test], sample_weight=weights[test])
        assert score == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("learner", "classes", "scoring", "shape", "density"),
    [
        *(("lda", 2, one, (90, 4), 1) for one in OF_CLASSES + OF_TWO_CLASSES),
        *(("ridge", 0, one, (90, 4), 1) for one in [*OF_NUMBERS, "neg_max_error"]),
        *(("ridge", 3, one, (90, 4), 1) for one in ["accuracy", "neg_mean_squared_error"]),
        ("qda", 3, None, (90, 4), 1),
        ("logistic", 3, None, (90, 40), 1),
        ("ridge", 0, "r2", (90, 40), 1),
        ("ridge", 0, "r2", (90, 40), 0.3),
        ("ridge", 0, "r2", (30, 90), 1),
        ("ridge", 0, "r2", (30, 600), 0.1),
        ("ridge", 3, None, (30, 600), 0.1),
        ({"lda": {"shrinkage": "auto"}}, 2, "neg_log_loss", (30, 90), 1),
        ({"lda": {"shrinkage": "auto"}}, 2, "neg_log_loss", (30, 600), 0.1),
        (make_pipeline(StandardScaler(), Ridge(30)), 0, "r2", (90, 4), 1),
        (DecisionTreeClassifier(max_depth=1), 2, "accuracy", (90, 4), 1),
    ],
    ids=str,
)
def test_scores_and_evidence_equal_those_of_repeated_rows(
    learner, classes, scoring, shape, density
):
    (x, y), fold = rows_and_target(classes, shape, density), np.arange(shape[0]) % 3
    x = scipy.sparse.csr_array(x) if density < 1 else x
    weights = np.random.default_rng(1).integers(1, 4, shape[0])
    repeats, subsets = np.arange(shape[0]).repeat(weights), [tuple(range(shape[1]))]
    found, problem = scored(learner, scoring, x, y, fold, weights, subsets)
    expected, plain = scored(learner, scoring, x[repeats], y[repeats], fold[repeats], None, subsets)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    base = baseline(plain)
    assert baseline(problem) == pytest.approx(base)
    if gain := evidence(plain, base, repeats):
        assert evidence(problem, base, None)(base + 0.01) == pytest.approx(gain(base + 0.01))


@pytest.mark.parametrize(
    "estimator", [KNeighborsClassifier(), make_pipeline(PCA(), GaussianNB())], ids=str
)
def test_an_estimator_that_would_ignore_weights_is_refused(estimator):
    x, y = rows_and_target(2)
    with pytest.raises(JobError, match=f"{type(estimator).__name__} cannot honour row weights"):
        dimpipe.WrapperSelector(learner=estimator).fit(x, y, sample_weight=1.5 + y)


def test_every_scoring_takes_weights_or_is_known_not_to():
    functions = {name: get_scorer(name)._score_func for name in get_scorer_names()}
    without = {
        name for name, one in functions.items() if "sample_weight" not in signature(one).parameters
    }
    assert without - {"neg_max_error", "max_error"} <= set(WITHOUT_WEIGHTS)


@pytest.mark.parametrize("step", ["WrapperSelector", "EmbeddedSelector"])
def test_a_few_heavy_rows_do_not_pass_for_evidence(step):
    kept = []
    for seed in range(5):
        random = np.random.default_rng(seed)
        x, weights = random.normal(size=(1000, 30)), random.lognormal(0, 1.5, 1000)
        y = x[:, 0] + x[:, 1] + random.normal(size=1000)
        kept.append(getattr(dimpipe, step)().fit(x, y, sample_weight=weights).get_support(True))
    assert all(list(one[:2]) == [0, 1] for one in kept)
    assert sum(map(len, kept)) <= 2 * 5 + 3


def evaluated(name, table, options):
    """The first row of the evaluation, by a test file that is the second half of the table."""
    table[table.test == 0].to_csv(f"{name}.csv", index=False)
    table[table.test == 1].to_csv(f"{name}-test.csv", index=False)
    given = {"path": f"{name}.csv", "columns": list("abcd")}
    given |= {"target": "y"} if "y" in table else {}
    given |= {"weights": "w"} if "w" in table else {}
    job = {"input": given, "steps": ["standardize", {"pca": {"n_components": 2}}], "output": name}
    dimpipe.run(job | {"evaluate": {"test": f"{name}-test.csv", **options}})
    return pd.read_csv(f"{name}/evaluation.csv").iloc[0]


@pytest.fixture
def table(command):
    x, y = rows_and_target(2)
    weights = np.random.default_rng(1).integers(0, 4, 150)
    return pd.DataFrame(x, columns=list("abcd")).assign(y=y, w=weights, test=np.arange(150) // 75)


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "neg_reconstruction_error"])
def test_an_evaluation_equals_that_of_repeated_rows(table, scoring):
    table = table.drop(columns="y") if "reconstruction" in scoring else table
    repeated = table.loc[table.index.repeat(table.w)].drop(columns="w")
    found = evaluated("weighted", table, {"scoring": scoring})
    expected = evaluated("repeated", repeated, {"scoring": scoring})
    columns = ["score", "baseline", "standard_error", "correct"]
    assert_allclose(found[columns].astype(float), expected[columns].astype(float), rtol=1e-8)


def test_the_error_of_a_weighted_accuracy_counts_kishs_effective_size(table):
    found, weights = evaluated("halves", table.assign(w=table.w / 2), {}), table.w[75:]
    kish = weights.sum() ** 2 / (weights @ weights)
    assert found.standard_error == pytest.approx(np.sqrt(found.score * (1 - found.score) / kish))
    assert np.isnan(found.correct)
