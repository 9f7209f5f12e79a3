"""The classifiers that moments determine. Each gives scikit-learn's predictions."""

import numpy as np

from dimpipe.learners.discriminant import Models
from dimpipe.learners.problem import Family, FitError
from dimpipe.learners.solving import JITTER, solve_family, submatrices, unit_diagonal
from dimpipe.numerics.arrays import Array
from dimpipe.numerics.stack import Stack


def fit_lda(by_class: Stack, together: Stack, family: Family) -> Models:
    """Gaussian classes with one covariance: w = cov^-1 (class mean - mean)."""
    covariance = by_class.scatter[:, 0] / together.counts[:, None, None]
    centres = _centres(by_class, together).mT
    weights = solve_family(covariance, centres, by_class.varies.min(axis=1), family)
    constant = _log_priors(by_class) - (weights * centres[:, family.members]).sum(axis=2) / 2
    return Models(together.means, constant, linear=weights.mT)


def fit_ridge(alpha: float, by_class: Stack, together: Stack, family: Family) -> Models:
    """Least squares on an indicator of each class."""
    matrices = together.scatter + alpha * np.eye(len(family.columns))
    sides = (_centres(by_class, together) * by_class.counts[..., None]).mT
    weights = solve_family(matrices, sides, together.varies, family)
    shares = np.where(by_class.counts > 0, by_class.counts / together.counts[:, None], -np.inf)
    return Models(together.means, shares[:, None].repeat(len(family.members), 1), weights.mT)


def fit_naive_bayes(smoothing: float, by_class: Stack, together: Stack, family: Family) -> Models:
    """Gaussian classes whose columns are independent."""
    members = family.members
    largest = (together.squares * together.varies)[:, members].max(axis=2)
    floor = np.where(largest > 0, smoothing * largest / together.counts[:, None], 1)
    variances = by_class.squares / np.maximum(by_class.counts, 1)[..., None]
    variances = variances[:, :, members].swapaxes(1, 2) + floor[..., None, None]
    constant = _log_priors(by_class) - np.log(variances).sum(axis=3) / 2
    whitening = (2 * variances[..., None]) ** -0.5
    return Models(together.means, constant, None, _centres(by_class, together), whitening)


def fit_qda(shrinkage: float, by_class: Stack, together: Stack, family: Family) -> Models:
    """Gaussian classes, each with its own covariance."""
    members, identity = family.members, np.eye(len(family.columns))
    covariances = by_class.scatter / np.maximum(by_class.counts, 1)[..., None, None]
    covariances = (1 - shrinkage) * covariances + shrinkage * identity
    absent = by_class.counts == 0
    covariances[absent] = identity
    scaled, scale = unit_diagonal(
        covariances, by_class.varies | absent[..., None] | (shrinkage > 0)
    )
    roots = np.linalg.cholesky(submatrices(scaled, members)).swapaxes(1, 2)
    pivots, scale = np.einsum("...ii->...i", roots), scale[:, :, members].swapaxes(1, 2)
    singular = ((pivots**2 < 1000 * JITTER) | (scale == 0)).any(axis=(0, 2, 3))
    if singular.any():
        remedy = 'Give it "reg_param: 0.01", or use "lda".'
        raise FitError(int(singular.argmax()), f"a class's covariance is singular. {remedy}")
    constant = _log_priors(by_class) - np.log(pivots / scale).sum(axis=3)
    whitening = np.linalg.inv(roots) * scale[..., None, :] / np.sqrt(2)
    return Models(together.means, constant, None, _centres(by_class, together), whitening)


def _centres(by_class: Stack, together: Stack) -> Array:
    return (by_class.means - together.means[:, None]) * (by_class.counts > 0)[..., None]


def _log_priors(by_class: Stack) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(by_class.counts / by_class.counts.sum(axis=1, keepdims=True))[:, None]
