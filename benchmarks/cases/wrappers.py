"""Every learner and search of `select_wrapper`. In a tuned case all get the same five folds."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.cases.selection import (
    GENES,
    LEVELS,
    MIDDLING,
    QUICKEST_LDA,
    RATED_WORDS,
    SMALL_NUMBERS,
    highest,
    selection_case,
    selector_peer,
)
from benchmarks.contestants import JOBS, Command, Dimpipe, Peer, Script, named, sklearn
from benchmarks.inputs import load_arrays, planted
from benchmarks.synthetic import RELEVANT

EVALUATIONS = 300
"""How many subsets a stochastic search may score, on either side."""
FOLDS = sklearn("model_selection.KFold", 5, shuffle=True, random_state=0)


def scoring_for(learner) -> str | None:
    """What dimpipe ranks subsets on by default, for the peers to do the same."""
    if not hasattr(learner, "predict_proba"):
        return None  # the learner's own score
    return "neg_brier_score" if hasattr(learner, "n_neighbors") else "neg_log_loss"


def by_mlxtend(kind, x, y, learner, cv=5, scoring=None, **options):
    """Sequential or exhaustive search."""
    scoring = scoring or scoring_for(learner)
    fitted = kind(learner, scoring=scoring, cv=cv, n_jobs=JOBS, **options).fit(x, y)
    return getattr(fitted, "best_idx_", None) or fitted.k_feature_idx_


def _by_sklearn(kind, x, y, learner, **options):
    selector = kind(learner, scoring=scoring_for(learner), n_jobs=JOBS, **options)
    return selector.fit(x, y).get_support(indices=True)


def _by_silhouette(kind, x, y, learner, count: int):
    from sklearn.metrics import silhouette_score

    def scoring(model, rows, y=None):
        return silhouette_score(rows, model.predict(rows))

    selector = kind(learner, n_features_to_select=count, scoring=scoring, n_jobs=JOBS)
    return selector.fit(x).get_support(indices=True)


def _by_niapy(algorithm, x, y, learner):
    """A point of the search space stands for the columns at which it is highest."""
    from niapy.problems import Problem
    from niapy.task import Task
    from sklearn.model_selection import cross_val_score

    scoring = scoring_for(learner)

    class Subsets(Problem):
        def _evaluate(self, point):
            return -cross_val_score(learner, x[:, highest(point)], y, scoring=scoring).mean()

    task = Task(Subsets(x.shape[1], 0, 1), max_evals=EVALUATIONS)
    return highest(algorithm(seed=0).run(task)[0])


def _mlxtend(learner, count: int = RELEVANT, **options) -> Peer:
    path = "mlxtend.feature_selection.SequentialFeatureSelector"
    return selector_peer(by_mlxtend, path, "mlxtend", learner=learner, k_features=count, **options)


def _niapy(algorithm: str, learner) -> Peer:
    return selector_peer(_by_niapy, f"niapy.algorithms.{algorithm}", "NiaPy", learner=learner)


def write_correlated(
    rows: int, columns: int, relevant: int, classes: bool, folder: Path, scale: float
):
    """Correlated columns, of which a few, of unequal weight, make the target."""
    random = np.random.default_rng(0)
    rows = max(round(rows * scale), 300)
    x = random.standard_normal((rows, columns)) + 0.5 * random.standard_normal((rows, 1))
    chosen = random.permutation(columns)[:relevant]
    signs = np.resize([1, -1], relevant)
    y = x[:, chosen] @ (np.linspace(1, 0.6, relevant) * signs) + 0.5 * random.standard_normal(rows)
    np.savez(folder / "data.npz", x=x, y=(y > 0).astype(int) if classes else y, chosen=chosen)


def _write_long(folder: Path, scale: float):
    """Small whole numbers, so that ten million rows take a few gigabytes of disk."""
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


def _share_found(outcome: Outcome, folder: Path) -> float:
    return outcome.answer.get_support()[np.load(folder / "data.npz")["chosen"]].mean()


FOUND = Measure("True columns found", _share_found)


def _ours(learner, count: int) -> Dimpipe:
    """The learner is the name of one of dimpipe's, or makes one of scikit-learn's."""

    def build():
        chosen = learner if isinstance(learner, str) else learner()
        return named("dimpipe.WrapperSelector")(chosen, "forward", count, FOLDS())

    return Dimpipe("dimpipe", build, settings={"threads": JOBS})


def _on_workers(workers: int, learner, count: int, folder: Path, output: Path) -> Outcome:
    from distributed import Client, LocalCluster

    import dimpipe

    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", **loopback}
    with LocalCluster(**options) as cluster, Client(cluster):
        # A first small fit has the workers import the libraries.
        x, y = load_arrays(folder)
        dimpipe.WrapperSelector(learner(), "forward", 1).fit(x[:100], y[:100])
        return _ours(learner, count).run(folder, output)


def _forward(name: str, learner, rows: int, columns: int, count: int, *more: Script) -> Case:
    write = partial(write_correlated, rows, columns, count, name != "ridge")
    shared = {"learner": learner, "cv": FOLDS}
    return Case(
        f"forward-{name}",
        f"Forward selection of {count} columns by `{name}`",
        Input(f"forward-{name}", f"{rows:,} x {columns}", write),
        FOUND,
        [
            _ours(learner if name in ("svc", "tree") else name, count),
            *more,
            selector_peer(
                _by_sklearn, SEQUENTIAL, "scikit-learn", n_features_to_select=count, **shared
            ),
            _mlxtend(count=count, **shared),
        ],
    )


def _wrapper(learner, search, data: Input, peer=None, count=RELEVANT, **options) -> Case:
    parameters = {"learner": learner, "search": search, "n_features": count}
    if peer and peer.name == "NiaPy":
        parameters["max_evaluations"] = EVALUATIONS
    words = [
        learner if isinstance(learner, str) else "a decision tree",
        search if isinstance(search, str) else "floating forward",
    ]
    return selection_case("wrapper", words, data, peer, parameters, **options)


RIDGE = sklearn("linear_model.Ridge")
LINEAR = sklearn("linear_model.LinearRegression")
LOGISTIC = sklearn("linear_model.LogisticRegression")
LDA = sklearn("discriminant_analysis.LinearDiscriminantAnalysis")
SHRUNK_LDA = sklearn("discriminant_analysis.LinearDiscriminantAnalysis", "lsqr", shrinkage="auto")
BAYES = sklearn("naive_bayes.GaussianNB")
KNN = sklearn("neighbors.KNeighborsRegressor")
SVC = sklearn("svm.SVC")
TREE = "tree.DecisionTreeClassifier"

SEQUENTIAL = "sklearn.feature_selection.SequentialFeatureSelector"
SILHOUETTE = selector_peer(_by_silhouette, SEQUENTIAL, learner=sklearn("cluster.KMeans"), count=3)
EXHAUSTIVE = selector_peer(
    by_mlxtend,
    "mlxtend.feature_selection.ExhaustiveFeatureSelector",
    "mlxtend",
    learner=sklearn("discriminant_analysis.QuadraticDiscriminantAnalysis"),
    min_features=3,
    max_features=3,
    print_progress=False,
)
SVC_ON_WORKERS = [
    Script("dimpipe, one worker", partial(_on_workers, 1, SVC, 3)),
    Script("dimpipe, two workers", partial(_on_workers, 2, SVC, 3)),
]
LONG_JOB = {
    "input": {"array": "X", "target": "y"},
    "steps": [{"select_wrapper": {"learner": "ridge", "n_features": 20}}],
    "evaluate": False,
    "memory": "1GB",
}
SMALL = planted(1_500, 16, "float64", 3)

CASES = [
    _forward("ridge", RIDGE, 100_000, 100, 10),
    _forward("knn", sklearn("neighbors.KNeighborsClassifier"), 2600, 200, 6),
    _forward("auto", SHRUNK_LDA, 100_000, 100, 10),
    _forward("lda", QUICKEST_LDA, 100_000, 100, 10),
    _forward("logistic", LOGISTIC, 100_000, 100, 10),
    _forward("svc", SVC, 2500, 20, 3, *SVC_ON_WORKERS),
    _forward("tree", sklearn(TREE, max_depth=8, random_state=0), 2000, 40, 4),
    Case(
        "forward-long",
        "Forward selection of 20 columns by `ridge`",
        Input("forward-long", "10,000,000 x 512 in Zarr", _write_long),
        FOUND,
        [Command("dimpipe, `memory: 1GB`, writing the rows", LONG_JOB, "data.zarr")],
    ),
    # The peer does without the shrinkage, which would slow it.
    _wrapper("auto", "forward", planted(20_000, 50, "float32", 6), _mlxtend(QUICKEST_LDA)),
    _wrapper("ridge", "forward", MIDDLING, _mlxtend(RIDGE), commands=True),
    _wrapper("ridge", "forward", RATED_WORDS),
    _wrapper("linear", "backward", SMALL_NUMBERS, _mlxtend(LINEAR, forward=False)),
    _wrapper("lda", {"forward": {"floating": True}}, LEVELS, _mlxtend(LDA, floating=True)),
    _wrapper("lda", "rank", GENES),
    _wrapper("qda", "exhaustive", SMALL, EXHAUSTIVE, 3),
    _wrapper("gaussian_nb", "genetic", LEVELS, _niapy("basic.GeneticAlgorithm", BAYES)),
    _wrapper("ridge", "random", SMALL_NUMBERS, _niapy("other.RandomSearch", RIDGE)),
    _wrapper("lda", "particle_swarm", SMALL, _niapy("basic.ParticleSwarmOptimization", LDA)),
    _wrapper("knn", "annealing", SMALL_NUMBERS, _niapy("other.SimulatedAnnealing", KNN)),
    _wrapper("ridge", "ant_colony", planted(8_000, 100, "float32", 60)),
    _wrapper("knn", "forward", planted(40_000, 10, "float64"), _mlxtend(KNN, 3), 3),
    _wrapper("logistic", "forward", planted(3_000, 14, "float32", 25), _mlxtend(LOGISTIC, 3), 3),
    _wrapper("kmeans", "forward", planted(6_000, 12, "float64"), SILHOUETTE, 3),
    _wrapper(
        {"estimator": {"class": f"sklearn.{TREE}"}}, "forward", SMALL, _mlxtend(sklearn(TREE))
    ),
]
