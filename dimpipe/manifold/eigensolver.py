"""The smallest eigenpairs of a sparse semidefinite matrix, apart from its one known null vector.

The graph of a surface has a small factorization but a crowded spectrum, and is solved by shift and
invert. One of many dimensions has the opposite, and is tried first by iteration. That is also the
way out if the factors prove too large for the budget.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg, spilu, splu

from dimpipe.arrays.core import Array, Matrix
from dimpipe.errors import BudgetError

Operator = Callable[[Array], Array]
CheckFactors = Callable[[int], None]
"""Given the number of entries in a factorization, raises `BudgetError` if they would not fit."""

# The residual aimed at, as a share of the eigenvalue; and its floor, of the operator's scale.
_LANCZOS_TOLERANCE, _ROUNDING = 1e-5, 1e-14
# Convergence is tested whenever the steps have grown by this factor.
_TEST_GROWTH = 1.08
_DENSE_ROWS = 400
# A surface's bandwidth is a few times the square root of its rows.
_SURFACE_BANDWIDTH = 8
# Iteration is given about the time of a factorization; or far more, if there can be none.
_BLOCK_STEPS, _FEW_STEPS, _MANY_STEPS = 600, 1000, 50_000
# Beyond this spread of the diagonal, it is worth having as a preconditioner.
_UNEVEN = 2
# Residuals: LOBPCG aims at the first, relative to the matrix's scale. Any iteration must reach the
# second, relative to the largest wanted eigenvalue.
_LOBPCG_TOLERANCE, _ACCEPTED = 1e-7, 1e-3
# The shift, as a share of the matrix's scale: just enough to outweigh rounding.
_SHIFT = 1e-13
_ORDERING = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}


def smallest_eigenpairs(
    matrix: Matrix, null: Array, count: int, check: CheckFactors
) -> tuple[Array, Array]:
    """Eigenvalues from the smallest up, and unit vectors as columns."""
    null, size, diagonal = null / np.linalg.norm(null), len(null), matrix.diagonal()
    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        values, rotation = np.linalg.eigh(others.T @ (matrix @ others))
        return np.maximum(values[:count], 0), others @ rotation[:, :count]

    def inverse() -> Operator:
        shifted = matrix + _SHIFT * diagonal.mean() * eye_array(size)
        return _Factors(shifted, check, pivot_threshold=0).solve

    if _is_surface(matrix):
        vectors = None
    elif diagonal.max() > _UNEVEN * diagonal.min():
        vectors = _preconditioned(matrix, null, count)
    else:
        vectors = _iterated(matrix.dot, null, count, _FEW_STEPS)
    if vectors is None:
        vectors = _inverted(inverse, matrix.dot, null, count)
    return np.maximum(np.einsum("ij,ij->j", vectors, matrix @ vectors), 0), vectors


def smallest_singular_pairs(root: Matrix, count: int, check: CheckFactors) -> tuple[Array, Array]:
    """`smallest_eigenpairs` of `root.T @ root`, where the rows of the square `root` sum to zero.

    `root` has far smaller factors than that product, and the square root of its condition number.
    """
    size, transpose = root.shape[0], csr_array(root.T)
    null = np.full(size, size**-0.5)

    def matvec(vectors: Array) -> Array:
        return transpose @ (root @ vectors)

    if _suits_dense(size, count):
        others = scipy.linalg.null_space(null[None])
        vectors = others @ np.linalg.svd(root @ others)[2][::-1][:count].T
    else:
        surface = _is_surface(abs(root) + abs(transpose))
        vectors = None if surface else _iterated(matvec, null, count, _FEW_STEPS)
        if vectors is None:
            vectors = _inverted(partial(_inverse_of_square, root, null, check), matvec, null, count)
    return np.square(root @ vectors).sum(axis=0), vectors


def solver_bytes(size: int, count: int) -> int:
    """The solver's memory, besides the matrix and its factors."""
    return 8 * size * (6 * size if _suits_dense(size, count) else 16 * count + 40)


def _suits_dense(size: int, count: int) -> bool:
    return size <= max(_DENSE_ROWS, 10 * count)


def _is_surface(matrix: Matrix) -> bool:
    positions = np.argsort(reverse_cuthill_mckee(csr_array(matrix), symmetric_mode=True))
    rows, columns = matrix.nonzero()
    return bool(
        (positions[rows] - positions[columns]).max() < _SURFACE_BANDWIDTH * len(positions) ** 0.5
    )


def _iterated(matvec: Operator, null: Array, count: int, steps: int) -> Array | None:
    vectors = lowest_vectors(matvec, null, count, steps)
    return None if vectors is None else _if_converged(matvec, vectors)


def _preconditioned(matrix: Matrix, null: Array, count: int) -> Array | None:
    """The eigenvectors by LOBPCG, with a diagonal preconditioner; None if it fails to converge."""
    diagonal = matrix.diagonal()
    start = np.random.default_rng(0).standard_normal((len(null), count + 1))
    options = {
        "tol": _LOBPCG_TOLERANCE * diagonal.mean(),
        "maxiter": _BLOCK_STEPS,
        "largest": False,
    }
    with warnings.catch_warnings(action="ignore"):  # the residuals are judged below
        _, vectors = lobpcg(matrix, start, M=diags_array(1 / diagonal), Y=null[:, None], **options)
    return _if_converged(matrix.dot, vectors[:, :count])


