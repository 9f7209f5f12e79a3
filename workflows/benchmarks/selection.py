"""Feature selection through the Python APIs. Every wrapper gets the same five folds."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome, Script, Stopwatch

JOBS = 2
TOP = 50
# What dimpipe ranks subsets on by default; the peers are told to do the same.
SCORINGS = dict.fromkeys(["auto", "lda", "logistic", "tree"], "neg_log_loss")
SCORINGS["knn"] = "neg_brier_score"


def prepare(rows: int, columns: int, relevant: int, classes: bool, folder: Path, scale: float):
    """Correlated columns, of which a few, of unequal weight, make the target."""
    import numpy as np

    random = np.random.default_rng(0)
    rows = max(round(rows * scale), 300)
    x = random.standard_normal((rows, columns)) + 0.5 * random.standard_normal((rows, 1))
    chosen = random.permutation(columns)[:relevant]
    signs = np.resize([1, -1], relevant)
    y = x[:, chosen] @ (np.linspace(1, 0.6, relevant) * signs) + 0.5 * random.standard_normal(rows)
    np.savez(folder / "data.npz", x=x, y=(y > 0).astype(int) if classes else y, chosen=chosen)


def load(folder: Path):
    import numpy as np

    with np.load(folder / "data.npz") as data:
        return data["x"], data["y"]


def share_found(folder: Path, found) -> float:
    import numpy as np

    return np.isin(np.load(folder / "data.npz")["chosen"], found).mean()


def estimator(name: str):
    from sklearn import discriminant_analysis, linear_model, neighbors, svm, tree

    return {
        "ridge": linear_model.Ridge(),
        "knn": neighbors.KNeighborsClassifier(),
        "lda": discriminant_analysis.LinearDiscriminantAnalysis("lsqr"),
        "auto": discriminant_analysis.LinearDiscriminantAnalysis("lsqr", shrinkage="auto"),
        "logistic": linear_model.LogisticRegression(),
        "svc": svm.SVC(),
        "tree": tree.DecisionTreeClassifier(max_depth=8, random_state=0),
    }[name]


def folds():
    from sklearn.model_selection import KFold

    return KFold(5, shuffle=True, random_state=0)


def timed(selector, x, y, chosen) -> Outcome:
    with Stopwatch() as watch:
        selector.fit(x, y)
    return Outcome(chosen(selector), seconds=watch.seconds)


def dimpipe_fit(selector, x, y) -> Outcome:
    import dimpipe

    with dimpipe.settings(threads=JOBS) as session, Stopwatch() as watch:
        selector.fit(x, y)
    return Outcome(selector.get_support(indices=True), len(session.passes), watch.seconds)


def dimpipe_forward(name: str, count: int, folder: Path, output: Path) -> Outcome:
    import dimpipe

    learner = estimator(name) if name in ("svc", "tree") else name
    return dimpipe_fit(dimpipe.WrapperSelector(learner, "forward", count, folds()), *load(folder))


def dimpipe_on_workers(workers: int, name: str, count: int, folder: Path, output: Path) -> Outcome:
    from distributed import Client, LocalCluster

    import dimpipe

    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", **loopback}
    with LocalCluster(**options) as cluster, Client(cluster):
        # A first small fit has the workers import the libraries.
        x, y = load(folder)
        dimpipe.WrapperSelector(estimator(name), "forward", 1).fit(x[:100], y[:100])
        return dimpipe_forward(name, count, folder, output)


def sklearn_forward(name: str, count: int, folder: Path, output: Path) -> Outcome:
    from sklearn.feature_selection import SequentialFeatureSelector

    options = {"n_features_to_select": count, "cv": folds(), "n_jobs": JOBS}
    selector = SequentialFeatureSelector(estimator(name), scoring=SCORINGS.get(name), **options)
    return timed(selector, *load(folder), lambda fitted: fitted.get_support(indices=True))


def mlxtend_forward(name: str, count: int, folder: Path, output: Path) -> Outcome:
    from mlxtend.feature_selection import SequentialFeatureSelector

    selector = SequentialFeatureSelector(
        estimator(name), count, scoring=SCORINGS.get(name), cv=folds(), n_jobs=JOBS
    )
    return timed(selector, *load(folder), lambda fitted: list(map(int, fitted.k_feature_idx_)))


def forward_case(name: str, rows: int, columns: int, count: int, *more: Script) -> Case:
    return Case(
        f"forward-{name}",
        f"Forward selection by `{name}`: {count} of {columns} columns, {rows:,} rows",
        partial(prepare, rows, columns, count, name != "ridge"),
        share_found,
        [
            Script("dimpipe", partial(dimpipe_forward, name, count)),
            *more,
            Script("scikit-learn", partial(sklearn_forward, name, count), slow=True),
            Script("mlxtend", partial(mlxtend_forward, name, count), slow=True),
        ],
        measure="True columns found",
    )


def on_workers(name: str, count: int) -> list[Script]:
    return [
        Script(f"dimpipe, {words}", partial(dimpipe_on_workers, workers, name, count), slow=True)
        for workers, words in ((1, "one worker"), (2, "two workers"))
    ]


def prepare_fashion(rows: int, folder: Path, scale: float):
    import numpy as np

    from workflows.fashion_mnist import load_fashion_mnist

    rows, (x, y) = max(round(rows * scale), 300), load_fashion_mnist()
    np.savez(folder / "data.npz", x=x[:rows], y=y[:rows])


def test_accuracy(folder: Path, found) -> float:
    """Of linear discriminant analysis on the chosen pixels, on Fashion-MNIST's own test set."""
    from workflows.fashion_mnist import load_fashion_mnist

    (x, y), (test, truth) = load_fashion_mnist(), load_fashion_mnist("t10k")
    return estimator("lda").fit(x[:, found], y).score(test[:, found], truth)


