"""Nearest-neighbour recognition at 1 to 100 principal components, through the Python APIs.

dimpipe's time is that of a whole `dimpipe.run`: reading, the sweep, the last fit and the result
with its report. The peer's is that of `GridSearchCV.fit` on arrays that are already loaded.
"""

import os
from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Outcome, Script, Stopwatch

JOBS = 2
SIZES = 100


def save(folder: Path, **arrays) -> None:
    """With the oracle's counts: float64 PCA by LAPACK, and every distance at every size."""
    import numpy as np

    np.savez(folder / "data.npz", **arrays)
    mean = arrays["x"].mean(axis=0, dtype=float)
    centred = arrays["x"] - mean
    axes = np.linalg.eigh(centred.T @ centred)[1][:, : -SIZES - 1 : -1]
    train, test = centred @ axes, (arrays["test_x"] - mean) @ axes
    counts = np.zeros(SIZES, int)
    for size in range(1, SIZES + 1):
        # Half the squared distance, less what is the same for all of a query's rows.
        known = np.vstack([train[:, :size].T, (train[:, :size] ** 2).sum(axis=1) / 2])
        queries = np.column_stack([-test[:, :size], np.ones(len(test))])
        parts = np.array_split(queries, len(test) // 50 + 1)
        nearest = np.concatenate([(part @ known).argmin(axis=1) for part in parts])
        counts[size - 1] = np.sum(arrays["y"][nearest] == arrays["test_y"])
    np.save(folder / "counts.npy", counts)


def prepare_faces(folder: Path, scale: float) -> None:
    import numpy as np
    from scipy.io import loadmat

    path = Path(os.environ.get("DIMPIPE_REFERENCE_DATA", "."), "Yale.mat")
    if not path.exists():
        raise SystemExit("Name the folder that holds Yale.mat in DIMPIPE_REFERENCE_DATA.")
    faces = loadmat(path)
    x, y, random = faces["X"].astype(float), faces["Y"].ravel(), np.random.default_rng(0)
    tested = np.zeros(len(y), bool)
    for person in np.unique(y):
        tested[random.choice(np.flatnonzero(y == person), 3, replace=False)] = True
    save(folder, x=x[~tested], y=y[~tested], test_x=x[tested], test_y=y[tested])


def prepare_fashion(folder: Path, scale: float) -> None:
    from workflows.fashion_mnist import load_fashion_mnist

    train, test = (
        [part[: max(round(len(part) * scale), 200)] for part in load_fashion_mnist(name)]
        for name in ("train", "t10k")
    )
    save(folder, x=train[0], y=train[1], test_x=test[0], test_y=test[1])


def worst_miscount(folder: Path, counts) -> float:
    import numpy as np

    return np.abs(np.load(folder / "counts.npy") - counts).max()


def dimpipe_sweep(folder: Path, output: Path) -> Outcome:
    from dimpipe import PCA, run, settings

    job = {
        "input": {"path": folder / "data.npz", "array": "x", "target": "y"},
        "steps": [PCA.name],
        "sweep": {"pca.n_components": {"from": 1, "to": SIZES}},
        "evaluate": {
            "learner": {"knn": {"n_neighbors": 1}},
            "test": {"array": "test_x", "target": "test_y"},
        },
        "output": output / "result",
    }
    with settings(threads=JOBS), Stopwatch() as watch:
        manifest = run(job, overwrite=True).manifest
    counts = [row["correct"] for row in manifest["evaluation"]["rows"]]
    return Outcome(counts, manifest["passes"], watch.seconds)


def grid_search(folder: Path, output: Path) -> Outcome:
    import numpy as np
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
    return Outcome(counts, seconds=watch.seconds)


def second_call(contestant, folder: Path, output: Path) -> Outcome:
    """With every module loaded, and the peer's worker processes started."""
    contestant(folder, output)
    return contestant(folder, output)


MEASURE = "Worst miscount"
CASES = [
    Case(
        "sweep-faces",
        "Sweep of 100 sizes on the Yale faces, 120 to train and 45 to test",
        prepare_faces,
        worst_miscount,
        [
            Script("dimpipe", dimpipe_sweep),
            Script("GridSearchCV", grid_search),
            Script("dimpipe, second call", partial(second_call, dimpipe_sweep)),
            Script("GridSearchCV, second call", partial(second_call, grid_search)),
        ],
        MEASURE,
    ),
    Case(
        "sweep-fashion",
        "Sweep of 100 sizes on Fashion-MNIST, 60,000 to train and 10,000 to test",
        prepare_fashion,
        worst_miscount,
        [Script("dimpipe", dimpipe_sweep), Script("GridSearchCV", grid_search, slow=True)],
        MEASURE,
    ),
]
