"""Maximum-likelihood factors of a correlation matrix R (Jöreskog, 1967).

The model is R = L @ L.T + diag(u). For given uniquenesses u, the best loadings L come from the
leading eigenpairs of R / sqrt(outer(u, u)), so only log u is searched, by L-BFGS-B.

Where rows are fewer than columns, `correlation` may be a wide Z with R = Z.T @ Z in place of R.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.linalg.blas import dgemm, dgemv, dsymv, dsyrk

from dimpipe.arrays.core import Array
from dimpipe.linalg.eigen import leading_eigenpairs

# Lanczos iteration beats LAPACK for a few eigenpairs of a matrix at least this large.
_LANCZOS_SIZE, _LANCZOS_SHARE = 300, 0.08
# Each Lanczos step reads a wide Z twice, so Z must be this many times taller for it to win.
_ROOT_SIZE_FACTOR = 3
# If other columns explain all but this share of a column's variance, R counts as singular.
_DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class FactorModel:
    """Unrotated factors of standardized columns, and how well they fit."""

    loadings: Array
    uniquenesses: Array
    misfit: float
    """log det S + trace(inv(S) @ R), for the model's correlations S."""
    discrepancy: float
    """The misfit less the least that any model could have. NaN if R is singular."""
    iterations: int
    gradient: float
    """The largest slope of the misfit in a log uniqueness that is free to move."""


def degrees_of_freedom(columns: int, factors: int) -> int:
    return ((columns - factors) ** 2 - columns - factors) // 2


def most_factors(columns: int) -> int:
    """The most factors that have no more parameters than R has entries (Ledermann's bound)."""
    return math.floor((2 * columns + 1 - math.sqrt(8 * columns + 1)) / 2)


def fit_factors(
    correlation: Array, count: int, least: float, tol: float, max_iter: int
) -> FactorModel:
    """The best model with `count` factors, in which no uniqueness is under `least`."""
    import scipy.optimize

    size, lowest = correlation.shape[1], np.log(least)
    log_determinant, unexplained = _regressions(correlation)
    start = np.log(np.clip((1 - count / size / 2) * unexplained, least, 1))

    def misfit(logs: Array) -> tuple[float, Array]:
        return _profile(correlation, count, logs)[:2]

    found = scipy.optimize.minimize(
        misfit,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(lowest, np.inf),
        options={"ftol": 0, "gtol": tol, "maxiter": max_iter, "maxcor": 20},
    )
    value, slopes, loadings = _profile(correlation, count, found.x)
    return FactorModel(
        loadings,
        np.where(found.x <= lowest, least, np.exp(found.x)),
        value,
        float(np.maximum(value - log_determinant - size, 0)),
        int(found.nit),
        float(np.abs(np.minimum(slopes, found.x - lowest)).max()),
    )


def _regressions(correlation: Array) -> tuple[float, Array]:
    """log det R, and the share of each column's variance that the others do not explain."""
    singular = math.nan, np.full(correlation.shape[1], 0.5)
    if _is_root(correlation):
        return singular
    factor, failed = scipy.linalg.lapack.dpotrf(correlation)
    pivots = factor.diagonal() ** 2
    if failed or pivots.min() < _DEPENDENT:
        return singular
    inverse, _ = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)
    return float(np.log(pivots).sum()), 1 / np.einsum("ij,ij->i", inverse, inverse)


def _profile(correlation: Array, count: int, logs: Array) -> tuple[float, Array, Array]:
    """The misfit at these log uniquenesses, its gradient, and the best loadings."""
    scale = np.exp(-logs / 2)
    values, vectors = _scaled_eigenpairs(correlation, scale, count)
    values = np.maximum(values, 1)
    scaled_loadings = vectors * np.sqrt(values - 1)
    misfit = np.sum(logs + scale**2) + np.sum(np.log(values) + 1 - values)
    slopes = 1 - scale**2 + np.sum(scaled_loadings**2, axis=1)
    return float(misfit), slopes, scaled_loadings / scale[:, None]


def _scaled_eigenpairs(matrix: Array, scale: Array, count: int) -> tuple[Array, Array]:
    """The leading eigenpairs of R with its rows and columns multiplied by `scale`."""
    least = _LANCZOS_SIZE * (_ROOT_SIZE_FACTOR if _is_root(matrix) else 1)
    if len(matrix) >= least and count <= _LANCZOS_SHARE * len(matrix):
        return _by_lanczos(matrix, scale, count)
    scaled = matrix * scale
    if not _is_root(matrix):
        pairs = leading_eigenpairs(scaled * scale[:, None], count)
        return pairs.values, pairs.vectors
    # Use SciPy's BLAS, as L-BFGS-B does: the threads of NumPy's would compete with it.
    pairs = leading_eigenpairs(dsyrk(1.0, scaled.T, trans=True, lower=True), count)
    # A factor whose value is under 1 gets no loadings, whatever its vector.
    return pairs.values, dgemm(1.0, scaled.T, pairs.vectors / np.sqrt(np.maximum(pairs.values, 1)))


def _by_lanczos(matrix: Array, scale: Array, count: int) -> tuple[Array, Array]:
    from scipy.sparse.linalg import LinearOperator, eigsh

    def times(vector: Array) -> Array:
        scaled = scale * vector.ravel()
        if _is_root(matrix):
            return scale * dgemv(1.0, matrix.T, dgemv(1.0, matrix.T, scaled, trans=True))
        return scale * dsymv(1.0, matrix.T, scaled)

    operator = LinearOperator((len(scale), len(scale)), times, dtype=float)
    start = np.random.default_rng(0).standard_normal(len(scale))
    values, vectors = eigsh(operator, count, which="LA", v0=start, tol=1e-11)
    return values[::-1], vectors[:, ::-1]


def _is_root(correlation: Array) -> bool:
    """Whether this is the wide Z, and not R itself."""
    return correlation.shape[0] < correlation.shape[1]
