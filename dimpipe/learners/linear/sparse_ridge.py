"""Ridge regression on many sparse columns, whose moments would be far larger than their rows."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.arrays.points import about, as_dense, central_point
from dimpipe.arrays.weights import root_weighted, weighted
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.outputs import observed
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily

# Relative tolerances of conjugate gradients. Predicting a class needs fewer digits than a number.
_SOLVED, CLASSES_SOLVED = 1e-10, 1e-7
_MOST_STEPS = 20_000
# Squares about the means that are under this share of those about zero are only rounding.
_ROUNDING = 1e-13


class SparseRidge(InMemory):
    method = "by conjugate gradients on the sparse rows"

    def __init__(self, problem: LearningProblem, alpha: float, standardize: bool) -> None:
        super().__init__(problem, partial(_score_family, alpha, standardize), sparse=True)

    def task_bytes(self, size: int) -> int:
        return 8 * max(self.problem.n_classes, 1) * (6 * self.problem.rows.shape[0] + 7 * size)


def _score_family(
    alpha: float,
    standardize: bool,
    problem: LearningProblem,
    split: SplitValues,
    family: SubsetFamily,
) -> Scores:
    assert split.y_train is not None and split.y_test is not None
    y, classes = split.y_train[:, None], problem.n_classes
    y = (y == np.arange(classes)).astype(float) if classes else y
    scores, solved = [], CLASSES_SOLVED if classes else _SOLVED
    mean = np.average(y, 0, split.train_weights)
    deviations = weighted((y - mean).T, split.train_weights).T
    for member, columns in enumerate(family.members):
        train, test = (side[columns].T.tocsr() for side in (split.train, split.test))
        origin = central_point(train)
        train, test = about(train, origin), about(test, origin)
        rows = CentredRows.of(train, np.zeros(len(y), np.intp), split.train_weights)
        scaled = standardize & (rows.squares > 0)
        penalties = alpha * np.where(scaled, rows.squares / rows.counts, 1)
        if (weights := rows.solve(penalties, train.T @ deviations, solved)) is None:
            raise FitError(member, 'it did not converge. Raise "alpha", or normalize the rows.')
        fitted, true = (test @ weights + (mean - rows.means @ weights)).T, split.y_test
        if classes:
            found = problem.of_indicators(fitted[None], true, mean > 0, split.test_weights)
        else:
            found = problem.of_predictions(fitted, true, split.test_weights)
        scores.append(observed(problem, found, fitted[None] if classes else fitted))
    return Scores.joined(scores)


@dataclass(frozen=True, eq=False)
class CentredRows:
    """Z, the rows less their group's mean, times the roots of their weights.

    Z is never formed from sparse rows.
    """

    values: Matrix
    """The rows, shifted to lie near the origin so that subtracting the means loses few digits."""
    groups: Array
    weights: Array | None
    counts: Array
    """The weight of each group."""
    means: Array
    squares: Array
    """The diagonal of Z'Z."""

    @classmethod
    def of(cls, values: Matrix, groups: Array, weights: Array | None) -> Self:
        counts, numbers = np.bincount(groups, weights), np.arange(len(groups))
        shares = weighted(1 / counts[groups], weights)
        means = as_dense(scipy.sparse.csr_array((shares, (groups, numbers))) @ values)
        whole = weighted(np.ones(len(groups)), weights) @ (values * values)
        squares = whole - counts @ means**2
        return cls(values, groups, weights, counts, means, squares * (squares > _ROUNDING * whole))

    def dense(self) -> Array:
        return root_weighted(as_dense(self.values) - self.means[self.groups], self.weights)

    def scatter(self, columns: Array) -> Array:
        """Z'Z, of these columns."""
        values, means = root_weighted(self.values[:, columns], self.weights), self.means[:, columns]
        return as_dense(values.T @ values) - (means.T * self.counts) @ means

    def solve(self, penalties: Array, sides: Array, tolerance: float) -> Array | None:
        """(Z'Z + diag(penalties))^-1 sides, or None if iteration does not converge."""
        if not isinstance(self.values, np.ndarray):
            return self._conjugate_gradients(penalties, sides, tolerance)
        # Woodbury's identity leaves a system of rows x rows.
        centred = self.dense()
        scaled = centred / penalties
        system = scaled @ centred.T + np.eye(len(centred))
        return sides / penalties[:, None] - scaled.T @ np.linalg.solve(system, scaled @ sides)

    def _conjugate_gradients(
        self, penalties: Array, sides: Array, tolerance: float
    ) -> Array | None:
        """Solves all sides as one system, scaled to a unit diagonal and to sides of unit length."""
        from scipy.sparse.linalg import LinearOperator, cg

        from dimpipe.arrays.sparse import times

        transposed, scale = self.values.T.tocsr(), (self.squares + penalties)[:, None] ** -0.5

        def product(flat: Array) -> Array:
            weights = scale * flat.reshape(sides.shape)
            fitted = times(self.values, weights) - (self.means @ weights)[self.groups]
            fitted = weighted(fitted.T, self.weights).T
            return (scale * (times(transposed, fitted) + penalties[:, None] * weights)).ravel()

        lengths = np.linalg.norm(scale * sides, axis=0)
        unit_sides = (scale * sides / np.where(lengths > 0, lengths, 1)).ravel()
        system = LinearOperator((sides.size, sides.size), product, dtype=float)
        solution, failed = cg(system, unit_sides, rtol=tolerance, maxiter=_MOST_STEPS)
        return None if failed else scale * solution.reshape(sides.shape) * lengths
