"""Filters and embedded methods, and what the cases of wrappers share with them."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Dimpipe, Peer, from_steps, named, sklearn, survey_case
from benchmarks.inputs import fashion_mnist, load_arrays, planted
from benchmarks.synthetic import RELEVANT, relevant_columns

PIXELS_KEPT = 50


class Selector:
    """A peer made of `choose(tool, x, y, **options)`, which gives the numbers of the columns kept.

    The tool is what `path` names. It is imported here, and so are any `learner` and `cv`, so that
    they are not timed as part of the fit.
    """

    def __init__(self, choose, path: str, **options) -> None:
        built = {key: options[key]() for key in ("learner", "cv") if key in options}
        self.choose = partial(choose, named(path), **options | built)

    def fit(self, x, y) -> None:
        self.support_ = np.isin(np.arange(x.shape[1]), self.choose(x, y))

    def get_support(self):
        return self.support_

    def transform(self, x):
        return x[:, self.support_]


def selector_peer(choose, path: str, name: str = "", **options) -> Peer:
    name = name or f"`{path.rpartition('.')[2]}`"
    return Peer(name, partial(Selector, choose, path, **options))


def highest(scores, count: int = RELEVANT):
    return np.argsort(-np.abs(np.nan_to_num(scores)))[:count]


def _by_scores(function, x, y, **options):
    scores = function(x, y, **options)
    return highest(scores[0] if isinstance(scores, tuple) else scores)


def _by_cosine(function, x, y):
    return highest(function(x.T, y[None])[:, 0])


def _by_attribute(kind, x, y, attribute: str = "feature_importances_", **options):
    return highest(getattr(kind(**options).fit(x, y), attribute))


def _by_skfeature(function, x, y, **options):
    return function(x, y, mode="index", **options)


def _by_relief(kind, x, y):
    return kind(PIXELS_KEPT, n_neighbors=10, n_jobs=JOBS).fit(x, y).top_features_[:PIXELS_KEPT]


def _standardized(x):
    return named("sklearn.preprocessing.StandardScaler")(with_mean=False).fit_transform(x)


def _by_lasso(kind, x, y):
    return kind(cv=3, n_jobs=JOBS).fit(_standardized(x), y).coef_.nonzero()[0]


def _by_path(function, x, y):
    x = _standardized(x)
    return function(x - x.mean(axis=0), y - y.mean(), Gram="auto", max_iter=RELEVANT)[1]


def _best_by_information():
    from sklearn.feature_selection import SelectKBest, mutual_info_classif

    return SelectKBest(partial(mutual_info_classif, random_state=0, n_jobs=JOBS), k=PIXELS_KEPT)


def _load_float64(folder: Path):
    x, y = load_arrays(folder)
    return x.astype(float), y


def _test_accuracy(outcome: Outcome, folder: Path) -> float:
    """The accuracy of LDA with the chosen pixels, on Fashion-MNIST's own test set."""
    (x, y), (test, truth) = fashion_mnist(), fashion_mnist(part="t10k")
    kept = outcome.answer.get_support()
    return QUICKEST_LDA().fit(x[:, kept], y).score(test[:, kept], truth)


def _f_score(outcome: Outcome, folder: Path) -> float:
    """Compares the columns kept with those that make the target: 1 if they are the same."""
    kept = outcome.answer.get_support()
    return 2 * kept[relevant_columns(len(kept))].sum() / (kept.sum() + RELEVANT)


def on_images(name: str, criterion: str, rows: int, *peers: Peer, build=None) -> Case:
    def write(folder: Path, scale: float) -> None:
        x, y = fashion_mnist(max(round(rows * scale), 300))
        np.savez(folder / "data.npz", x=x, y=y)

    step = {"select_filter": {"criterion": criterion, "n_features": PIXELS_KEPT}}
    return Case(
        name,
        f"The top {PIXELS_KEPT} pixels by `{criterion}`",
        Input(name, f"{rows:,} rows of Fashion-MNIST", write),
        Measure("Test accuracy", _test_accuracy),
        [Dimpipe("dimpipe", build or from_steps(step), settings={"threads": JOBS}), *peers],
    )


def selection_case(kind: str, words: list[str], data: Input, peer, parameters, **options) -> Case:
    """A case of the survey for the step `select_KIND`. The words tell it from the others."""
    shape = data.name.removeprefix("survey/planted-")
    name = "-".join([kind, *words, shape]).replace(" ", "-")
    title = f"`select_{kind}`: {', '.join(words)}"
    steps, measure = [{f"select_{kind}": parameters}], Measure("F of true columns", _f_score)
    return survey_case(name, title, data, steps, peer, measure, evaluate=False, **options)