def _if_converged(matvec: Operator, vectors: Array) -> Array | None:
    """The best vectors in the span of these orthonormal ones, in order; None if they fall short."""
    images = matvec(vectors)
    values, rotation = np.linalg.eigh(vectors.T @ images)
    vectors = vectors @ rotation
    residuals = np.linalg.norm(images @ rotation - vectors * values, axis=0)
    return vectors if residuals.max() <= _ACCEPTED * values[-1] else None


def _inverted(inverse: Callable[[], Operator], matvec: Operator, null: Array, count: int) -> Array:
    """The eigenvectors by shift and invert; or by a long Lanczos run, if the factors do not fit."""
    try:
        solve = inverse()
    except BudgetError:
        if (vectors := _iterated(matvec, null, count, _MANY_STEPS)) is None:
            raise
        return vectors
    size = len(null)
    operator = LinearOperator(
        (size, size),
        lambda vector: _project_out(null, solve(_project_out(null, vector))),
        dtype=float,
    )
    start = _project_out(null, np.random.default_rng(0).standard_normal(size))
    return eigsh(operator, count, v0=start, tol=1e-12)[1][:, ::-1]


def _inverse_of_square(root: Matrix, null: Array, check: CheckFactors) -> Operator:
    factors = _Factors(root + _SHIFT * eye_array(len(null)), check, pivot_threshold=1e-3)
    left_null = factors.solve(null, "T")
    left_null /= np.linalg.norm(left_null)
    return lambda vector: factors.solve(_project_out(left_null, factors.solve(vector, "T")))


def _project_out(unit: Array, vector: Array) -> Array:
    return vector - unit * (unit @ vector)


class _Factors:
    """Sparse LU factors, whose size is counted against the budget before they are made."""

    def __init__(self, matrix: Matrix, check: CheckFactors, pivot_threshold: float) -> None:
        from dimpipe.manifold.eigensolver_loops import factor_entries

        pattern = abs(matrix) + abs(matrix.T)
        # SciPy gives its ordering only with a factorization; this one drops nearly everything.
        dominant = (pattern + diags_array(2 * pattern.sum(axis=1))).tocsc()
        self.positions = spilu(dominant, drop_tol=1, fill_factor=1, **_ORDERING).perm_c.copy()
        self.order = np.argsort(self.positions)
        pattern = csr_array(pattern)[self.order][:, self.order]
        check(factor_entries(pattern.indptr, pattern.indices))
        del pattern, dominant
        ordered = csr_array(matrix)[self.order][:, self.order].tocsc()
        self.factors = splu(ordered, "NATURAL", pivot_threshold, options=_ORDERING["options"])

    def solve(self, vector: Array, transposed: str = "N") -> Array:
        return self.factors.solve(vector[self.order], transposed)[self.positions]


def lowest_vectors(matvec: Operator, null: Array, count: int, steps: int) -> Array | None:
    """The smallest eigenvectors other than `null`, as columns; None if one takes over `steps`.

    Lanczos iteration that keeps no basis: one run finds a vector's coefficients, and a second
    rebuilds the basis to add it up. Each vector is sought from a new start, orthogonal to those
    before, so a repeated eigenvalue is not missed.
    """
    random, known = np.random.default_rng(0), null[None]
    for _ in range(count):
        run = partial(_recurrence, matvec, known, random.standard_normal(len(null)))
        coefficients = _lowest_ritz_vector(islice(run(), steps))
        if coefficients is None:
            return None
        vector = np.zeros(len(null))
        for coefficient, (basis, _, _) in zip(coefficients, run(), strict=False):
            vector += coefficient * basis
        known = np.vstack([known, vector / np.linalg.norm(vector)])
    return known[1:].T


def _recurrence(
    matvec: Operator, known: Array, start: Array
) -> Iterator[tuple[Array, float, float]]:
    """Each basis vector, with its entries on and beside the tridiagonal matrix's diagonal."""
    residual, vector = start - (known @ start) @ known, np.zeros(len(start))
    length = float(np.linalg.norm(residual))
    while True:
        previous, vector = vector, residual / length
        residual = matvec(vector)
        residual -= length * previous
        entry = float(residual @ vector)
        residual -= entry * vector
        residual -= np.dot(known @ residual, known)
        length = float(np.linalg.norm(residual))
        yield vector, entry, length


def _lowest_ritz_vector(run: Iterator[tuple[Array, float, float]]) -> Array | None:
    diagonal, off_diagonal, due = [], [], 1.0
    for _, entry, length in run:
        diagonal.append(entry)
        off_diagonal.append(length)
        floor = _ROUNDING * diagonal[0]
        if len(diagonal) >= due or length <= floor:
            due = _TEST_GROWTH * len(diagonal)
            values, vectors = scipy.linalg.eigh_tridiagonal(
                diagonal, off_diagonal[:-1], False, "i", (0, 0)
            )
            if abs(length * vectors[-1, 0]) <= max(_LANCZOS_TOLERANCE * values[0], floor):
                return np.asarray(vectors[:, 0])
    return None
