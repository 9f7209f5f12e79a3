"""Every filter criterion, search, learner and embedded learner."""

from functools import partial

from workflows.survey import selection_peers as peers
from workflows.survey.inputs import generated, word_counts
from workflows.survey.selection_peers import EVALUATIONS, JOBS, peer
from workflows.survey.trial import Fitted, Input, Measure, Peer, Trial

RELEVANT = 6


def _relevant(columns: int):
    return [columns * (2 * at + 1) // (2 * RELEVANT) for at in range(RELEVANT)]


def _planted(columns: int, dtype: str, classes: int, rows: int):
    """Correlated columns, of which six are wider and make the target."""
    import numpy as np

    random, places = np.random.default_rng(1), _relevant(columns)
    x = random.standard_normal((rows, columns), np.float32)
    x[:, places] *= 1.5
    signal = x[:, places].astype(float)
    x += 0.4 * random.standard_normal((rows, 1), np.float32)
    x = x.astype(dtype) if "float" in dtype else (x + 6).clip(0).astype(dtype)
    if classes <= 2:
        y = signal @ np.linspace(1, 0.6, RELEVANT) + random.standard_normal(rows)
        return x, (y > 0).astype(int) if classes else y
    centres = random.standard_normal((RELEVANT, classes))
    centres *= 2 / np.linalg.norm(centres, axis=0)
    return x, (signal @ centres + random.gumbel(size=(rows, classes))).argmax(axis=1)


def _planted_words(columns: int, classes: int, rows: int):
    """Counts of words, in which six columns are replaced by counts that make the target."""
    import scipy.sparse

    x, (planted, y) = (
        word_counts(rows, columns, 40)[0],
        _planted(RELEVANT, "float64", classes, rows),
    )
    others = [column for column in range(columns) if column not in _relevant(columns)]
    x = scipy.sparse.hstack([scipy.sparse.csr_array(planted.round().clip(0)), x[:, others]], "csr")
    order = sorted(range(columns), key=[*_relevant(columns), *others].__getitem__)
    return x[:, order].sorted_indices(), y


def planted(rows: int, columns: int, dtype: str, classes: int = 0, chunks=None) -> Input:
    """`dtype` may be "CSR". With no classes the target is a number."""
    title = f"{rows:,} x {columns:,} {dtype}, " + (f"{classes} classes" if classes else "numbers")
    make = partial(_planted, columns, dtype, classes)
    if dtype == "CSR":
        make = partial(_planted_words, columns, classes)
    if chunks:
        title += f", chunks of {chunks[0]:,} x {chunks[1]:,}"
    return generated(f"planted-{rows}-{columns}-{dtype}-{classes}", title, rows, make, chunks)


TALL = planted(600_000, 150, "float32", 5)
BY_COLUMN = planted(400_000, 160, "float64", chunks=(400_000, 1))
TINY_CHUNKS = planted(150_000, 90, "int16", chunks=(50, 90))
MANY_CLASSES = planted(40_000, 200, "float32", 120)
MIDDLING = planted(12_000, 60, "float64")
LEVELS = planted(2_500, 40, "uint8", 4)
GENES = planted(400, 25_000, "float32", 3)
WIDE = planted(300, 20_000, "float64")
WORDS = planted(200_000, 50_000, "CSR", 30)
FEW_WORDS = planted(5_000, 20_000, "CSR", 8)
RATED_WORDS = planted(8_000, 20_000, "CSR")
SMALL = planted(1_500, 16, "float64", 3)
SMALL_NUMBERS = planted(700, 30, "float32")


def _f_score(fitted: Fitted) -> float:
    """Of the columns kept, against those that make the target: 1 if they are the same."""
    support = fitted.model.support_
    return 2 * support[_relevant(len(support))].sum() / (support.sum() + RELEVANT)


FOUND = Measure("F of true columns", _f_score)


def _trial(
    step: str, words: str, data: Input, rival: Peer | None, chosen: dict, **options
) -> Trial:
    name = "-".join([step, *words.replace("`", "").replace(",", "").split(), data.name[8:]])
    options = {"commands": False, "settings": {"evaluate": False}} | options
    steps = [{f"select_{step}": chosen}]
    return Trial(name, f"`select_{step}`: {words}", data, steps, rival, FOUND, **options)


def _filter(criterion: str, data: Input, rival=None, search=None, count=RELEVANT, **options):
    words = criterion + f", {search}" * bool(search)
    chosen = {"criterion": criterion, "search": search, "n_features": count}
    return _trial("filter", words, data, rival, chosen, **options)


def _wrapper(learner, search, data: Input, rival=None, count=RELEVANT, **options) -> Trial:
    chosen = {"learner": learner, "search": search, "n_features": count}
    if rival and rival.name.startswith("NiaPy"):
        chosen["max_evaluations"] = EVALUATIONS
    learner = learner if isinstance(learner, str) else "a decision tree"
    search = search if isinstance(search, str) else "floating forward"
    return _trial("wrapper", f"{learner}, {search}", data, rival, chosen, **options)


def _embedded(learner: str, data: Input, rival=None, count=RELEVANT, **options) -> Trial:
    chosen = {"learner": learner, "n_features": count}
    return _trial("embedded", f"{learner}, {count}", data, rival, chosen, **options)


def _scores(name: str, **options) -> Peer:
    return peer(peers.by_scores, f"sklearn.feature_selection.{name}", count=RELEVANT, **options)


def _fitted(path: str, **options) -> Peer:
    return peer(peers.by_attribute, path, count=RELEVANT, **options)


def _sequential(learner: str, count: int = RELEVANT, **options) -> Peer:
    path = "mlxtend.feature_selection.SequentialFeatureSelector"
    return peer(peers.by_mlxtend, path, "mlxtend", learner=learner, k_features=count, **options)


def _niapy(algorithm: str, learner: str) -> Peer:
    path = f"niapy.algorithms.{algorithm}"
    return peer(peers.by_niapy, path, "NiaPy", learner=learner, count=RELEVANT)


def _skfeature(path: str, **options) -> Peer:
    return peer(peers.by_skfeature, f"skfeature.function.{path}", "skfeature", **options)


RIDGE, LINEAR = "linear_model.Ridge", "linear_model.LinearRegression"
LDA = "discriminant_analysis.LinearDiscriminantAnalysis"
QDA = "discriminant_analysis.QuadraticDiscriminantAnalysis"
KNN, BAYES = "neighbors.KNeighborsRegressor", "naive_bayes.GaussianNB"
TREE = "tree.DecisionTreeClassifier"
LASSO = peer(peers.by_lasso, "sklearn.linear_model.LassoCV")
VARIANCE = _fitted("sklearn.feature_selection.VarianceThreshold", attribute="variances_")
COSINE = peer(peers.by_cosine, "sklearn.metrics.pairwise.cosine_similarity", count=RELEVANT)
# Its `mrmr` calls this, but then gives ranks where it was asked for column numbers.
MRMR = _skfeature(
    "information_theoretical_based.LCSI.lcsi",
    gamma=0,
    function_name="MRMR",
    n_selected_features=RELEVANT,
)
EXHAUSTIVE = peer(
    peers.by_mlxtend,
    "mlxtend.feature_selection.ExhaustiveFeatureSelector",
    "mlxtend",
    learner=QDA,
    min_features=3,
    max_features=3,
    print_progress=False,
)
SILHOUETTE = peer(
    peers.by_silhouette,
    "sklearn.feature_selection.SequentialFeatureSelector",
    learner="cluster.KMeans",
    count=3,
)
LARS = peer(peers.by_path, "sklearn.linear_model.lars_path", count=RELEVANT)

TRIALS = [
    _filter("variance", TALL, VARIANCE),
    _filter("f_test", TALL, _scores("f_classif"), commands=True),
    _filter("correlation", BY_COLUMN, _scores("r_regression"), from_file=True),
    _filter("cosine", TINY_CHUNKS, COSINE, from_file=True),
    _filter("chi2", WORDS, _scores("chi2"), commands=True),
    _filter("euclidean", GENES),
    _filter("mahalanobis", MANY_CLASSES, search="forward"),
    _filter("bhattacharyya", MANY_CLASSES),
    _filter("chernoff", LEVELS, search="backward"),
    _filter("entropy", WORDS),
    _filter("mutual_information", MIDDLING, _scores("mutual_info_regression", n_jobs=JOBS)),
    _filter("mutual_information", planted(20_000, 1_500, "CSR", 8), _scores("mutual_info_classif")),
    _filter("conditional_entropy", TALL, search="forward", count=3),
    _filter("consistency", LEVELS, search="genetic", count=3),
    _filter("mrmr", planted(6_000, 150, "uint8", 4), MRMR),
    _filter("mrmr", GENES),
    _filter(
        "cfs", planted(2_500, 20, "uint8", 4), _skfeature("statistical_based.CFS.cfs"), count="auto"
    ),
    _filter(
        "relief",
        planted(1_200, 40, "float64", 3),
        _fitted("skrebate.ReliefF", n_neighbors=10, n_jobs=JOBS),
    ),
    _filter("tree", planted(30_000, 80, "float32"), _fitted("sklearn.tree.DecisionTreeRegressor")),
    _filter("tree", FEW_WORDS, _fitted(f"sklearn.{TREE}")),
    _wrapper("ridge", "forward", MIDDLING, _sequential(RIDGE), commands=True),
    _wrapper("ridge", "forward", RATED_WORDS),
    _wrapper("linear", "backward", SMALL_NUMBERS, _sequential(LINEAR, forward=False)),
    _wrapper("lda", {"forward": {"floating": True}}, LEVELS, _sequential(LDA, floating=True)),
    _wrapper("lda", "rank", GENES),
    _wrapper("qda", "exhaustive", SMALL, EXHAUSTIVE, 3),
    _wrapper("gaussian_nb", "genetic", LEVELS, _niapy("basic.GeneticAlgorithm", BAYES)),
    _wrapper("ridge", "random", SMALL_NUMBERS, _niapy("other.RandomSearch", RIDGE)),
    _wrapper("lda", "particle_swarm", SMALL, _niapy("basic.ParticleSwarmOptimization", LDA)),
    _wrapper("knn", "annealing", SMALL_NUMBERS, _niapy("other.SimulatedAnnealing", KNN)),
    _wrapper("ridge", "ant_colony", planted(8_000, 100, "float32", 60)),
    _wrapper("knn", "forward", planted(40_000, 10, "float64"), _sequential(KNN, 3), 3),
    _wrapper(
        "logistic",
        "forward",
        planted(3_000, 14, "float32", 25),
        _sequential("linear_model.LogisticRegression", 3),
        3,
    ),
    _wrapper("kmeans", "forward", planted(6_000, 12, "float64"), SILHOUETTE, 3),
    _wrapper({"estimator": {"class": f"sklearn.{TREE}"}}, "forward", SMALL, _sequential(TREE)),
    _embedded("lasso", WIDE, LASSO, "auto"),
    _embedded("lasso", RATED_WORDS, LASSO, "auto"),
    _embedded("lasso", BY_COLUMN, LARS, commands=True),
    _embedded("ridge", WIDE),
    _embedded("logistic", planted(8_000, 80, "float32", 10)),
    _embedded("kernel_ridge", SMALL_NUMBERS),
]
