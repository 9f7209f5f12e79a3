"""`evaluate`, `sweep` and `compare`.

dimpipe's `fit` is a whole `dimpipe.run`: reading, scoring, the last fit, and the result with its
report. The peer's is `GridSearchCV.fit`, on arrays that are already loaded.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Command, Peer, Script, named, run_job, sklearn
from benchmarks.inputs import fashion_mnist, planted
from benchmarks.process import Stopwatch

SIZES = 100
"""A tuned case recognises by the nearest neighbour, on 1 to this many principal components."""


def _save(folder: Path, **arrays) -> None:
    """Saves the arrays, and the oracle's counts: by float64 PCA and every distance."""
    np.savez(folder / "data.npz", **arrays)
    mean = arrays["x"].mean(axis=0, dtype=float)
    centered = arrays["x"] - mean
    axes = np.linalg.eigh(centered.T @ centered)[1][:, : -SIZES - 1 : -1]
    train, test = centered @ axes, (arrays["test_x"] - mean) @ axes
    counts = np.zeros(SIZES, int)
    for size in range(1, SIZES + 1):
        # Half the squared distance, less what is the same for all of a query's rows.
        known = np.vstack([train[:, :size].T, (train[:, :size] ** 2).sum(axis=1) / 2])
        queries = np.column_stack([-test[:, :size], np.ones(len(test))])
        parts = np.array_split(queries, len(test) // 50 + 1)
        nearest = np.concatenate([(part @ known).argmin(axis=1) for part in parts])
        counts[size - 1] = np.sum(arrays["y"][nearest] == arrays["test_y"])
    np.save(folder / "counts.npy", counts)


def _write_faces(folder: Path, scale: float) -> None:
    from scipy.io import loadmat

    path = Path(os.environ.get("DIMPIPE_REFERENCE_DATA", "."), "Yale.mat")
    if not path.exists():
        raise SystemExit("Name the folder that holds Yale.mat in DIMPIPE_REFERENCE_DATA.")
    faces = loadmat(path)
    x, y, random = faces["X"].astype(float), faces["Y"].ravel(), np.random.default_rng(0)
    tested = np.zeros(len(y), bool)
    for person in np.unique(y):
        tested[random.choice(np.flatnonzero(y == person), 3, replace=False)] = True
    _save(folder, x=x[~tested], y=y[~tested], test_x=x[tested], test_y=y[tested])


def _write_images(folder: Path, scale: float) -> None:
    x, y = fashion_mnist(max(round(60_000 * scale), 200))
    test_x, test_y = fashion_mnist(max(round(10_000 * scale), 200), "t10k")
    _save(folder, x=x, y=y, test_x=test_x, test_y=test_y)


def _worst_miscount(outcome: Outcome, folder: Path) -> float:
    return np.abs(np.load(folder / "counts.npy") - outcome.answer).max()


def _sweep(folder: Path, output: Path) -> Outcome:
    from dimpipe import PCA, settings

    job = {
        "input": {"array": "x", "target": "y"},
        "steps": [PCA.name],  # imported before the clock starts, as the peer's is
        "sweep": {"pca.n_components": {"from": 1, "to": SIZES}},
        "evaluate": {
            "learner": {"knn": {"n_neighbors": 1}},
            "test": {"array": "test_x", "target": "test_y"},
        },
    }
    with settings(threads=JOBS):
        outcome = run_job(job, folder, output, "data.npz")
    counts = [row["correct"] for row in outcome.answer["evaluation"]["rows"]]
    return Outcome(counts, outcome.seconds, outcome.passes)


def _grid_search(folder: Path, output: Path) -> Outcome:
    from sklearn.decomposition import PCA
    from sklearn.model_selection import GridSearchCV
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline

    data = np.load(folder / "data.npz")
    x, y = (np.concatenate([data[name], data[f"test_{name}"]]) for name in "xy")
    split = np.split(np.arange(len(y)), [len(data["y"])])
    model = make_pipeline(PCA(random_state=0), KNeighborsClassifier(1))
    search = GridSearchCV(
        model, {"pca__n_components": range(1, SIZES + 1)}, cv=[split], n_jobs=JOBS
    )
    with Stopwatch() as watch:
        search.fit(x, y)
    counts = np.round(search.cv_results_["mean_test_score"] * len(split[1]))
    return Outcome(counts, {"fit": watch.seconds})


def _second_call(contestant, folder: Path, output: Path) -> Outcome:
    """Times a second call, with every module loaded and the peer's workers started."""
    contestant(folder, output)
    return contestant(folder, output)


def _best_score(outcome: Outcome, folder: Path) -> float:
    """The score of the steps, or of the best setting. The two sides draw their own folds."""
    if isinstance(outcome.answer, dict):
        return max(row["score"] for row in outcome.answer["evaluation"]["rows"])
    return outcome.answer.best_score_


def _search(reducers: list, learner, folds: int | None):
    """Scores each reducer on the folds, or on a holdout, and refits the best."""
    from sklearn.model_selection import GridSearchCV, ShuffleSplit
    from sklearn.pipeline import Pipeline

    model = Pipeline([("reduce", "passthrough"), ("learn", learner())])
    cv = folds or ShuffleSplit(n_splits=1, test_size=0.2, random_state=0)
    return GridSearchCV(model, {"reduce": [build() for build in reducers]}, cv=cv, n_jobs=JOBS)


def _survey(name: str, title: str, data: Input, job: dict, reducers, learner, commands=True):
    contestants = [Script("dimpipe", partial(run_job, job))]
    if commands:
        contestants.append(Command("dimpipe, commands", job, "x.*", judged=False))
    search = partial(_search, reducers, learner, job["evaluate"].get("cv"))
    contestants.append(Peer("`GridSearchCV`", search, commands=commands))
    return Case(name, title, data, Measure("Best score", _best_score), contestants, job)


def _evaluate(name: str, data: Input, step: dict, section: dict, reducer, learner, commands=False):
    """Like the job, the peer also scores the learner on all the columns."""
    title = f"`evaluate`: `{next(iter(step))}`, {name}"
    job, reducers = {"steps": [step], "evaluate": section}, [reducer, lambda: "passthrough"]
    return _survey(f"evaluate-{name}", title, data, job, reducers, learner, commands)


def _best(function: str, count: int):
    def build():
        score = named(f"sklearn.feature_selection.{function}")
        return named("sklearn.feature_selection.SelectKBest")(score, k=count)

    return build


MISCOUNT = Measure("Worst miscount", _worst_miscount)
FOREST, FOREST_SIZE = "ensemble.RandomForestRegressor", {"n_estimators": 15, "max_depth": 6}
COUNTS = [2, 4, 6, 10, 20, 40, 80, 160]

CASES = [
    Case(
        "sweep-faces",
        f"A sweep of {SIZES} sizes",
        Input("sweep-faces", "the Yale faces, 120 to train and 45 to test", _write_faces),
        MISCOUNT,
        [
            Script("dimpipe", _sweep),
            Script("GridSearchCV", _grid_search),
            Script("dimpipe, second call", partial(_second_call, _sweep)),
            Script("GridSearchCV, second call", partial(_second_call, _grid_search)),
        ],
    ),
    Case(
        "sweep-fashion",
        f"A sweep of {SIZES} sizes",
        Input("sweep-fashion", "Fashion-MNIST, 60,000 to train and 10,000 to test", _write_images),
        MISCOUNT,
        [Script("dimpipe", _sweep), Script("GridSearchCV", _grid_search)],
    ),
    _evaluate(
        "knn",
        planted(60_000, 40, "float32", 6),
        {"pca": {"n_components": 4}},
        {"learner": "knn", "test": 0.2},
        sklearn("decomposition.PCA", 4),
        sklearn("neighbors.KNeighborsClassifier", n_jobs=JOBS),
        commands=True,
    ),
    _evaluate(
        "lda",
        planted(40_000, 200, "float32", 120),
        {"pca": {"n_components": 20}},
        {"learner": "lda", "cv": 5},
        sklearn("decomposition.PCA", 20),
        sklearn("discriminant_analysis.LinearDiscriminantAnalysis", "lsqr"),
    ),
    _evaluate(
        "logistic",
        planted(30_000, 150, "float64", 20),
        {"select_filter": {"n_features": 15}},
        {"learner": "logistic", "cv": 3},
        _best("f_classif", 15),
        sklearn("linear_model.LogisticRegression", max_iter=1000),
    ),
    _evaluate(
        "ridge",
        planted(30_000, 20_000, "CSR", 12),
        {"select_filter": {"criterion": "chi2", "n_features": 2000}},
        {"learner": {"ridge": {"standardize": False}}, "test": 0.2},
        _best("chi2", 2000),
        sklearn("linear_model.RidgeClassifier"),
    ),
    _evaluate(
        "forest",
        planted(6_000, 40, "float32"),
        {"select_filter": {"n_features": 10}},
        {"learner": {"estimator": {"class": f"sklearn.{FOREST}", "params": FOREST_SIZE}}, "cv": 4},
        _best("f_regression", 10),
        sklearn(FOREST, **FOREST_SIZE),
    ),
    _survey(
        "sweep",
        "`sweep`: 8 sizes of `select_filter`, ridge",
        planted(500, 25_000, "float64"),
        {
            "steps": ["select_filter"],
            "sweep": {"select_filter.n_features": COUNTS},
            "evaluate": {"cv": 5},
        },
        [_best("f_regression", count) for count in COUNTS],
        sklearn("linear_model.Ridge"),
    ),
    _survey(
        "compare",
        "`compare`: `pca`, `svd`, `select_filter`, naive Bayes",
        planted(80_000, 120, "int16", 7),
        {
            "compare": {
                "pca": [{"pca": {"n_components": 10}}],
                "svd": [{"svd": {"n_components": 10}}],
                "filter": [{"select_filter": {"n_features": 10}}],
            },
            "evaluate": {"learner": "gaussian_nb", "cv": 5},
        },
        [
            sklearn("decomposition.PCA", 10),
            sklearn("decomposition.TruncatedSVD", 10),
            _best("f_classif", 10),
        ],
        sklearn("naive_bayes.GaussianNB"),
    ),
]
