"""Fits classifiers from the moments of each class. They match scikit-learn's where it has them."""

from typing import Any, Literal

import numpy as np

from dimpipe.arrays.core import Array, diagonal_of
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.weights import divisor
from dimpipe.learners.gaussian.classifiers import Models
from dimpipe.learners.linear.least_squares import penalized
from dimpipe.learners.linear.solving import (
    JITTER,
    solve_family,
    solve_shrunk_family,
    submatrices,
    unit_diagonal,
)
from dimpipe.learners.problem import SubsetFamily

Shrinkage = float | Literal["auto"] | None

LEAST_WITHIN_SHARE = 1e-8
"""The least within-class variance of a column, as a share of its total variance. With this floor,
a column that is constant in each class separates the classes perfectly instead of being ignored."""

# The mean squared correlation of more columns is estimated from this many of them.
_CORRELATED_COLUMNS = 500
# Naive Bayes smooths no column by a variance of more than this many times its own.
_LARGEST_VARIANCE_RATIO = 1e6


def fit_lda(
    shrinkage: Shrinkage,
    efficiency: float,
    by_class: Moments,
    together: Moments,
    family: SubsetFamily,
) -> Models:
    """Gaussian classes with one covariance: w = cov^-1 (class mean - mean).

    Shrinkage moves the covariance towards its diagonal, so it does not depend on units. To estimate
    it, a unit of weight counts as `efficiency` rows.
    """
    # With a shared covariance, the class axis holds one scatter, pooled within the classes.
    scatter, members = by_class.scatter[:, 0].copy(), family.members
    squares = diagonal_of(scatter)
    np.maximum(squares, LEAST_WITHIN_SHARE * together.squares, out=squares)
    covariance = scatter / together.count[:, None, None]
    centres = _centres(by_class, together).mT
    if not shrinkage:
        weights = solve_family(covariance, centres, together.varies, family)
    else:
        correlations, scale = unit_diagonal(covariance, together.varies)
        if shrinkage == "auto":
            amounts = _estimated_shrinkage(correlations, together, members, efficiency)
        else:
            amounts = np.full((len(scale), len(members)), shrinkage)
        weights = solve_shrunk_family(correlations, centres * scale[..., None], amounts, family)
        weights *= scale[:, members, None]
    constant = _log_priors(by_class) - (weights * centres[:, members]).sum(axis=2) / 2
    return Models(together.mean, constant, linear=weights.mT)


def correlation_stride(size: int) -> int:
    """The step between the columns that are sampled to estimate the mean squared correlation."""
    return -(-size // _CORRELATED_COLUMNS)


def oas_shrinkage(squares: Any, sampled: Any, columns: Any, rows: Any) -> Array:
    """Oracle approximating shrinkage (Chen et al., 2010) of a correlation matrix.

    `squares` is the sum of the squared correlations between `sampled` of its `columns`.
    """
    squares_per_column = (columns - 1) * squares / np.maximum(sampled * (sampled - 1), 1)
    numerator = 1 + squares_per_column + columns
    return numerator / np.maximum((rows + 1) * squares_per_column, numerator)


def _estimated_shrinkage(
    correlations: Array, together: Moments, members: Array, efficiency: float
) -> Array:
    """The shrinkage of each of splits x subsets."""
    sampled = members[:, :: correlation_stride(members.shape[1])]
    held = np.zeros((len(members), correlations.shape[1]))
    np.put_along_axis(held, sampled, 1, axis=1)
    squares = correlations**2
    diagonal_of(squares)[...] = 0
    n_sampled = together.varies[:, sampled].sum(axis=2)
    n_varying = together.varies[:, members].sum(axis=2)
    sums = ((held @ squares) * held).sum(axis=2)
    return oas_shrinkage(sums, n_sampled, n_varying, efficiency * together.count[:, None])


def fit_ridge(
    alpha: float, standardize: bool, by_class: Moments, together: Moments, family: SubsetFamily
) -> Models:
    """Least squares on an indicator of each class."""
    matrices = penalized(together.scatter, together.count, alpha, standardize)
    sides = (_centres(by_class, together) * by_class.count[..., None]).mT
    weights = solve_family(matrices, sides, together.varies, family)
    shares = np.where(by_class.count > 0, by_class.count / together.count[:, None], -np.inf)
    return Models(together.mean, shares[:, None].repeat(len(family.members), 1), weights.mT)


def fit_naive_bayes(
    smoothing: float, by_class: Moments, together: Moments, family: SubsetFamily
) -> Models:
    """Gaussian classes whose columns are independent."""
    members = family.members
    whole = (together.squares * together.varies / together.count[:, None])[:, members]
    floors = smoothing * np.minimum(whole.max(axis=2)[..., None], _LARGEST_VARIANCE_RATIO * whole)
    variances = by_class.squares / divisor(by_class.count)[..., None]
    variances = variances[:, :, members].swapaxes(1, 2) + floors[:, :, None]
    # A column that is constant in training says nothing, whatever it holds later.
    varies = (whole > 0)[:, :, None]
    variances = np.where(varies, variances, 1)
    constant = _log_priors(by_class) - np.log(variances).sum(axis=3) / 2
    whitening = (varies * (2 * variances) ** -0.5)[..., None]
    return Models(together.mean, constant, None, _centres(by_class, together), whitening)


def fit_qda(shrinkage: float, by_class: Moments, together: Moments, family: SubsetFamily) -> Models:
    """Gaussian classes, each with its own covariance.

    A class whose covariance is singular is given the pooled variances, as if from one more row for
    each column.
    """
    members, identity = family.members, np.eye(len(family.columns))
    counts = divisor(by_class.count)[..., None, None]
    covariances = (1 - shrinkage) * by_class.scatter / counts + shrinkage * identity
    # In units of the pooled spreads. A column that is constant in training says nothing.
    pooled = np.maximum(by_class.squares.sum(axis=1), LEAST_WITHIN_SHARE * together.squares)
    scale = np.where(together.varies, pooled / together.count[:, None], np.inf)[:, None] ** -0.5
    covariances *= scale[..., None] * scale[..., None, :]
    diagonals = diagonal_of(covariances)
    flat = ~by_class.varies & (shrinkage == 0)
    diagonals += JITTER * np.maximum(diagonals, JITTER) + (scale == 0)
    covariances = submatrices(covariances, members)
    roots = np.linalg.cholesky(covariances)
    unexplained = diagonal_of(roots) ** 2 / diagonals[:, :, members]
    flat = (flat & (scale > 0))[:, :, members]
    singular = ((unexplained < 1000 * JITTER) | flat).any(axis=3)
    if singular.any():
        extra = np.broadcast_to(family.size / counts[..., 0], singular.shape)[singular, None, None]
        roots[singular] = np.linalg.cholesky(covariances[singular] + extra * np.eye(family.size))
    roots = roots.swapaxes(1, 2)
    constant = _log_priors(by_class) - np.log(diagonal_of(roots)).sum(axis=3)
    whitening = np.linalg.inv(roots) * scale[:, 0, members][:, :, None, None] / np.sqrt(2)
    return Models(together.mean, constant, None, _centres(by_class, together), whitening)


def _centres(by_class: Moments, together: Moments) -> Array:
    return (by_class.mean - together.mean[:, None]) * (by_class.count > 0)[..., None]


def _log_priors(by_class: Moments) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(by_class.count / by_class.count.sum(axis=1, keepdims=True))[:, None]
