"""Small dense decompositions that say how accurate they are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg

from dimpipe.arrays.core import FLOAT64, Array, roundoff

NEGLIGIBLE = 1e-14
"""A variance under this share of the largest need only be known to be that small."""

UNRESOLVABLE = 1e-22
"""An eigenvalue under this share of the largest has too few digits even in an SVD of the data."""

# Entries that are this close in size, relatively, tie for the largest.
_NEAR_TIE = 1e-4
# Up to this ratio of eigenvalues, an SVD by way of x.T @ x keeps about twelve digits.
_WELL_CONDITIONED = 1e4
# An eigenvalue of this share of the largest still comes out with eleven digits.
_ACCURATE_SHARE = 1e-4
# Beyond this share of the spectrum, LAPACK finds all of it sooner than a part.
_PARTIAL_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """Eigenvalues from the largest down, unit vectors as columns, and each value's error."""

    values: Array
    vectors: Array
    errors: Array
    """An estimate of each value's absolute error."""

    def leading(self, count: int) -> Self:
        return type(self)(self.values[:count], self.vectors[:, :count], self.errors[:count])

    def with_errors(self, more: Array) -> Self:
        return type(self)(self.values, self.vectors, self.errors + more)

    def relative_errors(self, floor: float) -> Array:
        """Each error as a share of its value; zero if the value is certainly under `floor`."""
        relative = self.errors / np.maximum(self.values, max(floor, np.finfo(float).tiny))
        return np.where(self.values + self.errors <= floor, 0.0, relative)


def leading_eigenpairs(matrix: Array, count: int) -> Eigenpairs:
    """The largest eigenpairs of a symmetric matrix, to within a rounding of the first value.

    Negative eigenvalues are returned as zero.
    """
    size = len(matrix)
    if count < _PARTIAL_SHARE * size:
        wanted = (size - count, size - 1)
        values, vectors = scipy.linalg.eigh(matrix, subset_by_index=wanted, check_finite=False)
    # LAPACK's partial solver may return too few values from a tight cluster.
    if count >= _PARTIAL_SHARE * size or len(values) < count:
        values, vectors = np.linalg.eigh(matrix)
    values, vectors = np.maximum(values[::-1][:count], 0), vectors[:, ::-1][:, :count].copy()
    return Eigenpairs(values, vectors, np.full(count, 8 * roundoff(FLOAT64) * values[0]))


def graded_eigenpairs(matrix: Array, extra_row: Array | None = None) -> Eigenpairs:
    """All eigenpairs of `matrix + outer(extra_row, extra_row)`, the small ones accurately too.

    One decomposition blurs whatever lies under a rounding of the largest value, but does find the
    space that the small ones span. They are found again from the matrix restricted to that space.
    This helps when the scales of the columns, and not their correlation, spread the spectrum.
    """
    size = len(matrix)
    values, errors, vectors = np.zeros(size), np.zeros(size), np.eye(size)
    restricted, row = matrix, extra_row
    done = 0
    while True:
        whole = restricted if row is None else restricted + np.outer(row, row)
        pairs = leading_eigenpairs(whole, size - done)
        vectors[:, done:] = vectors[:, done:] @ pairs.vectors if done else pairs.vectors
        values[done:], errors[done:] = pairs.values, pairs.errors
        done += int(np.count_nonzero(pairs.values >= _ACCURATE_SHARE * pairs.values[0]))
        if done == size or pairs.values[0] < UNRESOLVABLE * values[0]:
            order = np.argsort(-values, kind="stable")
            return Eigenpairs(values[order], vectors[:, order], errors[order])
        small = vectors[:, done:]
        restricted = small.T @ (matrix @ small)
        row = None if extra_row is None else extra_row @ small


def eigenpairs_of_factor(factor: Array) -> Eigenpairs:
    """The eigenpairs of `factor.T @ factor`, without squaring its condition number."""
    # LAPACK keeps more digits of small singular values when large columns come first.
    order = np.argsort(-np.einsum("ij,ij->j", factor, factor), kind="stable")
    _, singular, axes = np.linalg.svd(factor[:, order], full_matrices=False)
    slack = roundoff(FLOAT64) * singular[0]
    return Eigenpairs(singular**2, axes.T[np.argsort(order)], slack * (2 * singular + slack))


def thin_svd(tall: Array) -> tuple[Array, Array, Array]:
    """U, s and V with `tall == U * s @ V.T`; by way of `tall.T @ tall` if that is accurate."""
    squares, right = np.linalg.eigh(tall.T @ tall)
    if squares[0] * _WELL_CONDITIONED > squares[-1]:
        values, right = np.sqrt(squares[::-1]), right[:, ::-1]
        return tall @ (right / values), values, right
    left, values, right = np.linalg.svd(tall, full_matrices=False)
    return left, values, right.T


def square_root_rows(scatter: Array) -> Array:
    """A pivoted Cholesky factor R with `R.T @ R == scatter`, and as few rows as its rank."""
    sizes = np.sqrt(np.maximum(scatter.diagonal(), 0))
    # A diagonal of exactly 1 would leave the order of the pivots to rounding.
    units = np.where(sizes > 0, sizes, 1) * np.linspace(1, 1 + 1e-6, len(sizes))
    correlation = scatter / units / units[:, None]
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(correlation.T, overwrite_a=True)
    return np.triu(factor[:rank])[:, np.argsort(order)] * units * (sizes > 0)


def canonical_signs(axes: Array) -> Array:
    """The sign that makes each row's largest entry positive; a near tie goes to the first."""
    signs = np.ones(len(axes))
    for index, axis in enumerate(axes):
        sizes = np.abs(axis)
        if axis[np.argmax(sizes >= (1 - _NEAR_TIE) * sizes.max())] < 0:
            signs[index] = -1
    return signs