def dimpipe_rank(criterion: str, folder: Path, output: Path) -> Outcome:
    import dimpipe

    return dimpipe_fit(dimpipe.FilterSelector(criterion, n_features=TOP), *load(folder))


def sklearn_information(folder: Path, output: Path) -> Outcome:
    from sklearn.feature_selection import SelectKBest, mutual_info_classif

    selector = SelectKBest(partial(mutual_info_classif, random_state=0, n_jobs=JOBS), k=TOP)
    return timed(selector, *load(folder), lambda fitted: fitted.get_support(indices=True))


def skrebate_relief(folder: Path, output: Path) -> Outcome:
    from skrebate import ReliefF

    (x, y), selector = load(folder), ReliefF(TOP, n_neighbors=10, n_jobs=JOBS)
    return timed(selector, x.astype(float), y, lambda fitted: fitted.top_features_[:TOP])


def prepare_long(folder: Path, scale: float):
    """Small whole numbers, so that ten million rows take a few gigabytes of disk."""
    import numpy as np
    import zarr

    rows, chunk, random = max(round(10_000_000 * scale), 10_000), 10_000, np.random.default_rng(0)
    chosen, group = random.permutation(512)[:20], zarr.create_group(folder / "data.zarr")
    x = group.create_array("X", shape=(rows, 512), chunks=(chunk, 512), dtype="uint8")
    y = random.standard_normal(rows)
    for top in range(0, rows, chunk):
        height = min(chunk, rows - top)
        x[top : top + height] = values = random.integers(0, 256, (height, 512), np.uint8) >> 6
        y[top : top + height] += values[:, chosen] @ np.linspace(1, 0.1, 20)
    group.create_array("y", data=y)
    np.savez(folder / "data.npz", chosen=chosen)


def long_job(folder: Path) -> dict:
    return {
        "input": {"path": str(folder / "data.zarr"), "array": "X", "target": "y"},
        "steps": [{"select_wrapper": {"learner": "ridge", "n_features": 20}}],
        "evaluate": False,
        "memory": "1GB",
    }


CASES = [
    forward_case("ridge", 100_000, 100, 10),
    forward_case("knn", 2600, 200, 6),
    forward_case("auto", 100_000, 100, 10),
    forward_case("lda", 100_000, 100, 10),
    forward_case("logistic", 100_000, 100, 10),
    forward_case("svc", 2500, 20, 3, *on_workers("svc", 3)),
    forward_case("tree", 2000, 40, 4),
    Case(
        "mutual-information",
        f"The top {TOP} pixels of Fashion-MNIST by mutual information",
        partial(prepare_fashion, 60_000),
        test_accuracy,
        [
            Script("dimpipe", partial(dimpipe_rank, "mutual_information")),
            Script("scikit-learn", sklearn_information, slow=True),
        ],
        measure="Test accuracy",
    ),
    Case(
        "relief",
        f"The top {TOP} pixels by ReliefF, on 2,000 rows of Fashion-MNIST",
        partial(prepare_fashion, 2000),
        test_accuracy,
        [
            Script("dimpipe", partial(dimpipe_rank, "relief")),
            Script("skrebate", skrebate_relief, slow=True),
        ],
        measure="Test accuracy",
    ),
    Case(
        "forward-long",
        "Forward selection by `ridge`: 20 of 512 columns, 10,000,000 rows of Zarr",
        prepare_long,
        share_found,
        [
            Command(
                "dimpipe, `memory: 1GB`, writing the rows",
                long_job,
                lambda pipeline: pipeline[-1].get_support(indices=True),
                slow=True,
            )
        ],
        measure="True columns found",
    ),
]
