"""Preprocessing, covariance, PCA and SVD."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from workflows.survey.inputs import decaying, dense_input, generated, word_counts
from workflows.survey.peers import sklearn_peer
from workflows.survey.trial import Fitted, Input, Measure, Peer, Trial


def _counts(name: str, rows: int, columns: int, words: int) -> Input:
    title = f"{rows:,} x {columns:,} CSR counts"
    return generated(name, title, rows, lambda rows: word_counts(rows, columns, words)[0])


def _noise(rows: int):
    import numpy as np

    return np.random.default_rng(0).standard_normal((rows, 5_000), np.float32)


def _sparse_gaps(rows: int):
    x = word_counts(rows, 30_000)[0]
    x.data[::50] = float("nan")
    return x


def _with_gaps(rows: int):
    import numpy as np

    x = decaying(rows, 60)
    x[np.random.default_rng(1).random(x.shape) < 0.05] = np.nan
    return x


SMALL = dense_input("small", 700, 45, "float64")
DOUBLES = dense_input("doubles", 300_000, 230, "float64")
BYTES = dense_input("bytes", 200_000, 900, "uint8")
NARROW = dense_input("narrow", 6_000_000, 12, "float32")
SQUARE = dense_input("square", 7_000, 6_000, "float64")
WIDE = dense_input("wide", 600, 120_000, "float32", (50, 120_000))
TINY_CHUNKS = dense_input("tiny-chunks", 300_000, 80, "float32", (40, 80), "chunks of 40 rows")
ONE_CHUNK = dense_input("one-chunk", 500_000, 200, "int16", (500_000, 200), "one chunk")
BY_COLUMN = dense_input("by-column", 400_000, 250, "float32", (400_000, 1), "a chunk a column")
GAPS = generated("gaps", "500,000 x 60 float64, 5% missing", 500_000, _with_gaps)
SPARSE_GAPS = generated("sparse-gaps", "150,000 x 30,000 CSR, 2% missing", 150_000, _sparse_gaps)
NOISE = generated("noise", "8,000 x 5,000 float32 noise", 8_000, _noise)
WORDS = _counts("words", 200_000, 60_000, 80)
SOME_WORDS = _counts("some-words", 30_000, 60_000, 80)
FEW_WORDS = _counts("few-words", 400_000, 1_500, 80)
BOOKS = _counts("books", 3_000, 400_000, 1_500)


def _variance_kept(fitted: Fitted) -> float:
    """By the rows, recomputed in float64: more is better, and the optimum is the same for all."""
    return fitted.rows.var(axis=0, dtype=float).sum()


def _root_mean_square(fitted: Fitted) -> float:
    import numpy as np

    values = fitted.rows.data if hasattr(fitted.rows, "indptr") else fitted.rows
    return np.sqrt(np.square(values, dtype=float).mean())


VARIANCE = Measure("Variance", _variance_kept)
SPREAD = Measure("RMS", _root_mean_square)
TRACE = Measure("Trace", lambda fitted: fitted.model.covariance_.trace())


def _function(name: str, function) -> Peer:
    return Peer(name, partial(SimpleNamespace, fit=lambda x, y: None, transform=function))


def _log1p(x):
    import numpy as np

    return np.log1p(x)


def _scaled_pca():
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), PCA(0.9, svd_solver="covariance_eigh", copy=False))


def _pca(data: Input, size: int, solver: str = "auto", theirs: str = "auto", **options) -> Trial:
    peer = sklearn_peer("decomposition.PCA", n_components=size, svd_solver=theirs, random_state=0)
    chosen = "" if solver == "auto" else f", {solver}"
    steps = [{"pca": {"n_components": size, "solver": solver}}]
    name = f"pca-{data.name}" + chosen.replace(", ", "-")
    return Trial(name, f"`pca` {size}{chosen}", data, steps, peer, VARIANCE, **options)


def _step(name: str, data: Input, peer: Peer, measure: Measure = SPREAD, **parameters) -> Trial:
    words = [name, *map(str, list(parameters.values())[:1] * (name != "weight"))]
    title = " ".join([f"`{name}`", *words[1:]])
    return Trial("-".join([*words, data.name]), title, data, [{name: parameters}], peer, measure)


WEIGHTS = [1 + column % 7 for column in range(230)]
MEDIAN = sklearn_peer("impute.SimpleImputer", strategy="median")
TRUNCATED = sklearn_peer("decomposition.TruncatedSVD", True, n_components=40, random_state=0)

TRIALS = [
    _step("standardize", DOUBLES, sklearn_peer("preprocessing.StandardScaler")),
    _step("impute", GAPS, sklearn_peer("impute.SimpleImputer"), strategy="mean"),
    _step("impute", GAPS, MEDIAN, strategy="median"),
    replace(_step("impute", SPARSE_GAPS, MEDIAN, strategy="median"), commands=False),
    _step("normalize", DOUBLES, sklearn_peer("preprocessing.Normalizer"), norm="l2"),
    _step("log1p", SOME_WORDS, _function("NumPy", _log1p)),
    _step("weight", DOUBLES, _function("NumPy", lambda x: x * WEIGHTS), weights=WEIGHTS),
    Trial(
        "covariance",
        "`covariance`",
        BYTES,
        ["covariance"],
        sklearn_peer("covariance.EmpiricalCovariance", store_precision=False),
        TRACE,
        settings={"output": {"rows": False}},
    ),
    _pca(SMALL, 5),
    _pca(DOUBLES, 20),
    _pca(BYTES, 50),
    _pca(NARROW, 3),
    _pca(SQUARE, 25),
    _pca(WIDE, 10),
    _pca(TINY_CHUNKS, 10, from_file=True),
    _pca(ONE_CHUNK, 10, from_file=True),
    _pca(BY_COLUMN, 10, from_file=True),
    _pca(WORDS, 40),
    _pca(FEW_WORDS, 20, theirs="covariance_eigh"),
    _pca(BOOKS, 20, commands=False),
    _pca(NOISE, 10, theirs="arpack", commands=False),
    _pca(DOUBLES, 20, "tsqr", "full", commands=False),
    Trial(
        "pca-standardized",
        "`standardize`, `pca` 0.9",
        DOUBLES,
        ["standardize", {"pca": {"n_components": 0.9}}],
        Peer("`StandardScaler`, `PCA`", _scaled_pca),
        VARIANCE,
    ),
    _step("svd", WORDS, TRUNCATED, n_components=40),
    _step("svd", BYTES, TRUNCATED, n_components=40),
]
