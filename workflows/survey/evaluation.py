"""`evaluate`, `sweep` and `compare`, as whole jobs. The peer is given rows that are in memory."""

import json
from functools import partial
from pathlib import Path

from workflows.survey.selection import MANY_CLASSES, planted
from workflows.survey.selection_peers import JOBS, named
from workflows.survey.trial import Fitted, Input, Measure, Peer, Trial


def _score(fitted: Fitted) -> float:
    """Of the steps, or of the best setting. The two sides draw their own folds."""
    if not isinstance(fitted.model, Path):
        return fitted.model.best_score_
    rows = json.loads((fitted.model / "run.json").read_text())["evaluation"]["rows"]
    return max(row["score"] for row in rows)


def _made(path: str, **parameters):
    return named(f"sklearn.{path}")(**parameters)


def _top(function: str, count: int):
    return _made(
        "feature_selection.SelectKBest",
        score_func=named(f"sklearn.feature_selection.{function}"),
        k=count,
    )


def _search(reducers, learner, folds: int):
    """It scores each reducer on the folds, or on a holdout, and refits the best."""
    steps = [("reduce", "passthrough"), ("learn", learner())]
    cv = folds or _made("model_selection.ShuffleSplit", n_splits=1, test_size=0.2, random_state=0)
    return named("sklearn.model_selection.GridSearchCV")(
        _made("pipeline.Pipeline", steps=steps), {"reduce": reducers()}, cv=cv, n_jobs=JOBS
    )


def _trial(name: str, title: str, data: Input, steps, sections, reducers, learner, **options):
    folds = sections["evaluate"].get("cv", 0)
    peer = Peer(
        "`GridSearchCV`",
        partial(_search, reducers, partial(_made, learner[0], **learner[1]), folds),
    )
    return Trial(
        name, title, data, steps, peer, Measure("Best score", _score), sections=sections, **options
    )


def _evaluate(name: str, data: Input, step: dict, reducer, section: dict, *learner, **options):
    """Like the job, the peer also scores the learner on all the columns."""
    title = f"`evaluate`: `{next(iter(step))}`, {name}"
    return _trial(
        f"evaluate-{name.split()[-1]}",
        title,
        data,
        [step],
        {"evaluate": section},
        lambda: [reducer(), "passthrough"],
        learner,
        **{"commands": False} | options,
    )


def _pca(size: int):
    return _made("decomposition.PCA", n_components=size)


FOREST = "ensemble.RandomForestRegressor", {"n_estimators": 15, "max_depth": 6}
SIZES = [2, 4, 6, 10, 20, 40, 80, 160]

TRIALS = [
    _evaluate(
        "knn",
        planted(60_000, 40, "float32", 6),
        {"pca": {"n_components": 4}},
        partial(_pca, 4),
        {"learner": "knn", "test": 0.2},
        *("neighbors.KNeighborsClassifier", {"n_jobs": JOBS}),
        commands=True,
    ),
    _evaluate(
        "lda",
        MANY_CLASSES,
        {"pca": {"n_components": 20}},
        partial(_pca, 20),
        {"learner": "lda", "cv": 5},
        *("discriminant_analysis.LinearDiscriminantAnalysis", {"solver": "lsqr"}),
    ),
    _evaluate(
        "logistic",
        planted(30_000, 150, "float64", 20),
        {"select_filter": {"n_features": 15}},
        partial(_top, "f_classif", 15),
        {"learner": "logistic", "cv": 3},
        *("linear_model.LogisticRegression", {"max_iter": 1000}),
    ),
    _evaluate(
        "ridge",
        planted(30_000, 20_000, "CSR", 12),
        {"select_filter": {"criterion": "chi2", "n_features": 2000}},
        partial(_top, "chi2", 2000),
        {"learner": {"ridge": {"standardize": False}}, "test": 0.2},
        *("linear_model.RidgeClassifier", {}),
    ),
    _evaluate(
        "a random forest",
        planted(6_000, 40, "float32"),
        {"select_filter": {"n_features": 10}},
        partial(_top, "f_regression", 10),
        {"learner": {"estimator": {"class": f"sklearn.{FOREST[0]}", "params": FOREST[1]}}, "cv": 4},
        *FOREST,
    ),
    _trial(
        "sweep",
        "`sweep`: 8 sizes of `select_filter`, ridge",
        planted(500, 25_000, "float64"),
        ["select_filter"],
        {"sweep": {"select_filter.n_features": SIZES}, "evaluate": {"cv": 5}},
        lambda: [_top("f_regression", size) for size in SIZES],
        ("linear_model.Ridge", {}),
    ),
    _trial(
        "compare",
        "`compare`: `pca`, `svd`, `select_filter`, naive Bayes",
        planted(80_000, 120, "int16", 7),
        None,
        {
            "compare": {
                "pca": [{"pca": {"n_components": 10}}],
                "svd": [{"svd": {"n_components": 10}}],
                "filter": [{"select_filter": {"n_features": 10}}],
            },
            "evaluate": {"learner": "gaussian_nb", "cv": 5},
        },
        lambda: [
            _pca(10),
            _made("decomposition.TruncatedSVD", n_components=10),
            _top("f_classif", 10),
        ],
        ("naive_bayes.GaussianNB", {}),
    ),
]
