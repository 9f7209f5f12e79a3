"""Maximum-likelihood factors of a correlation matrix R (Jöreskog, 1967).

The model is R = L @ L.T + diag(u). For given uniquenesses u, the best loadings L come from the
leading eigenpairs of R / sqrt(outer(u, u)), so only log u is searched, by L-BFGS-B.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.eigen import leading_eigenpairs

# Lanczos iteration beats LAPACK for a few eigenpairs of a matrix at least this large.
_LANCZOS_SIZE, _LANCZOS_SHARE = 300, 0.08
# A column with less of its variance than this left over by the others depends on them.
_DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class FactorModel:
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
    """The most that leave no fewer correlations than parameters (Ledermann's bound)."""
    return math.floor((2 * columns + 1 - math.sqrt(8 * columns + 1)) / 2)


def fit_factors(
    correlation: Array, count: int, least: float, tol: float, max_iter: int
) -> FactorModel:
    """No uniqueness goes under `least`."""
    size, lowest = len(correlation), np.log(least)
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
    """log det R, and the share of each column that the others leave: a bound on its uniqueness."""
    factor, failed = scipy.linalg.lapack.dpotrf(correlation)
    pivots = factor.diagonal() ** 2
    if failed or pivots.min() < _DEPENDENT:
        return math.nan, np.full(len(correlation), 0.5)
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
    size = len(matrix)
    if size < _LANCZOS_SIZE or count > _LANCZOS_SHARE * size:
        pairs = leading_eigenpairs(matrix * scale * scale[:, None], count)
        return pairs.values, pairs.vectors

    def times(vector: Array) -> Array:
        return scale * scipy.linalg.blas.dsymv(1.0, matrix.T, scale * vector.ravel())

    operator = scipy.sparse.linalg.LinearOperator(matrix.shape, times, dtype=float)
    start = np.random.default_rng(0).standard_normal(size)
    values, vectors = scipy.sparse.linalg.eigsh(operator, count, which="LA", v0=start, tol=1e-11)
    return values[::-1], vectors[:, ::-1]
