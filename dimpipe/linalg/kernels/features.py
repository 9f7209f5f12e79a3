"""Coordinates in the part of a kernel's feature space that some landmarks span.

With C the kernel between rows and the kept landmarks, the features are F = C @ whitener, and
Nyström's approximation to the kernel matrix is F @ diag(signs) @ F.T.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import lapack

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.linalg.eigen import Eigenpairs, canonical_signs, leading_eigenpairs
from dimpipe.linalg.subspace import Subspace

NO_VARIANCE = 1e-12
"""An eigenvalue under this share of the largest is only rounding error."""

# Vectors beyond those wanted, which hasten Krylov iteration.
_SPARE = 8
# Once a Krylov basis is this share of the whole space, a dense solver is quicker.
_KRYLOV_SHARE = 0.3
_FEWEST_KRYLOV_BLOCKS = 6
_EXACT_RESIDUAL = 1e-9


@dataclass(frozen=True, eq=False)
class FeatureBasis:
    """Turns kernel values into features. `signs` has -1 for each negative eigenvalue."""

    kept: Array
    """The landmarks that are needed; the others lie in their span, to rounding."""
    whitener: Array
    signs: Array

    @classmethod
    def of(cls, matrix: Array, definite: bool) -> Self:
        """The basis for landmarks with this kernel matrix."""
        if not matrix.any():
            return cls(np.arange(1), np.zeros((1, 1)), np.ones(1))
        if not definite:
            values, vectors = np.linalg.eigh(matrix)
            real = np.abs(values) > 64 * roundoff(FLOAT64) * np.abs(values).max()
            whitener = vectors[:, real] / np.sqrt(np.abs(values[real]))
            return cls(np.arange(len(matrix)), whitener, np.sign(values[real]))
        # With a unit diagonal, pivoted Cholesky judges short and long landmarks alike.
        lengths = np.sqrt(np.maximum(matrix.diagonal(), 0))
        inverse = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        scaled = matrix * inverse
        scaled *= inverse[:, None]
        least = max(len(matrix), 256) * roundoff(FLOAT64)
        factor, order, rank, _ = lapack.dpstrf(scaled.T, tol=least, lower=True, overwrite_a=True)
        kept = order[:rank] - 1
        whitener = lapack.dtrtri(factor[:rank, :rank], lower=True, overwrite_c=True)[0].T
        for row in range(rank):
            whitener[row, :row] = 0
        whitener *= inverse[kept, None]
        return cls(kept, whitener, np.ones(rank))

    def magnification(self, spread: Array) -> float:
        """How much whitening enlarges random errors in a scatter of columns with this spread."""
        probes = np.random.default_rng(0).standard_normal((len(spread), 4)) * spread[:, None]
        whitened = spread[:, None] * (self.whitener @ (self.whitener.T @ probes))
        return float(np.linalg.norm(whitened) / 2)

    def principal_axes(
        self, scatter: Array, whitened: bool, count: int, tolerance: float
    ) -> tuple[Array, Array]:
        """The centred approximation's leading eigenvalues, and the axes that turn F to scores.

        `scatter` is that of F if `whitened`, and otherwise that of C.
        """
        whitener, size = self.whitener, len(self.signs)
        count = min(count, size)

        def times(block: Array) -> Array:
            # BLAS is quicker with the thin side first.
            thin = block.T
            return (thin @ scatter if whitened else thin @ whitener.T @ scatter @ whitener).T

        definite = (self.signs > 0).all()
        pairs = krylov_eigenpairs(times, size, count, tolerance) if definite else None
        if pairs is not None:
            return pairs.values, pairs.vectors
        of_features = scatter if whitened else whitener.T @ (scatter @ whitener)
        if definite:
            pairs = leading_eigenpairs(of_features, count)
            return pairs.values, pairs.vectors
        # F = Q @ root.T with Q orthonormal, so the eigenvalues are those of root.T @ J @ root.
        squares, root = np.linalg.eigh(of_features)
        del of_features
        root *= np.sqrt(np.maximum(squares, 0))
        pairs = leading_eigenpairs(root.T @ (self.signs[:, None] * root), count)
        axes = self.signs[:, None] * (root @ pairs.vectors)
        return pairs.values, axes / np.sqrt(np.where(pairs.values, pairs.values, 1))


def centered_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Classical scaling of a kernel matrix, which is centred in place.

    Gives up to `count` positive eigenvalues, and the weights that turn its rows into scores.
    """
    floor, centered = rounding_floor(matrix), doubly_centered(matrix)
    pairs = krylov_eigenpairs(centered.__matmul__, len(centered), count, _EXACT_RESIDUAL)
    pairs = pairs or leading_eigenpairs(centered, count)
    real = pairs.values > max(NO_VARIANCE * pairs.values[0], floor)
    values, vectors = pairs.values[real], pairs.vectors[:, real]
    return values, (vectors - vectors.mean(axis=0)) * canonical_signs(vectors.T) / np.sqrt(values)


def doubly_centered(matrix: Array) -> Array:
    """The matrix less the means of its rows and of its columns, subtracted in place."""
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    return matrix


def rounding_floor(matrix: Array) -> float:
    """An eigenvalue that the rounding of this kernel matrix's entries could produce alone."""
    return 8 * roundoff(FLOAT64) * float(np.abs(matrix.diagonal()).sum())


def krylov_eigenpairs(
    times: Callable[[Array], Array], size: int, count: int, tolerance: float
) -> Eigenpairs | None:
    """Leading eigenpairs of the operator `times`; None if a dense solver would be quicker."""
    width, most = count + _SPARE, _KRYLOV_SHARE * size
    if _FEWEST_KRYLOV_BLOCKS * width > most:
        return None
    space, outside = Subspace(size, np.random.default_rng(0)), None
    while space.dimension < most:
        block = space.new_block(width, outside)
        outside = space.extend(block, times(block))
        # Asking for all the pairs avoids SciPy, whose BLAS threads would compete with NumPy's.
        pairs = leading_eigenpairs(space.projected, space.dimension).leading(count)
        residuals = np.linalg.norm(outside @ pairs.vectors[-width:], axis=0)
        if (residuals <= tolerance * pairs.values + pairs.errors).all() and pairs.values[-1] > 0:
            return Eigenpairs(pairs.values, space.combine(pairs.vectors), residuals)
    return None