def _filter(criterion: str, data: Input, peer=None, search=None, count=RELEVANT, **options) -> Case:
    words = [criterion, search] if search else [criterion]
    parameters = {"criterion": criterion, "search": search, "n_features": count}
    return selection_case("filter", words, data, peer, parameters, **options)


def _genes(criterion: str) -> Case:
    """Scanpy is beside `seurat` in the case `cells-seurat`."""
    selection = {"select_filter": {"criterion": criterion, "n_features": 2000}}
    steps, title = ["normalize", "log1p", selection], f"`select_filter`: {criterion}"
    return survey_case(f"filter-{criterion}", title, WORDS, steps, None, None)


def _embedded(learner: str, data: Input, peer=None, count=RELEVANT, **options) -> Case:
    parameters = {"learner": learner, "n_features": count}
    return selection_case("embedded", [learner, str(count)], data, peer, parameters, **options)


def _scores(name: str, **options) -> Peer:
    return selector_peer(_by_scores, f"sklearn.feature_selection.{name}", **options)


def _skfeature(path: str, **options) -> Peer:
    return selector_peer(_by_skfeature, f"skfeature.function.{path}", "skfeature", **options)


_fitted = partial(selector_peer, _by_attribute)

QUICKEST_LDA = sklearn("discriminant_analysis.LinearDiscriminantAnalysis", "lsqr")
VARIANCE = _fitted("sklearn.feature_selection.VarianceThreshold", attribute="variances_")
COSINE = selector_peer(_by_cosine, "sklearn.metrics.pairwise.cosine_similarity")
# skfeature's `mrmr` calls this, but then gives ranks where it was asked for column numbers.
MRMR = _skfeature(
    "information_theoretical_based.LCSI.lcsi",
    gamma=0,
    function_name="MRMR",
    n_selected_features=RELEVANT,
)
CFS = _skfeature("statistical_based.CFS.cfs")
RELIEF = _fitted("skrebate.ReliefF", n_neighbors=10, n_jobs=JOBS)
LASSO = selector_peer(_by_lasso, "sklearn.linear_model.LassoCV")
LARS = selector_peer(_by_path, "sklearn.linear_model.lars_path")

TALL = planted(600_000, 150, "float32", 5)
BY_COLUMN = planted(400_000, 160, "float64", chunks=(400_000, 1))
MANY_CLASSES = planted(40_000, 200, "float32", 120)
MIDDLING = planted(12_000, 60, "float64")
LEVELS = planted(2_500, 40, "uint8", 4)
GENES = planted(400, 25_000, "float32", 3)
WIDE = planted(300, 20_000, "float64")
WORDS = planted(200_000, 50_000, "CSR", 30)
RATED_WORDS = planted(8_000, 20_000, "CSR")
SMALL_NUMBERS = planted(700, 30, "float32")

CASES = [
    on_images(
        "mutual-information",
        "mutual_information",
        60_000,
        Peer("scikit-learn", _best_by_information),
    ),
    on_images(
        "relief",
        "relief",
        2000,
        Peer(
            "skrebate",
            partial(Selector, _by_relief, "skrebate.ReliefF"),
            load=_load_float64,
        ),
    ),
    _filter("variance", TALL, VARIANCE),
    _filter("f_test", TALL, _scores("f_classif"), commands=True),
    _filter("correlation", BY_COLUMN, _scores("r_regression"), from_file=True),
    _filter("cosine", planted(150_000, 90, "int16", chunks=(50, 90)), COSINE, from_file=True),
    _filter("chi2", WORDS, _scores("chi2"), commands=True),
    _genes("seurat"),
    _genes("seurat_v3"),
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
    _filter("cfs", planted(2_500, 20, "uint8", 4), CFS, count="auto"),
    _filter("relief", planted(1_200, 40, "float64", 3), RELIEF),
    _filter("tree", planted(30_000, 80, "float32"), _fitted("sklearn.tree.DecisionTreeRegressor")),
    _filter(
        "tree", planted(5000, 20_000, "CSR", 8), _fitted("sklearn.tree.DecisionTreeClassifier")
    ),
    _embedded("lasso", WIDE, LASSO, "auto"),
    _embedded("lasso", RATED_WORDS, LASSO, "auto"),
    _embedded("lasso", BY_COLUMN, LARS, commands=True),
    _embedded("ridge", WIDE),
    _embedded("logistic", planted(8_000, 80, "float32", 10)),
    _embedded("kernel_ridge", SMALL_NUMBERS),
]
