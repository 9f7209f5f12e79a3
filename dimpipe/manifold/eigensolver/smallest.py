"""The smallest eigenpairs of a sparse semidefinite matrix, apart from its one known null vector.

The graph of a surface has a small factorization but a crowded spectrum, and is solved by shift and
invert. One of many dimensions has the opposite, and is tried first by iteration. That is also the
way out if the factors prove too large for the budget.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg, spilu, splu

from dimpipe.arrays.core import Array, Matrix
from dimpipe.engine.memory import over_budget
from dimpipe.engine.session import current
from dimpipe.errors import BudgetError
from dimpipe.manifold.eigensolver.lanczos import Operator, lowest_vectors

ENTRY_BYTES = 20
"""For each entry of a factorization: its value and index, and room for SuperLU to grow."""

_DENSE_ROWS = 400
# A surface's bandwidth is a few times the square root of its rows.
_SURFACE_BANDWIDTH = 8
# Iteration is given about the time of a factorization; or far more, if there can be none.
_BLOCK_STEPS, _FEW_STEPS, _MANY_STEPS = 600, 1000, 50_000
# Beyond this spread of the diagonal, it is worth having as a preconditioner.
_UNEVEN = 2
# LOBPCG aims at the first residual, of the matrix's scale. Any iteration must reach the second, of
# the largest wanted eigenvalue.
_AIM, _ACCEPTED = 1e-7, 1e-3
# Of the matrix's scale: just enough to outweigh rounding.
_SHIFT = 1e-13
_ORDERING = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}


def smallest_eigenpairs(matrix: Matrix, null: Array, count: int) -> tuple[Array, Array]:
    """Eigenvalues from the smallest up, and unit vectors as columns."""
    null, size, diagonal = null / np.linalg.norm(null), len(null), matrix.diagonal()
    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        values, turn = np.linalg.eigh(others.T @ (matrix @ others))
        return np.maximum(values[:count], 0), others @ turn[:, :count]

    def inverse() -> Operator:
        return _Factors(matrix + _SHIFT * diagonal.mean() * eye_array(size), pivots=False).solve

    if _is_surface(matrix):
        vectors = None
    elif diagonal.max() > _UNEVEN * diagonal.min():
        vectors = _preconditioned(matrix, null, count)
    else:
        vectors = _iterated(matrix.dot, null, count, _FEW_STEPS)
    if vectors is None:
        vectors = _inverted(inverse, matrix.dot, null, count)
    return np.maximum(np.einsum("ij,ij->j", vectors, matrix @ vectors), 0), vectors


def smallest_singular_pairs(root: Matrix, count: int) -> tuple[Array, Array]:
    """The same for `root.T @ root`, where the rows of the square `root` sum to zero.

    `root` has far smaller factors than that product, and the square root of its condition number.
    """
    size, transpose = root.shape[0], csr_array(root.T)
    null = np.full(size, size**-0.5)

    def times(vectors: Array) -> Array:
        return transpose @ (root @ vectors)

    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        vectors = others @ np.linalg.svd(root @ others)[2][::-1][:count].T
    else:
        surface = _is_surface(abs(root) + abs(transpose))
        vectors = None if surface else _iterated(times, null, count, _FEW_STEPS)
        if vectors is None:
            vectors = _inverted(partial(_inverse_of_square, root, null), times, null, count)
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


def _iterated(times: Operator, null: Array, count: int, steps: int) -> Array | None:
    vectors = lowest_vectors(times, null, count, steps)
    return None if vectors is None else _if_converged(times, vectors)


def _preconditioned(matrix: Matrix, null: Array, count: int) -> Array | None:
    """By LOBPCG, with the diagonal as preconditioner."""
    diagonal = matrix.diagonal()
    start = np.random.default_rng(0).standard_normal((len(null), count + 1))
    options = {"tol": _AIM * diagonal.mean(), "maxiter": _BLOCK_STEPS, "largest": False}
    with warnings.catch_warnings(action="ignore"):  # the residuals are judged below
        _, vectors = lobpcg(matrix, start, M=diags_array(1 / diagonal), Y=null[:, None], **options)
    return _if_converged(matrix.dot, vectors[:, :count])


def _if_converged(times: Operator, vectors: Array) -> Array | None:
    """The best vectors in the span of these orthonormal ones, in order; None if they fall short."""
    images = times(vectors)
    values, turn = np.linalg.eigh(vectors.T @ images)
    vectors = vectors @ turn
    residuals = np.linalg.norm(images @ turn - vectors * values, axis=0)
    return vectors if residuals.max() <= _ACCEPTED * values[-1] else None


def _inverted(inverse: Callable[[], Operator], times: Operator, null: Array, count: int) -> Array:
    """By iteration on the inverse, whose largest eigenvalues stand far apart, if that fits."""
    try:
        solve = inverse()
    except BudgetError:
        if (vectors := _iterated(times, null, count, _MANY_STEPS)) is None:
            raise
        return vectors
    size = len(null)
    operator = LinearOperator(
        (size, size), lambda vector: _without(null, solve(_without(null, vector))), dtype=float
    )
    start = _without(null, np.random.default_rng(0).standard_normal(size))
    return eigsh(operator, count, v0=start, tol=1e-12)[1][:, ::-1]


def _inverse_of_square(root: Matrix, null: Array) -> Operator:
    factors = _Factors(root + _SHIFT * eye_array(len(null)), pivots=True)
    left_null = factors.solve(null, "T")
    left_null /= np.linalg.norm(left_null)
    return lambda vector: factors.solve(_without(left_null, factors.solve(vector, "T")))


def _without(unit: Array, vector: Array) -> Array:
    return vector - unit * (unit @ vector)


class _Factors:
    """Sparse LU factors, whose size is counted against the budget before they are made."""

    def __init__(self, matrix: Matrix, pivots: bool) -> None:
        from dimpipe.manifold.eigensolver.fill import factor_entries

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
