"""The steps that prepare rows for a reduction."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import Peer, sklearn_peer, survey_case
from benchmarks.inputs import dense_input, generated, words_input
from benchmarks.synthetic import decaying, word_counts


def _sparse_with_missing(rows: int):
    x = word_counts(rows, 30_000)
    x.data[::50] = np.nan
    return x


def _with_missing(rows: int):
    x = decaying(rows, 60)
    x[np.random.default_rng(1).random(x.shape) < 0.05] = np.nan
    return x


def _root_mean_square(outcome: Outcome, folder: Path) -> float:
    values = outcome.rows.data if hasattr(outcome.rows, "indptr") else outcome.rows
    return np.sqrt(np.square(values, dtype=float).mean())


RMS = Measure("RMS", _root_mean_square)
DOUBLES = dense_input("doubles", 300_000, 230, "float64")
MISSING = generated("missing", "500,000 x 60 float64, 5% missing", 500_000, _with_missing)
SPARSE = generated("sparse", "150,000 x 30,000 CSR, 2% missing", 150_000, _sparse_with_missing)
CELLS = words_input("cells", 200_000, 60_000, 1_500)
FEWEST_ENTRIES = 960
WEIGHTS = [1 + column % 7 for column in range(230)]
MEDIAN = sklearn_peer("impute.SimpleImputer", strategy="median")


def _log1p_of_entries(x):
    return type(x)((np.log1p(x.data), x.indices, x.indptr), x.shape)


def _full_rows(x):
    return x[np.diff(x.indptr) >= FEWEST_ENTRIES]


def _unit_rows(x):
    return x / np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]


class _Standardized:
    def fit(self, x, y):
        self.mean, self.spread = x.mean(axis=0), x.std(axis=0, ddof=1)

    def transform(self, x):
        rows = x - self.mean
        rows /= self.spread
        return rows


class _FullColumns:
    def fit(self, x, y):
        self.kept = np.bincount(x.indices, minlength=x.shape[1]) >= FEWEST_ENTRIES

    def transform(self, x):
        return x[:, self.kept]


class _LessTheFirstColumn:
    """Least squares of every column on the first, by the normal equations."""

    def fit(self, x, y):
        design = np.column_stack([np.ones(len(x)), x[:, 0]])
        self.coefficients = np.linalg.solve(design.T @ design, design.T @ x)

    def transform(self, x):
        return x - np.column_stack([np.ones(len(x)), x[:, 0]]) @ self.coefficients


def _numpy(function, name: str = "NumPy") -> Peer:
    return Peer(name, partial(SimpleNamespace, fit=lambda x, y: None, transform=function))


def _case(name: str, data: Input, peer: Peer, commands: bool = True, **parameters) -> Case:
    """The name starts with the step's."""
    step = name.partition("-")[0]
    return survey_case(name, f"`{step}`", data, [{step: parameters}], peer, RMS, commands=commands)


CASES = [
    _case("standardize", DOUBLES, Peer("NumPy", _Standardized)),
    _case("impute-mean", MISSING, sklearn_peer("impute.SimpleImputer"), strategy="mean"),
    _case("impute-median", MISSING, MEDIAN, strategy="median"),
    _case("impute-median-sparse", SPARSE, MEDIAN, commands=False, strategy="median"),
    _case("normalize-l2", DOUBLES, _numpy(_unit_rows), norm="l2"),
    _case("log1p", words_input("words", 200_000, 60_000), _numpy(_log1p_of_entries, "SciPy")),
    _case("log1p-cells", CELLS, _numpy(_log1p_of_entries, "SciPy")),
    _case("filter_rows", CELLS, _numpy(_full_rows, "SciPy"), min_nonzero=FEWEST_ENTRIES),
    _case("filter_columns", CELLS, Peer("SciPy", _FullColumns), min_nonzero=FEWEST_ENTRIES),
    _case("weight", DOUBLES, _numpy(lambda x: x * WEIGHTS), weights=WEIGHTS),
    _case("regress_out", DOUBLES, Peer("NumPy", _LessTheFirstColumn), False, covariates="0"),
]
