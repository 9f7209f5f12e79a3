"""The smallest eigenpairs of a sparse semidefinite matrix, apart from its one known null vector.

The graph of a surface has a small factorization but a crowded spectrum, and is solved by shift and
invert. One of many dimensions has the opposite, and is tried first by preconditioned iteration.
"""

import warnings
from collections.abc import Callable

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg, spilu, splu

from dimpipe.core.budget import over_budget
from dimpipe.core.session import current
from dimpipe.numerics.arrays import Array, Matrix

ENTRY_BYTES = 20
"""For each entry of a factorization: its value and index, and room for SuperLU to grow."""

_DENSE_ROWS = 400
# A surface's bandwidth is a few times the square root of its rows.
_SURFACE_BANDWIDTH = 8
_ITERATIONS = 600
# Iteration aims at the first residual, of the matrix's scale, and must reach the second, of the
# largest wanted eigenvalue.
_AIM, _ACCEPTED = 1e-7, 1e-3
# Of the matrix's scale: just enough to outweigh rounding.
_SHIFT = 1e-13
_ORDERING = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}

Solve = Callable[[Array], Array]


def smallest_eigenpairs(matrix: Matrix, null: Array, count: int) -> tuple[Array, Array]:
    """Eigenvalues from the smallest up, and unit vectors as columns."""
    null, size = null / np.linalg.norm(null), len(null)
    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        values, turn = np.linalg.eigh(others.T @ (matrix @ others))
        return np.maximum(values[:count], 0), others @ turn[:, :count]
    vectors = None if _is_surface(matrix) else _iterated(matrix, null, count)
    if vectors is None:
        shift = _SHIFT * matrix.diagonal().mean() * eye_array(size)
        vectors = _inverted(_Factors(matrix + shift, pivots=False).solve, null, count)
    return np.maximum(np.einsum("ij,ij->j", vectors, matrix @ vectors), 0), vectors


def smallest_singular_pairs(root: Matrix, count: int) -> tuple[Array, Array]:
    """The same for `root.T @ root`, where the rows of the square `root` sum to zero.

    `root` has far smaller factors than that product, and the square root of its condition number.
    """
    size = root.shape[0]
    null = np.full(size, size**-0.5)
    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        vectors = others @ np.linalg.svd(root @ others)[2][::-1][:count].T
    else:
        factors = _Factors(root + _SHIFT * eye_array(size), pivots=True)
        left_null = factors.solve(null, "T")
        left_null /= np.linalg.norm(left_null)

        def solve(vector: Array) -> Array:
            return factors.solve(_without(left_null, factors.solve(vector, "T")))

        vectors = _inverted(solve, null, count)
    return np.square(root @ vectors).sum(axis=0), vectors


def solver_bytes(size: int, count: int) -> int:
    """Besides the matrix and its factors."""
    return 8 * size * (6 * size if _suits_dense(size, count) else 16 * count + 40)


def _suits_dense(size: int, count: int) -> bool:
    return size <= max(_DENSE_ROWS, 10 * count)


def _is_surface(matrix: Matrix) -> bool:
    places = np.argsort(reverse_cuthill_mckee(csr_array(matrix), symmetric_mode=True))
    rows, columns = matrix.nonzero()
    return bool((places[rows] - places[columns]).max() < _SURFACE_BANDWIDTH * len(places) ** 0.5)


def _iterated(matrix: Matrix, null: Array, count: int) -> Array | None:
    """By LOBPCG, with the diagonal as preconditioner; None if that does not converge."""
    diagonal = matrix.diagonal()
    start = np.random.default_rng(0).standard_normal((len(null), count + 1))
    options = {"tol": _AIM * diagonal.mean(), "maxiter": _ITERATIONS, "largest": False}
    with warnings.catch_warnings(action="ignore"):  # the residuals are judged below
        values, vectors = lobpcg(
            matrix, start, M=diags_array(1 / diagonal), Y=null[:, None], **options
        )
    values, vectors = values[:count], vectors[:, :count]
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    return vectors if residuals.max() <= _ACCEPTED * values[-1] else None


def _inverted(solve: Solve, null: Array, count: int) -> Array:
    """Lanczos iteration on the inverse, whose largest eigenvalues stand far apart."""
    size = len(null)
    inverse = LinearOperator(
        (size, size), lambda vector: _without(null, solve(_without(null, vector))), dtype=float
    )
    start = _without(null, np.random.default_rng(0).standard_normal(size))
    return eigsh(inverse, count, v0=start, tol=1e-12)[1][:, ::-1]


def _without(unit: Array, vector: Array) -> Array:
    return vector - unit * (unit @ vector)


class _Factors:
    """Sparse LU factors, whose size is counted against the budget before they are made."""

    def __init__(self, matrix: Matrix, pivots: bool) -> None:
        from dimpipe.numerics.fill import factor_entries

        pattern = abs(matrix) + abs(matrix.T)
        # SciPy gives its ordering only with a factorization; this one drops nearly everything.
        dominant = (pattern + diags_array(2 * pattern.sum(axis=1))).tocsc()
        self.places = spilu(dominant, drop_tol=1, fill_factor=1, **_ORDERING).perm_c.copy()
        self.order = np.argsort(self.places)
        pattern = csr_array(pattern)[self.order][:, self.order]
        needed = current().reserved + ENTRY_BYTES * factor_entries(pattern.indptr, pattern.indices)
        del pattern, dominant
        if needed > current().memory:
            work = "Factorizing the graph of these rows, which spread in many dimensions,"
            raise over_budget(work, needed, "lower max_rows")
        ordered = csr_array(matrix)[self.order][:, self.order].tocsc()
        self.factors = splu(ordered, "NATURAL", 1e-3 * pivots, options=_ORDERING["options"])

    def solve(self, vector: Array, transposed: str = "N") -> Array:
        return self.factors.solve(vector[self.order], transposed)[self.places]
